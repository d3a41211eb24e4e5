//! The names of models: `ID` or `ID@REVISION`.

use std::fmt;

use anyhow::{Result, ensure};

/// Whether `text` can be one part of a path and of a URL.
pub fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('.')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
}

#[derive(Clone, Copy)]
pub struct ModelName<'a> {
    pub id: &'a str,
    /// A branch, a tag, a commit, or a ref such as `refs/pr/1`.
    pub revision: &'a str,
}

impl<'a> ModelName<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        ensure!(
            id.split('/').count() <= 2 && id.split('/').all(is_plain),
            "{text:?} is no folder, and no model id such as HuggingFaceTB/SmolLM2-135M-Instruct"
        );
        ensure!(
            revision.split('/').all(is_plain),
            "{revision:?} is no revision; put a branch, a tag, a commit or refs/pr/N after the @"
        );
        Ok(Self { id, revision })
    }

    /// The revision, if it is a whole commit hash, which never moves.
    pub fn commit(&self) -> Option<&'a str> {
        let is_hex = self.revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        (is_hex && self.revision.len() == 40).then_some(self.revision)
    }
}

impl fmt::Display for ModelName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision {
            "main" => f.write_str(self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}
