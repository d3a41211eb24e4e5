//! One text, generated on the caller's thread.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config::Config;
use crate::engine::{self, Request};
use crate::generation_config::GenerationConfig;
use crate::model::Model;
use crate::tokenizer::Tokenizer;

/// What to generate.
#[derive(Clone, Copy, Debug)]
pub struct Generation<'a> {
    /// The token ids to continue.
    pub prompt: &'a [u32],
    /// The most tokens to add.
    pub max_tokens: usize,
    /// The most tokens of prompt and answer together.
    pub context: usize,
    /// The sampling temperature; 0 is greedy.
    pub temperature: f64,
    /// The ids that end the text.
    pub stop: &'a [u32],
}

/// What was generated, and how long it took.
#[derive(Clone, Debug)]
pub struct Generated {
    /// The new tokens, with the stop token if one came.
    pub tokens: Vec<u32>,
    /// From the start to the first token.
    pub prefill: Duration,
    /// From the first token to the last.
    pub decode: Duration,
}

impl Generation<'_> {
    /// Checks the prompt against the model, and gives the length that the text can reach.
    pub fn capacity(&self, config: &Config) -> Result<usize> {
        Ok(engine::capacity(config, self.context, self.prompt, self.max_tokens)?)
    }

    /// Generates the tokens, and calls `emit` with each token as it arrives.
    pub fn run(&self, model: &Model, emit: impl FnMut(u32) -> Result<()>) -> Result<Generated> {
        self.run_with(model, &GenerationConfig::default(), emit)
    }

    /// As [`run`](Self::run), under the logits processors of `settings`. The temperature
    /// and the stop tokens are still this generation's own.
    pub fn run_with(
        &self,
        model: &Model,
        settings: &GenerationConfig,
        mut emit: impl FnMut(u32) -> Result<()>,
    ) -> Result<Generated> {
        let request = Request {
            prompt: self.prompt.into(),
            max_tokens: self.max_tokens,
            sampling: GenerationConfig {
                temperature: self.temperature,
                stop: self.stop.into(),
                ..settings.clone()
            },
            ..Request::default()
        };
        // Measuring the link is no part of the prefill.
        model.round_trip()?;
        let start = Instant::now();
        let mut tokens = Vec::new();
        let mut prefill = Duration::ZERO;
        engine::run_alone(model, request, self.context, |token| {
            if tokens.is_empty() {
                prefill = start.elapsed();
            }
            tokens.push(token.id);
            emit(token.id)
        })?;
        Ok(Generated { tokens, prefill, decode: start.elapsed() - prefill })
    }

    /// As [`run_with`](Self::run_with), and also gives the text without its stop token. `show` gets
    /// that in pieces, each as soon as no later token can change it.
    pub fn stream(
        &self,
        model: &Model,
        settings: &GenerationConfig,
        tokenizer: &Tokenizer,
        show: impl FnMut(&str) -> Result<()>,
    ) -> Result<(Generated, String)> {
        stream_text(tokenizer, self.stop, show, |emit| self.run_with(model, settings, emit))
    }
}

/// Gives the text of the tokens that `generate` emits, without a stop token. `show` gets that in
/// pieces, each as soon as no later token can change it.
pub(crate) fn stream_text<T>(
    tokenizer: &Tokenizer,
    stop: &[u32],
    mut show: impl FnMut(&str) -> Result<()>,
    generate: impl FnOnce(&mut dyn FnMut(u32) -> Result<()>) -> Result<T>,
) -> Result<(T, String)> {
    let mut piece_of = tokenizer.stream();
    let mut ids = Vec::new();
    let mut shown = String::new();
    let mut show_unless_empty = |piece: &str| if piece.is_empty() { Ok(()) } else { show(piece) };
    let output = generate(&mut |id| {
        if !stop.contains(&id) {
            let piece = piece_of(id)?;
            show_unless_empty(&piece)?;
            shown += &piece;
            ids.push(id);
        }
        Ok(())
    })?;
    let text = tokenizer.decode(&ids)?;
    show_unless_empty(text.strip_prefix(&shown).unwrap_or_default())?;
    Ok((output, text))
}
