//! Gives sequences their blocks: when they start, and as they grow.

use tensor_core::{Error, ErrorKind, Result};

use super::Scheduler;
use crate::engine::blocks::{Prefix, common_len};
use crate::engine::sequence::{Run, Sequence};
use crate::sampler::Rules;

/// Fewer tokens than this are computed again sooner than they are waited for.
const WORTH_WAITING: usize = 32;

impl Scheduler<'_> {
    /// Starts the sequences that wait, in their order, while there are places and blocks for them.
    pub(super) fn admit(&mut self) -> Result<()> {
        let mut at = 0;
        while self.running.len() < self.batch_limit
            && let Some(sequence) = self.waiting.get(at)
        {
            // A suspect reads its prompt with no other, so that a second failure is its own.
            let mut prefilling = self.running.iter().filter(|run| run.prefill_left() > 0);
            if prefilling.any(|run| run.sequence.is_suspect || sequence.is_suspect) {
                break;
            }
            let is_long = self.model.config().is_long(sequence.text.len());
            // The last token is computed in any case, for its logits.
            let shareable = if sequence.may_share { sequence.text.len() - 1 } else { 0 };
            let shareable = if self.model.config().only_cache_forgets() {
                shareable.min(sequence.prompt_len)
            } else {
                shareable
            };
            let start = &sequence.text[..shareable];
            let prefix = self.memory.pool.find(is_long, start);
            let will_have = |run: &Run| {
                let common = common_len(&run.sequence.text[..run.known], start);
                run.is_long == is_long
                    && run.computed < common
                    && common >= prefix.len + WORTH_WAITING
            };
            if self.running.iter().any(will_have) {
                at += 1;
            } else if !self.start(at, is_long, prefix)? {
                break;
            }
        }
        Ok(())
    }

    /// Whether the sequence has left the queue.
    fn start(&mut self, at: usize, is_long: bool, prefix: Prefix) -> Result<bool> {
        let Sequence { text, prompt_len, settings, .. } = &self.waiting[at];
        let known = text.len();
        let count = known.div_ceil(self.limits.block_len);
        let Prefix { mut blocks, partial, len: computed } = prefix;
        self.memory.pool.hold(&blocks);
        if !self.memory.reserve(self.model, count - blocks.len(), self.running.len() + 1)? {
            self.memory.pool.release(&blocks);
            // No other sequence's end would make room for it, and those behind it should not wait.
            let never_fits = self.running.is_empty() || count > self.memory.most_blocks();
            if never_fits && let Some(sequence) = self.waiting.remove(at) {
                sequence.end(Err(self.shortage(known)));
            }
            return Ok(never_fits);
        }
        let vocabulary = self.model.config().vocabulary;
        let rules = Rules::new(settings, text, *prompt_len, vocabulary, self.model.device())?;
        let Some(mut sequence) = self.waiting.remove(at) else { return Ok(false) };

        let shared = blocks.len();
        while blocks.len() < count {
            self.memory.pool.extend(is_long, &mut blocks);
        }
        self.copies.extend(partial.map(|from| [from, blocks[shared]]));
        if !std::mem::replace(&mut sequence.has_started, true) {
            sequence.set_cached(computed);
            self.totals.prompt_tokens += known as u64;
            self.totals.cached_prompt_tokens += computed as u64;
        }
        self.last_id += 1;
        self.running.push(Run {
            id: self.last_id,
            sequence,
            blocks,
            is_long,
            has_shared: computed > 0,
            computed,
            known,
            next: None,
            rules,
        });
        Ok(true)
    }

    /// Gives a block to each sequence that has filled its last. Where there is none, the youngest
    /// sequences make way or wait, so the oldest always goes on.
    pub(super) fn extend_blocks(&mut self) -> Result<()> {
        let mut at = 0;
        while let Some(run) = self.running.get(at) {
            let is_full = run.computed == run.blocks.len() * self.limits.block_len;
            let is_alone = self.running.len() == 1;
            if !(is_full && run.is_decoding()) {
                at += 1;
            } else if self.memory.reserve(self.model, 1, self.running.len())? {
                let run = &mut self.running[at];
                self.memory.pool.extend(run.is_long, &mut run.blocks);
            } else if at + 1 < self.running.len() {
                self.totals.preemptions += 1;
                self.restart(self.running.len() - 1);
            } else if is_alone && self.reads.is_empty() && self.flights.is_empty() {
                // It has had the tokens that were queued, and none of them was a stop token.
                let error = self.shortage(run.computed + 1);
                self.stop(at).end(Err(error));
            } else {
                break;
            }
        }
        Ok(())
    }

    fn shortage(&self, tokens: usize) -> Error {
        let room = self.memory.most_blocks() * self.limits.block_len;
        let message = format!(
            "the text needs a KV cache of {tokens} tokens, and the devices have room for {room}; \
             shorten it, add a device, or give --cache-dtype f16"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }
}
