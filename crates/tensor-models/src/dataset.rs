//! A file of training data: its formats, and its tokens.

mod json;
mod table;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use crate::tokenizer::{Conversation, Tokenizer};

/// The tokenizer takes some fifty bytes of memory for each of the text.
const MAX_MIB: u64 = 64;

/// How a file of training data is laid out.
#[derive(Clone, Copy, Debug)]
pub enum DataFormat {
    /// One text, as it is.
    Text,
    /// JSON Lines, or a JSON array, of objects with `text` or `messages`.
    Jsonl,
    /// A table with a `text` column, and commas, semicolons or tabs.
    Csv,
}

impl FromStr for DataFormat {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "text" => Ok(Self::Text),
            "jsonl" => Ok(Self::Jsonl),
            "csv" => Ok(Self::Csv),
            _ => bail!("{name:?} is no format; give text, jsonl or csv"),
        }
    }
}

impl DataFormat {
    fn of(path: &Path, text: &str) -> Self {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("jsonl" | "ndjson" | "json") => Self::Jsonl,
            Some("csv" | "tsv") => Self::Csv,
            // A pipe has no extension, and Notepad adds its own.
            _ if json::starts_with_record(text) => Self::Jsonl,
            _ if table::starts_with_header(text) => Self::Csv,
            _ => Self::Text,
        }
    }
}

/// The line on which a record starts, from 1.
#[derive(Clone, Copy)]
struct Line(usize);

impl Line {
    fn pass(&mut self, text: &str) {
        self.0 += text.matches('\n').count();
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}", self.0)
    }
}

enum Record {
    Document(String),
    Conversation(Conversation),
}

impl Record {
    /// None for a blank text, which is what an empty cell is exported as.
    fn document(text: &str) -> Option<Self> {
        (!text.trim().is_empty()).then(|| Self::Document(text.into()))
    }

    /// A document has the tokenizer's special tokens and then EOS, as in TRL. A chat template ends
    /// its turns itself.
    fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        match self {
            Self::Conversation(messages) => tokenizer.encode_conversation(messages),
            Self::Document(document) => {
                let mut ids = tokenizer.encode(document)?;
                let eos = tokenizer
                    .eos_token()
                    .context("the model has no eos_token to end a document with")?;
                if ids.last() != Some(&eos) {
                    ids.push(eos);
                }
                Ok(ids)
            }
        }
    }
}

enum Content {
    Plain(String),
    Records(Vec<(Line, Record)>),
}

/// Texts or conversations to train on.
pub struct Dataset {
    path: PathBuf,
    content: Content,
}

impl Dataset {
    /// Reads a file that is not empty. Without a `format`, its extension or its first line decides.
    pub fn read(path: &Path, format: Option<DataFormat>) -> Result<Self> {
        let text = tensor_core::text::read(path, MAX_MIB)?;
        ensure!(!text.trim().is_empty(), "{} is empty", path.display());
        let records = match format.unwrap_or_else(|| DataFormat::of(path, &text)) {
            DataFormat::Text => {
                return Ok(Self { path: path.into(), content: Content::Plain(text) });
            }
            DataFormat::Jsonl => json::read(&text),
            DataFormat::Csv => table::read(text),
        };
        let records = records.with_context(|| path.display().to_string())?;
        ensure!(!records.is_empty(), "{} has no record with any text", path.display());
        Ok(Self { path: path.into(), content: Content::Records(records) })
    }

    /// The tokens of all of it, one record after another.
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let records = match &self.content {
            Content::Plain(plain) => return tokenizer.encode_plain(plain),
            Content::Records(records) => records,
        };
        let mut ids = Vec::new();
        for (line, record) in records {
            let at = || format!("{}: {line}", self.path.display());
            ids.extend(record.encode(tokenizer).with_context(at)?);
        }
        Ok(ids)
    }
}
