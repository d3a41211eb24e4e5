//! The text files of a model folder.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;

/// The largest tokenizers are a tenth of this.
const MAX_MIB: u64 = 512;

/// A file's text.
pub fn text(path: &Path) -> Result<String> {
    Ok(tensor_core::text::read(path, MAX_MIB)?)
}

/// A file's JSON. Python's `Infinity` reads as 1e308, and its `NaN` as `null`.
pub fn json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&standard_json(&text(path)?)).map_err(|e| damaged(path, e))
}

/// As [`json`], for a file that a model need not have.
pub fn optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { json(path) } else { Ok(T::default()) }
}

/// The refusal of a file whose content makes no sense.
pub fn damaged(path: &Path, cause: impl Display) -> anyhow::Error {
    anyhow!("{} is damaged: {cause}; mend it, or fetch it again", path.display())
}

fn standard_json(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut in_string = false;
    for piece in text.split_inclusive('"') {
        if in_string {
            out += piece;
            let backslashes = piece.bytes().rev().skip(1).take_while(|it| *it == b'\\').count();
            in_string = backslashes % 2 == 1;
        } else {
            out += &piece.replace("Infinity", "1e308").replace("NaN", "null");
            in_string = true;
        }
    }
    out
}
