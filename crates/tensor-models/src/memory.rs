//! The memory that a model takes on its devices.

use anyhow::Result;
use tensor_core::DType;

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::kv_cache::BLOCK_LEN;
use crate::parts::{LayerParts, Layout, Part};
use crate::precision::Form;
use crate::step::PREFILL_CHUNK;

/// The bytes that a model takes.
#[derive(Clone, Copy)]
pub(crate) struct MemoryNeeds {
    /// The embeddings, the last norm and the logits, which the first device has.
    pub ends: u64,
    /// One layer with its cache.
    pub layer: u64,
    /// What any device needs besides, while it works.
    pub working: u64,
}

impl MemoryNeeds {
    /// What device number `index` needs without any layer.
    pub fn fixed(&self, index: usize) -> u64 {
        self.working + if index == 0 { self.ends } else { 0 }
    }
}

fn floats(count: usize, times: usize) -> u64 {
    (4 * count as u64).saturating_mul(times as u64)
}

impl Config {
    /// The keys and values of one token in one layer.
    pub(crate) fn cache_bytes(&self, dtype: DType) -> u64 {
        2 * (self.kv_heads * self.head_dim) as u64 * dtype.size() as u64
    }

    /// What is alive at once while `tokens` pass a layer and attend to `keys`. Half precision counts
    /// as `f32`, to which a kernel may widen it.
    pub(crate) fn step_bytes(&self, tokens: usize, keys: usize) -> u64 {
        let &Self { hidden, intermediate, heads, kv_heads, head_dim, .. } = self;
        let experts = self.experts.as_ref().map_or(0, |it| it.active * (it.intermediate + hidden));
        let width =
            4 * (hidden + intermediate.max(experts)) + 3 * (heads + 2 * kv_heads) * head_dim;
        floats(width, tokens) + floats(keys, 8 * tokens.min(48))
    }

    /// Choosing a token takes several copies of the logits, and room to sort them.
    pub(crate) fn sampling_bytes(&self, rows: usize) -> u64 {
        floats(self.vocabulary, 12 * rows)
    }
}

impl Checkpoint {
    /// The memory that the model takes for a text of `capacity` tokens, `prompt` of them given,
    /// with a KV cache of the dtype `cache`.
    pub(crate) fn needs(
        &self,
        prompt: usize,
        capacity: usize,
        cache: DType,
    ) -> Result<MemoryNeeds> {
        let config = &self.config;
        let cached = if config.is_encoder() { 0 } else { capacity };
        let cached = cached.next_multiple_of(BLOCK_LEN.min(capacity));
        let cache_bytes = config.cache_bytes(cache).saturating_mul(cached as u64);
        let mut layer = 0;
        for parts in &self.parts.layers {
            layer = layer.max(self.bytes_of(LayerParts::all(parts))? + cache_bytes);
        }
        Ok(MemoryNeeds {
            ends: self.bytes_of(self.parts.ends())? + config.sampling_bytes(1),
            layer,
            working: self.converting()?.max(config.step_bytes(prompt.min(PREFILL_CHUNK), capacity)),
        })
    }

    fn bytes_of<'a>(&self, parts: impl IntoIterator<Item = &'a Part>) -> Result<u64> {
        let mut total = 0;
        for part in parts {
            for tensor in part.tensors().filter(|_| !self.is_tied_head(part)) {
                total += self.form(part, tensor)?.bytes(tensor.1.iter().product::<usize>() as u64);
            }
            total += self.adapter.as_ref().map_or(0, |adapter| adapter.bytes(part));
        }
        Ok(total)
    }

    /// The most that is alive at once while a tensor, or a slab of one, is converted.
    fn converting(&self) -> Result<u64> {
        let mut most = 0;
        for part in self.parts.all() {
            let Some(first) = part.weights.first() else { continue };
            let count = part.weights.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
            most = most.max(match self.form(part, first)? {
                Form::Quantized(_) if part.layout == Layout::Transposed => floats(count, 3),
                Form::Dequantized(..) => floats(count, 2),
                // Each thread of a CPU widens a strip of a matrix.
                Form::Quantized(_) | Form::Blocks(_) => floats(self.config.intermediate, 4096),
                Form::Floats(_) if self.asked_dtype().is_some() => floats(count.min(1 << 20), 3),
                Form::Floats(_) => 0,
            });
        }
        Ok(most)
    }
}
