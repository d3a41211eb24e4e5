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

pub struct Memory {
    pub pool: BlockPool,
    pub cache: KvCache,
    limits: Limits,
    refused_at: Option<Instant>,
}

impl Memory {
    pub fn new(model: &Model, limits: Limits) -> Self {
        Self {
            pool: BlockPool::new(limits.block_len),
            cache: KvCache::new(model, limits.block_len),
            limits,
            refused_at: None,
        }
    }

    /// Whether `count` more blocks can be taken, once the cache has grown if it should and can.
    /// If `is_urgent`, nothing else is left to run.
    pub fn reserve(&mut self, model: &Model, count: usize, is_urgent: bool) -> Result<bool> {
        let Limits { block_len, cache_tokens, assured_tokens, max_batch, context, .. } =
            self.limits;
        let len = self.pool.len();
        let keeps_prefixes = len * block_len < KEPT_TOKENS;
        let usable = if keeps_prefixes { self.pool.free() } else { self.pool.available() };
        if usable >= count {
            return Ok(true);
        }
        let most = cache_tokens.div_ceil(block_len) - len;
        let assured = assured_tokens.div_ceil(block_len).saturating_sub(len);
        let mut added = assured.min(most);
        let may_ask = is_urgent || self.refused_at.is_none_or(|at| at.elapsed() > PATIENCE);
        if usable + added < count && added < most && may_ask {
            let config = model.config();
            let spare = config.step_bytes(PREFILL_CHUNK.min(context) + max_batch, context)
                + config.sampling_bytes(max_batch);
            let wanted = (count - usable).max(len).min(most);
            added = wanted.min(self.cache.room(model, spare)?).max(added);
            self.refused_at = (added < wanted).then(Instant::now);
        }
        if added > 0 {
            self.cache.grow(model, added)?;
            self.pool.grow(added);
        }
        Ok(self.pool.available() >= count)
    }
}
