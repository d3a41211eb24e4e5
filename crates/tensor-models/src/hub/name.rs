//! The names of models: `ID` or `ID@REVISION`, and either with `:QUANT` for a GGUF file.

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
    /// Which of a repository's GGUF files: its quantization, or its name.
    pub quantization: Option<&'a str>,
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
        Ok(Self { id, revision, quantization: None })
    }

    /// As [`parse`](Self::parse), and `text` may end in `:QUANT`.
    pub fn parse_with_quantization(text: &'a str) -> Result<Self> {
        // What has a slash after its colon is a path or a URL.
        let parts = text.rsplit_once(':').filter(|(_, end)| !end.contains(['/', '\\']));
        let Some((name, quantization)) = parts else { return Self::parse(text) };
        ensure!(
            is_plain(quantization),
            "{quantization:?} is no quantization; end the name in one such as :Q4_K_M"
        );
        Ok(Self { quantization: Some(quantization), ..Self::parse(name)? })
    }

    /// The revision, if it is a whole commit hash, which never moves.
    pub fn commit(&self) -> Option<&'a str> {
        let is_hex = self.revision.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        (is_hex && self.revision.len() == 40).then_some(self.revision)
    }
}

impl fmt::Display for ModelName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.id)?;
        if self.revision != "main" {
            write!(f, "@{}", self.revision)?;
        }
        self.quantization.map_or(Ok(()), |quantization| write!(f, ":{quantization}"))
    }
}
