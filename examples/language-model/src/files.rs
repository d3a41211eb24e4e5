//! The text files of a model folder.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

/// The largest tokenizers are a tenth of this.
const MAX_MIB: u64 = 512;

/// A file's text.
pub fn text(path: &Path) -> Result<String> {
    Ok(teletensor::text::read(path, MAX_MIB)?)
}

/// A file's JSON.
pub fn json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&text(path)?).with_context(|| format!("{} is damaged", path.display()))
}

/// As [`json`], for a file that a model need not have.
pub fn optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { json(path) } else { Ok(T::default()) }
}
