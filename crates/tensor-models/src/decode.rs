//! The decoding loop. Each token is chosen on the device, so the loop can queue steps
//! ahead of the tokens that it has seen, and never waits for a round trip.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tensor_core::{DType, Pending, Tensor};

use crate::config::Config;
use crate::generation_config::GenerationConfig;
use crate::model::{Model, State};
use crate::sampler::Sampler;
use crate::tokenizer::Tokenizer;

/// How many tokens of a prompt go through the model at once, which bounds the activations.
pub(crate) const PREFILL_CHUNK: usize = 512;
/// The most steps that are queued ahead, however long the link.
const MAX_AHEAD: usize = 256;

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
        let len = self.prompt.len();
        let context = self.context.min(config.context);
        ensure!(len > 0, "the prompt is empty");
        ensure!(self.max_tokens > 0, "no token is asked for");
        ensure!(
            len < context,
            "the prompt has {len} tokens, and the context of {context} must hold an answer too; shorten it"
        );
        if let Some(id) = self.prompt.iter().find(|id| **id as usize >= config.vocabulary) {
            bail!("the tokenizer gave id {id}, and the model has only {}", config.vocabulary);
        }
        Ok(context.min(len.saturating_add(self.max_tokens)))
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
        let capacity = self.capacity(model.config())?;
        let mut state = model.start(capacity)?;
        let vocabulary = model.config().vocabulary;
        let mut sampler = Sampler::new(self, settings, vocabulary, capacity, model.device())?;
        let mut lookahead = Lookahead::measure(model)?;

        let start = Instant::now();
        let mut next = sampler.choose(self.prefill(model, &mut state)?.squeeze(0)?)?;
        state.is_decoding = settings.use_cache;
        let mut reads = VecDeque::from([next.checked.to_vec_async::<i64>()]);
        let mut tokens = Vec::new();
        let mut prefill = Duration::ZERO;
        loop {
            let queued = self.prompt.len() + tokens.len() + reads.len();
            for _ in 0..lookahead.ahead().saturating_sub(reads.len()).min(capacity - queued) {
                next = sampler.choose(model.forward(&next.id, &mut state)?.squeeze(0)?)?;
                reads.push_back(next.checked.to_vec_async());
            }
            let Some(read) = reads.pop_front() else { break };
            let token = *read.wait()?.first().context("the device chose no token")?;
            let token = u32::try_from(token).ok().with_context(|| {
                format!("the model's logits are NaN or infinite; {}", cause_of_nan(model))
            })?;
            lookahead.arrived();
            if tokens.is_empty() {
                prefill = start.elapsed();
            }
            tokens.push(token);
            emit(token)?;
            if self.stop.contains(&token) {
                break;
            }
        }
        Ok(Generated { tokens, prefill, decode: start.elapsed() - prefill })
    }

    /// As [`run_with`](Self::run_with), and also gives the text without its stop token. `show` gets
    /// that in pieces, each as soon as no later token can change it.
    pub fn stream(
        &self,
        model: &Model,
        settings: &GenerationConfig,
        tokenizer: &Tokenizer,
        mut show: impl FnMut(&str) -> Result<()>,
    ) -> Result<(Generated, String)> {
        let mut piece_of = tokenizer.stream();
        let mut shown = String::new();
        let mut show_unless_empty =
            |piece: &str| if piece.is_empty() { Ok(()) } else { show(piece) };
        let generated = self.run_with(model, settings, |token| {
            if !self.stop.contains(&token) {
                let piece = piece_of(token)?;
                show_unless_empty(&piece)?;
                shown += &piece;
            }
            Ok(())
        })?;
        let length = generated.tokens.iter().take_while(|id| !self.stop.contains(id)).count();
        let text = tokenizer.decode(&generated.tokens[..length])?;
        show_unless_empty(text.strip_prefix(&shown).unwrap_or_default())?;
        Ok((generated, text))
    }

    fn prefill(&self, model: &Model, state: &mut State) -> Result<Tensor> {
        let mut logits = None;
        for chunk in self.prompt.chunks(PREFILL_CHUNK) {
            logits = Some(
                model.forward(&Tensor::from_slice(chunk, [chunk.len()], model.device())?, state)?,
            );
        }
        logits.context("the prompt is empty")
    }
}

fn cause_of_nan(model: &Model) -> &'static str {
    if model.activations() == DType::F16 {
        "its activations may have overflowed f16, which --activations f32 would mend"
    } else {
        "its weights are damaged, or too large for their dtype, which --dtype f32 would mend"
    }
}

/// Works out how many steps have to be queued for the device never to run dry.
struct Lookahead {
    round_trip: Duration,
    /// When the latest tokens came.
    arrivals: VecDeque<Instant>,
}

impl Lookahead {
    const WINDOW: usize = 8;
    /// The time of a step, until two have been seen. Too low a guess wastes a few after a stop token.
    const FIRST_GUESS: Duration = Duration::from_millis(8);

    /// Each step has to reach every device, so the farthest sets the pace.
    fn measure(model: &Model) -> tensor_core::Result<Self> {
        let sync = || {
            let syncs: Vec<_> =
                model.stages.iter().map(|stage| stage.device.sync_async()).collect();
            syncs.into_iter().try_for_each(Pending::wait)
        };
        let round_trip = match model.round_trip.get() {
            Some(known) => *known,
            None => {
                // The first also waits for whatever was queued before.
                let start = sync().map(|()| Instant::now())?;
                *sync().map(|()| model.round_trip.get_or_init(|| start.elapsed()))?
            }
        };
        Ok(Self { round_trip, arrivals: VecDeque::new() })
    }

    fn arrived(&mut self) {
        if self.arrivals.len() == Self::WINDOW {
            self.arrivals.pop_front();
        }
        self.arrivals.push_back(Instant::now());
    }

    /// The steps that fit in a round trip, one that is running and one to spare. While too few
    /// are queued, tokens come slower than the device could make them, and this still rises.
    fn ahead(&self) -> usize {
        let span =
            self.arrivals.front().zip(self.arrivals.back()).map(|(first, last)| *last - *first);
        let per_trip = match span {
            Some(span) if !span.is_zero() => {
                self.round_trip.div_duration_f64(span) * (self.arrivals.len() - 1) as f64
            }
            _ => self.round_trip.div_duration_f64(Self::FIRST_GUESS),
        };
        (per_trip as usize).saturating_add(2).min(MAX_AHEAD)
    }
}
