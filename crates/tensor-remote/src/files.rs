//! The small files that people edit and that servers keep.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use tensor_ir::{Error, ErrorKind, Result};

/// No file of settings or keys is larger.
const MAX_LEN: u64 = 1 << 20;

/// An error that names a file.
pub fn file_error(path: &Path, what: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("{}: {what}", path.display()))
}

/// A file's text with plain line ends, from UTF-8 or from the UTF-16 that PowerShell writes, and
/// without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_LEN + 1).read_to_end(&mut bytes))
        .map_err(|e| file_error(path, e))?;
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (units, []) => {
            String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()).ok()
        }
        _ => None,
    };
    let text = match &bytes[..] {
        _ if bytes.len() as u64 > MAX_LEN => {
            return Err(file_error(path, "it is larger than 1 MiB"));
        }
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| file_error(path, "it is not text in UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
