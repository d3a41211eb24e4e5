//! One request inside the engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_channel::mpsc::{self, UnboundedSender};
use tensor_core::{Error, ErrorKind, Result, Tensor};

use super::request::{Finish, Refusal, Request, Token, Tokens, capacity};
use crate::generation_config::GenerationConfig;
use crate::model::Model;
use crate::sampler::{Rules, Sampler};

/// What a request is, whether it waits or runs. One that is preempted keeps this much.
pub(crate) struct Sequence {
    /// The prompt, and the tokens that have arrived since.
    pub text: Vec<u32>,
    pub prompt_len: usize,
    /// The length at which the text ends.
    pub capacity: usize,
    pub settings: GenerationConfig,
    /// Whether it may start from what others have left in the cache.
    pub may_share: bool,
    pub has_started: bool,
    /// Whether a step has failed that it may have been the cause of, and no token has come since.
    pub is_suspect: bool,
    /// Engines count the requests that they hold by the clones of this.
    pub place: Option<Arc<()>>,
    random: (u64, u64),
    logprobs: Option<usize>,
    sender: UnboundedSender<Result<Token>>,
    cached: Arc<AtomicUsize>,
}

impl Sequence {
    pub fn new(request: Request, model: &Model, context: usize) -> Result<(Self, Tokens), Refusal> {
        let Request { prompt, max_tokens, sampling, seed, logprobs } = request;
        let config = model.config();
        let capacity = capacity(config, context, &prompt, max_tokens)?;
        sampling.check(config.vocabulary).map_err(Refusal::Invalid)?;
        let draws = if sampling.temperature > 0.0 { capacity - prompt.len() } else { 0 };
        let random = match seed {
            Some(seed) => (seed, 0),
            None => model.device().reserve_random(draws as u64 * config.vocabulary as u64),
        };
        let (sender, receiver) = mpsc::unbounded();
        let tokens = Tokens { receiver, cached: Arc::default(), engine: None };
        let sequence = Self {
            prompt_len: prompt.len(),
            text: prompt,
            capacity,
            settings: sampling,
            may_share: true,
            has_started: false,
            is_suspect: false,
            place: None,
            random,
            logprobs,
            sender,
            cached: tokens.cached.clone(),
        };
        Ok((sequence, tokens))
    }

    pub fn is_cancelled(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn set_cached(&self, tokens: usize) {
        self.cached.store(tokens, Relaxed);
    }

    /// Adds a token that has arrived, and says whether it ends the text.
    pub fn push(&mut self, id: u32) -> Option<Finish> {
        self.text.push(id);
        self.is_suspect = false;
        if self.settings.stop.contains(&id) {
            Some(Finish::Stop)
        } else {
            (self.text.len() == self.capacity).then_some(Finish::Length)
        }
    }

    pub fn send(&self, token: Token) {
        // A client that has left is noticed before the next step.
        let _ = self.sender.unbounded_send(Ok(token));
    }

    /// Gives up its place before its client hears of the end, and may ask for another.
    pub fn end(mut self, last: Result<Token>) {
        self.place = None;
        let _ = self.sender.unbounded_send(last);
        self.sender.close_channel();
    }
}

impl Drop for Sequence {
    /// No text just breaks off. After [`end`](Self::end), the channel takes nothing more.
    fn drop(&mut self) {
        let error = || Error::new(ErrorKind::SessionLost, "the model has been unloaded");
        if !self.is_cancelled() {
            let _ = self.sender.unbounded_send(Err(error()));
        }
    }
}

/// A sequence that holds blocks. What it has queued is ahead of the tokens that have arrived.
pub(super) struct Run {
    /// A sequence gets a new one each time that it starts, so results of an earlier start are dropped.
    pub id: u64,
    pub sequence: Sequence,
    pub blocks: Vec<usize>,
    pub is_long: bool,
    /// Whether it started from a prefix that another had computed.
    pub has_shared: bool,
    /// How many of its tokens have been queued into the cache.
    pub computed: usize,
    /// How many tokens it started with. Those that follow are taken from the device.
    pub known: usize,
    /// There is none while it reads its prompt, or while the step that chooses it is between stages.
    pub next: Option<NextToken>,
    pub rules: Rules,
}

/// Where on the device the token lies that a sequence's next step takes.
pub(super) struct NextToken {
    /// What tells `ids` from those that other steps chose.
    pub step: u64,
    pub ids: Tensor,
    pub row: usize,
}

impl Run {
    pub fn prefill_left(&self) -> usize {
        self.known.saturating_sub(self.computed)
    }

    /// Whether its prompt is queued, and it needs more steps. The last token is never computed.
    pub fn is_decoding(&self) -> bool {
        self.computed >= self.known && self.computed + 1 < self.sequence.capacity
    }

    pub fn sampler(&self) -> Sampler<'_> {
        let Sequence { ref settings, random, logprobs, .. } = self.sequence;
        Sampler { settings, rules: &self.rules, random, logprobs }
    }

    /// The start of its text that others may take from its blocks.
    pub fn shareable(&self, model: &Model) -> &[u32] {
        let Sequence { text, prompt_len, .. } = &self.sequence;
        // As part of a prompt, an answer would then have other keys and values.
        let end = if model.config().only_cache_forgets() { *prompt_len } else { text.len() };
        &text[..end.min(self.computed)]
    }
}
