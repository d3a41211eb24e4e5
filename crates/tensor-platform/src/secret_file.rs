//! Files that only their owner can read, and that appear whole or not at all.

use std::io::{self, Write};
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use crate::Result;
use crate::files::{file_error, read_text};

/// The text of the file. If there is none, `make` gives the text of a new one. A file that exists
/// is never replaced.
pub fn load_or_create(path: &Path, make: impl FnOnce() -> Result<String>) -> Result<String> {
    if path.symlink_metadata().is_err() {
        let written = draft(path, make()?.as_bytes());
        match written.and_then(|draft| draft.persist_noclobber(path).map_err(|e| e.error)) {
            // If another process was first, its file is the one.
            Err(e) if e.kind() != io::ErrorKind::AlreadyExists => return Err(file_error(path, e)),
            _ => {}
        }
    }
    let text = read_text(path)?;
    // Tokens and certificates name their format in a comment, which other programs pass over.
    let first = text.lines().next().and_then(|line| line.strip_prefix("# teletensor "));
    match first.and_then(|line| line.rsplit_once(", format ")?.1.trim().parse::<u32>().ok()) {
        Some(version @ 2..) => Err(file_error(
            path,
            format_args!("its format, version {version}, needs a newer release"),
        )),
        _ => Ok(text),
    }
}

/// A new file of `bytes`, in the folder of `path`.
pub fn draft(path: &Path, bytes: &[u8]) -> io::Result<TempPath> {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    // On Unix, a temporary file is its owner's alone from the start.
    let mut draft = NamedTempFile::new_in(folder)?;
    if cfg!(windows) {
        // There it inherits its folder's access list, which the owner's rights now replace. This
        // fails only on a file system that has no such lists.
        let mut icacls = std::process::Command::new("icacls");
        let _ =
            icacls.arg(draft.path()).args(["/inheritance:r", "/grant:r", "*S-1-3-4:F"]).output();
    }
    draft.write_all(bytes).and_then(|()| draft.as_file().sync_all())?;
    Ok(draft.into_temp_path())
}
