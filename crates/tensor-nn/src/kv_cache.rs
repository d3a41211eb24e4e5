//! The keys and values that one attention layer has seen.

use tensor_core::{AttentionOptions, DType, Device, Error, Result, Tensor};

/// One attention layer's keys and values. Its memory is allocated once, and written in place.
#[derive(Clone, Debug)]
pub struct KvCache {
    keys: Tensor,
    values: Tensor,
}

impl KvCache {
    /// Zeroed keys and values of `shape`: `[batch, heads, capacity, size]`.
    pub fn new(shape: [usize; 4], dtype: DType, device: &Device) -> Result<Self> {
        Ok(Self {
            keys: Tensor::zeros(shape, dtype, device)?,
            values: Tensor::zeros(shape, dtype, device)?,
        })
    }

    /// A cache that holds these keys and values, both `[batch, heads, length, size]`.
    pub fn from_tensors(keys: Tensor, values: Tensor) -> Result<Self> {
        if keys.rank() != 4 || values.rank() != 4 || keys.shape()[..3] != values.shape()[..3] {
            return Err(Error::invalid(format!(
                "kv cache: {keys:?} and {values:?} are not both [batch, heads, length, size]"
            )));
        }
        Ok(Self { keys, values })
    }

    /// All keys, written or not. While they are held, a write has to copy the cache.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// All values, written or not.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Stores `keys` and `values` from `position`, and gives the causal attention of `queries` over
    /// all that is stored up to them. `position` holds one integer, or one for each sequence.
    ///
    /// The cache may be `f16` or `bf16` where these are `f32`. If `options` has a block table, the
    /// cache is paged, and its first dimension is blocks.
    pub fn attend(
        &mut self,
        [queries, keys, values]: [&Tensor; 3],
        position: &Tensor,
        options: AttentionOptions<'_>,
    ) -> Result<Tensor> {
        self.keys.cache_write_(position, keys, options.table())?;
        self.values.cache_write_(position, values, options.table())?;
        queries.attention(&self.keys, &self.values, options.causal_from(position))
    }

    /// Makes sequence `i` a copy of sequence `indices[i]`, as beam search does after each step.
    /// The batch grows or shrinks to the number of indices. An index out of range poisons the cache.
    /// For a paged cache, reorder the rows of its block table instead.
    pub fn reorder(&mut self, indices: &Tensor) -> Result<()> {
        if indices.rank() != 1 {
            return Err(Error::invalid(format!("reorder: the indices {indices:?} are no vector")));
        }
        *self = Self {
            keys: self.keys.index_select(0, indices)?,
            values: self.values.index_select(0, indices)?,
        };
        Ok(())
    }
}
