//! The small files that people edit and that servers keep.

use std::fmt::Display;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// An error that names a file.
pub fn file_error(path: &Path, what: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("{}: {what}", path.display()))
}

/// The text of a file of settings or keys. None is larger than 1 MiB.
pub fn read_text(path: &Path) -> Result<String> {
    crate::text::read(path, 1)
}
