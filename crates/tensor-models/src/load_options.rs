//! How a model is loaded, and how many requests it serves.

use anyhow::{Result, ensure};
use tensor_core::{DType, Device, Error, Quantization};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::engine::Limits;
use crate::kv_cache::BLOCK_LEN;
use crate::model::Model;
use crate::split::split_for;
use crate::step::PREFILL_CHUNK;

/// The tokens of KV cache that a model must have room for, unless its options say.
const LEAST_CACHE: usize = 1024;

/// How a model is loaded. By default its weights keep their stored form. Its activations take their
/// dtype too where the devices have tensor cores for it, and are else `f32`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    activations: Option<DType>,
    dtype: Option<DType>,
    quantization: Option<Quantization>,
    cache: Option<DType>,
    context: Option<usize>,
    cache_tokens: Option<usize>,
    block_len: Option<usize>,
    max_batch: Option<usize>,
    max_queue: Option<usize>,
    split: Vec<f64>,
}

impl LoadOptions {
    /// The dtype of the activations and the KV cache: `f32`, `f16` or `bf16`. For the last two, the
    /// weights are converted to it.
    pub fn activations(self, dtype: DType) -> Self {
        Self { activations: Some(dtype), ..self }
    }

    /// Keeps the matrices on the devices as `f32`, `f16` or `bf16`.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Quantizes the matrices while they load. The embeddings and the head keep at least eight bits.
    pub fn quantization(self, format: Quantization) -> Self {
        Self { quantization: Some(format), ..self }
    }

    /// The dtype of the KV cache alone, which may be `f16` or `bf16` under `f32` activations. By default
    /// it is theirs, or `f16` for a quantized GGUF file.
    pub fn cache(self, dtype: DType) -> Self {
        Self { cache: Some(dtype), ..self }
    }

    /// The most tokens of a prompt and its answer. The KV cache starts with room for so many. By default
    /// it is the model's own, and a text fails if it outgrows their memory.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// The most tokens that the KV cache grows to, for all requests together. It also bounds the context.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// The tokens in a block of the KV cache.
    #[doc(hidden)]
    pub fn block_len(self, tokens: usize) -> Self {
        Self { block_len: Some(tokens), ..self }
    }

    /// The most requests that run at once. The default is 32.
    pub fn max_batch(self, requests: usize) -> Self {
        Self { max_batch: Some(requests), ..self }
    }

    /// The most requests that wait besides those. The default is 256.
    pub fn max_queue(self, requests: usize) -> Self {
        Self { max_queue: Some(requests), ..self }
    }

    /// Each device's proportion of the layers. By default they become about equally full.
    pub fn split(self, proportions: Vec<f64>) -> Self {
        Self { split: proportions, ..self }
    }

    pub(crate) fn limits(&self, config: &Config) -> Result<Limits> {
        let counts = [
            ("--context", self.context),
            ("--cache-tokens", self.cache_tokens),
            ("--max-batch", self.max_batch),
            ("the block length", self.block_len),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::invalid(format!("{name} is 0; give 1 or more")).into());
        }
        let longest = config.context;
        let context = self.context.unwrap_or(longest.min(self.cache_tokens.unwrap_or(longest)));
        ensure!(context <= longest, "--context {context} is past the model's own, {longest}");
        let max_batch = self.max_batch.unwrap_or(32);
        let block_len = self.block_len.unwrap_or(BLOCK_LEN).min(context);
        let all_full = context.next_multiple_of(block_len).saturating_mul(max_batch.max(4));
        let cache_tokens = self.cache_tokens.unwrap_or(all_full);
        ensure!(
            context <= cache_tokens,
            "--context {context} is past --cache-tokens {cache_tokens}"
        );
        Ok(Limits {
            context,
            max_batch,
            max_queue: self.max_queue.unwrap_or(256),
            block_len,
            cache_tokens,
            assured_tokens: self.context.unwrap_or(context.min(LEAST_CACHE)),
        })
    }
}

impl Checkpoint {
    /// The same, with the dtypes of `options`.
    pub fn with_options(self, options: &LoadOptions) -> Self {
        self.with_dtype(options.dtype)
            .with_quantization(options.quantization)
            .with_activations(options.activations)
            .with_cache(options.cache)
    }

    /// Splits the layers over `devices`, and sends each its own. What cannot fit is refused first.
    pub fn load_on(self, devices: &[Device], options: &LoadOptions) -> Result<Model> {
        let checkpoint = self.with_options(options);
        let capacity = options.limits(checkpoint.config())?.assured_tokens;
        let prompt = capacity.min(PREFILL_CHUNK);
        let placements = split_for(&checkpoint, prompt, capacity, devices, &options.split)?;
        checkpoint.load_split(&placements)
    }
}
