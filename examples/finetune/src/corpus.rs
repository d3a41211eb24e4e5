//! The text, and the pieces of it that each step takes.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use language_model::Config;

use crate::Arguments;

/// The tokenizer takes some fifty bytes of memory for each of the text.
const MAX_BYTES: u64 = 64 << 20;
const USUAL_LENGTH: usize = 128;
/// A shorter text is more likely a mistake than something to learn from.
const LEAST_LENGTH: usize = 16;

/// A file's text, without a byte-order mark and with plain line ends.
pub fn read(path: &Path) -> Result<String> {
    let (shown, mut bytes) = (path.display(), Vec::new());
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {shown}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{shown} is larger than {} MiB; train on a part of it",
        MAX_BYTES >> 20
    );
    let (encoding, mark) =
        encoding_rs::Encoding::for_bom(&bytes).unwrap_or((encoding_rs::UTF_8, 0));
    let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
    let Some(text) = text.filter(|text| !text.contains('\0')) else {
        bail!("{shown} is not text in UTF-8; if it is text, save it as UTF-8")
    };
    ensure!(!text.trim().is_empty(), "{shown} is empty");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub struct Corpus {
    ids: Vec<u32>,
    /// How many tokens of a piece are foreseen. It has one more before them.
    length: usize,
    batch: usize,
    seed: u64,
}

impl Corpus {
    pub fn new(ids: Vec<u32>, config: &Config, arguments: &Arguments) -> Result<Self> {
        let fitting =
            ids.len().saturating_sub(1).clamp(LEAST_LENGTH, USUAL_LENGTH).min(config.context);
        let length = arguments.length.map_or(fitting, usize::from);
        ensure!(
            length <= config.context,
            "--length {length} is past the model's context, {}",
            config.context
        );
        ensure!(
            ids.len() > length,
            "{} is too short: it has {} tokens, and a piece takes {}; add text, or give a smaller --length",
            arguments.text.display(),
            ids.len(),
            length + 1
        );
        Ok(Self { ids, length, batch: arguments.batch.into(), seed: arguments.seed })
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// What the pieces depend on, and so has to be the same when a run goes on.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let hash = blake3::hash(&Vec::from_iter(self.ids.iter().flat_map(|id| id.to_le_bytes())));
        vec![
            ("--text", format!("of {} tokens, {:.8}", self.ids.len(), hash.to_hex())),
            ("--length", self.length.to_string()),
            ("--batch", self.batch.to_string()),
            ("--seed", self.seed.to_string()),
        ]
    }

    /// The pieces of a step. They follow from its number alone, wherever the run has started.
    pub fn pieces(&self, step: usize) -> Vec<&[u32]> {
        let piece = |row: usize| {
            let hash = blake3::hash(
                [self.seed, step as u64, row as u64].map(u64::to_le_bytes).as_flattened(),
            );
            let draw = u64::from_le_bytes(std::array::from_fn(|i| hash.as_bytes()[i]));
            &self.ids[(draw % (self.ids.len() - self.length) as u64) as usize..][..=self.length]
        };
        (0..self.batch).map(piece).collect()
    }
}
