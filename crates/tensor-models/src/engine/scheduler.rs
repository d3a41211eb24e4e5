//! Continuous batching: requests join and leave between steps, and steps are queued ahead of the
//! tokens that have arrived.

mod admission;
mod pipeline;
mod plan;

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tensor_core::{DType, DeviceKind, Error, ErrorKind, Result};

use self::pipeline::{Flight, Read};
use super::memory::{KEPT_TOKENS, Memory};
use super::pace::Pace;
use super::request::Token;
use super::sequence::{Run, Sequence};
use super::{EngineStats, Limits};
use crate::model::Model;
use crate::sampler::Choice;
use crate::step::PREFILL_CHUNK;

/// The tokens of prompts in a step that other requests wait for, unless all devices are GPUs.
const SHARED_CPU_CHUNK: usize = 128;

pub(crate) struct Scheduler<'a> {
    model: &'a Model,
    limits: Limits,
    memory: Memory,
    pace: Pace,
    shared_chunk: usize,
    /// Below `limits.max_batch` for a while after a step has failed.
    batch_limit: usize,
    waiting: VecDeque<Sequence>,
    /// The oldest first.
    running: Vec<Run>,
    last_id: u64,
    /// The blocks that the next step copies.
    copies: Vec<[usize; 2]>,
    /// The steps that are queued on only some of the stages, and those that are queued whole.
    flights: VecDeque<Flight>,
    reads: VecDeque<Read>,
    totals: EngineStats,
}

impl<'a> Scheduler<'a> {
    pub fn new(model: &'a Model, limits: Limits) -> Result<Self> {
        let mut shared_chunk = PREFILL_CHUNK;
        for stage in &model.stages {
            if stage.device.kind()? != DeviceKind::Gpu {
                shared_chunk = SHARED_CPU_CHUNK;
            }
        }
        Ok(Self {
            model,
            limits,
            memory: Memory::new(model, limits),
            pace: Pace::new(model.round_trip()?),
            shared_chunk,
            batch_limit: limits.max_batch,
            waiting: VecDeque::new(),
            running: Vec::new(),
            last_id: 0,
            copies: Vec::new(),
            flights: VecDeque::new(),
            reads: VecDeque::new(),
            totals: EngineStats::default(),
        })
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn stats(&self) -> EngineStats {
        let pool = &self.memory.pool;
        EngineStats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            cache_tokens_used: (pool.len() - pool.available()) * self.limits.block_len,
            cache_tokens: pool.len() * self.limits.block_len,
            ..self.totals
        }
    }

    /// Whether it has no request, and a cache that some have made larger than it need stay.
    pub fn can_shrink(&self) -> bool {
        let EngineStats { running, waiting, cache_tokens, .. } = self.stats();
        running + waiting == 0 && cache_tokens > 2 * KEPT_TOKENS
    }

    /// Forgets the whole cache, and the steps that are queued. No sequence is running.
    pub fn clear(&mut self) {
        self.flights.clear();
        self.reads.clear();
        self.copies.clear();
        self.memory = Memory::new(self.model, self.limits);
    }

    /// Lets go of the requests that are cancelled, and queues a step if the devices need one. It gives
    /// how soon to call it again, even if no result or request has come by then.
    ///
    /// An error here or from [`receive`](Self::receive) is the end of all requests.
    pub fn advance(&mut self) -> Result<Option<Duration>> {
        self.waiting.retain(|sequence| !sequence.is_cancelled());
        while let Some(at) = self.running.iter().position(|run| run.sequence.is_cancelled()) {
            self.stop(at);
            self.relax();
        }
        let delay = self.pace.delay(self.reads.iter().map(|read| read.work));
        if delay != Some(Duration::ZERO) {
            return Ok(delay);
        }
        match self.tick() {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(error) => {
                if self.running.is_empty()
                    && !is_fatal(&error)
                    && let Some(starting) = self.waiting.pop_front()
                {
                    starting.end(Err(error.clone()));
                }
                let all = Vec::from_iter(self.running.iter().map(|run| run.id));
                self.recover(error, &all)?;
            }
        }
        Ok(delay)
    }

    /// The result of the oldest step. Without one, it is never ready.
    pub fn poll_read(&mut self, cx: &mut Context) -> Poll<Result<Vec<Choice>>> {
        self.reads.front_mut().map_or(Poll::Pending, |read| read.choices.poll_unpin(cx))
    }

    /// Hands out what [`poll_read`](Self::poll_read) has given.
    pub fn receive(&mut self, choices: Result<Vec<Choice>>) -> Result<()> {
        let Some(read) = self.reads.pop_front() else { return Ok(()) };
        let choices = match choices {
            Ok(choices) => choices,
            Err(error) => return self.recover(error, &read.suspects),
        };
        self.pace.arrived(read.work, !self.reads.is_empty());
        for (id, choice) in read.runs.into_iter().zip(choices) {
            if let Some(at) = self.position(id) {
                self.deliver(at, choice);
            }
        }
        Ok(())
    }

    /// Ends every request with `error`.
    pub fn fail(&mut self, error: &Error) {
        let running = self.running.drain(..).map(|run| run.sequence);
        running.chain(self.waiting.drain(..)).for_each(|sequence| sequence.end(Err(error.clone())));
        self.clear();
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.running.binary_search_by_key(&id, |run| run.id).ok()
    }

    fn deliver(&mut self, at: usize, Choice { id, logprob, alternatives }: Choice) {
        let run = &mut self.running[at];
        let Some(id) = id else {
            // A NaN in a later token of another prompt may have spoilt the prefix that they share.
            run.sequence.may_share = false;
            if run.has_shared {
                return self.restart(at);
            }
            return self.stop(at).end(Err(nan_error(self.model)));
        };
        let finish = run.sequence.push(id);
        self.memory.pool.record(&run.blocks, run.shareable(self.model));
        self.totals.generated_tokens += 1;
        let token = Token { id, logprob, alternatives, finish };
        if finish.is_some() {
            self.relax();
            return self.stop(at).end(Ok(token));
        }
        run.sequence.send(token);
        if self.model.config().is_long(run.sequence.text.len()) != run.is_long {
            self.restart(at);
        }
    }

    /// Takes a sequence out of the batch, and frees its blocks. The steps that are queued may still
    /// write to them, but do so before any that a new holder queues.
    fn stop(&mut self, at: usize) -> Sequence {
        let run = self.running.remove(at);
        self.memory.pool.release(&run.blocks);
        run.sequence
    }

    /// Has a sequence start again, from the tokens that have arrived.
    fn restart(&mut self, at: usize) {
        let sequence = self.stop(at);
        self.waiting.push_front(sequence);
    }

    /// After a step has failed, which poisons the cache, all sequences start again. One of its
    /// `suspects` that was so before is ended. With no suspect, the batch was too large.
    fn recover(&mut self, error: Error, suspects: &[u64]) -> Result<()> {
        if is_fatal(&error) {
            return Err(error);
        }
        if suspects.is_empty() && self.running.len() > 1 {
            self.batch_limit = self.running.len() / 2;
        }
        while let Some(Run { id, mut sequence, .. }) = self.running.pop() {
            if suspects.contains(&id) && std::mem::replace(&mut sequence.is_suspect, true) {
                sequence.end(Err(error.clone()));
            } else {
                self.waiting.push_front(sequence);
            }
        }
        self.clear();
        Ok(())
    }

    /// Each request that ends lets a batch that was made smaller grow again.
    fn relax(&mut self) {
        self.batch_limit = self.limits.max_batch.min(self.batch_limit.saturating_add(1));
    }
}

fn is_fatal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::SessionLost | ErrorKind::EndedByOperator)
}

fn nan_error(model: &Model) -> Error {
    let cause = if model.activations() == DType::F16 {
        "its activations may have overflowed f16, which --activations f32 would mend"
    } else if model.cache_dtype == DType::F16 {
        "its KV cache may have overflowed f16, which --cache-dtype bf16 would mend"
    } else {
        "its weights are damaged, or too large for their dtype, which --dtype f32 would mend"
    };
    Error::new(ErrorKind::Io, format!("the model's logits are NaN or infinite; {cause}"))
}
