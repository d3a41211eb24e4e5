//! The KV cache as the scheduler sees it: blocks to hand out, and more of them when those run short.

use std::time::{Duration, Instant};

use tensor_core::Result;

use super::Limits;
use super::blocks::BlockPool;
use crate::kv_cache::KvCache;
use crate::model::Model;
use crate::step::PREFILL_CHUNK;

/// Up to this many tokens, the cache grows rather than forget a prefix. Past them it grows only for
/// requests that are running, so that it does not take a shared device for itself.
pub const KEPT_TOKENS: usize = 16_384;
/// How long a device that had no room is left alone. Asking it waits for the steps that are queued.
const PATIENCE: Duration = Duration::from_secs(5);

/// How long a device that had four times the room that is wanted is trusted to have it still.
const TRUST: Duration = Duration::from_secs(60);

pub struct Memory {
    pub pool: BlockPool,
    pub cache: KvCache,
    limits: Limits,
    /// When the devices last had room for fewer blocks than were wanted, and for how many in all.
    shortfall: Option<(Instant, usize)>,
    /// The same, of the last time that they had enough.
    plenty: Option<(Instant, usize)>,
}

impl Memory {
    pub fn new(model: &Model, limits: Limits) -> Self {
        Self {
            pool: BlockPool::new(limits.block_len),
            cache: KvCache::new(model, limits.block_len),
            limits,
            shortfall: None,
            plenty: None,
        }
    }

    /// The most blocks that the cache can have, as far as is known.
    pub fn most_blocks(&self) -> usize {
        let limit = self.limits.cache_tokens.div_ceil(self.limits.block_len);
        self.shortfall.map_or(limit, |(_, room)| room.max(self.pool.len()))
    }

    /// Whether `count` more blocks can be taken for one of `sequences` that are to run, once the cache
    /// has grown if it should and can.
    pub fn reserve(&mut self, model: &Model, count: usize, sequences: usize) -> Result<bool> {
        let Limits { block_len, cache_tokens, assured_tokens, context, .. } = self.limits;
        let len = self.pool.len();
        let keeps_prefixes = len * block_len < KEPT_TOKENS;
        let usable = if keeps_prefixes { self.pool.free() } else { self.pool.available() };
        if usable >= count {
            return Ok(true);
        }
        let most = cache_tokens.div_ceil(block_len) - len;
        let mut added = assured_tokens.div_ceil(block_len).saturating_sub(len).min(most);
        let is_last_chance = sequences == 1 && self.pool.available() < count;
        let may_ask =
            self.shortfall.is_none_or(|(at, _)| is_last_chance || at.elapsed() > PATIENCE);
        if usable + added < count && added < most && may_ask {
            let config = model.config();
            let longest = context.min((len + count) * block_len);
            let spare = config.step_bytes(PREFILL_CHUNK.min(longest) + sequences, longest)
                + config.sampling_bytes(sequences);
            let wanted = (count - usable).max(len).min(most);
            let is_ample =
                |(at, all): (Instant, usize)| at.elapsed() < TRUST && all / 4 >= len + wanted;
            let mut room = wanted;
            if !self.plenty.is_some_and(is_ample) {
                room = self.cache.room(model, spare)?.max(added);
                self.plenty = (room >= wanted).then(|| (Instant::now(), len.saturating_add(room)));
            }
            self.shortfall = (room < wanted).then(|| (Instant::now(), len + room));
            // Blocks that are still too few would only be taken from the device's other users.
            if self.pool.available() + wanted.min(room) >= count {
                added = wanted.min(room);
            }
        }
        if added > 0 {
            self.cache.grow(model, added)?;
            self.pool.grow(added);
        }
        Ok(self.pool.available() >= count)
    }
}
