//! Turns the bytes of a file or a pipe into text. Nothing else in the project does.

use std::io::Read;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// The text of a file of at most `max_mib` MiB, as [`read_from`] gives it. An error names the file.
pub fn read(path: &Path, max_mib: u64) -> Result<String> {
    let text =
        std::fs::File::open(path).map_err(io_error).and_then(|file| read_from(file, max_mib));
    text.map_err(|e| e.context(path.display()))
}

/// The text in at most `max_mib` MiB of UTF-8, or of the encoding that a byte-order mark names.
/// Each line ends with `\n`.
pub fn read_from(source: impl Read, max_mib: u64) -> Result<String> {
    let (max_len, mut bytes) = (max_mib << 20, Vec::new());
    source.take(max_len + 1).read_to_end(&mut bytes).map_err(io_error)?;
    if bytes.len() as u64 > max_len {
        return Err(io_error(format_args!("it is larger than {max_mib} MiB")));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(io_error("it is not text in UTF-8; if it is text, save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn io_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, cause.to_string())
}
