//! The tokens to learn from, and the pieces of them that each step takes.

use anyhow::{Result, ensure};
use language_model::Config;

use crate::Arguments;

const USUAL_LENGTH: usize = 128;
/// A shorter text is more likely a mistake than something to learn from.
const LEAST_LENGTH: usize = 16;

pub struct Corpus {
    ids: Vec<u32>,
    /// How many tokens of a piece are predicted. It has one more before them.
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
