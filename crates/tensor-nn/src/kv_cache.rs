//! The keys and values that one attention layer has seen.

use tensor_core::{AttentionOptions, DType, Device, Result, Tensor};

/// One attention layer's keys and values, in room that is taken once and never copied.
#[derive(Debug)]
pub struct KvCache {
    keys: Tensor,
    values: Tensor,
}

impl KvCache {
    /// Room for keys and for values of `shape`: `[batch, heads, capacity, size]`.
    pub fn new(shape: [usize; 4], dtype: DType, device: &Device) -> Result<Self> {
        Ok(Self {
            keys: Tensor::zeros(shape, dtype, device)?,
            values: Tensor::zeros(shape, dtype, device)?,
        })
    }

    /// Stores `keys` and `values` from `position`, a one-element integer tensor, and gives the
    /// causal attention of `queries` over all that is stored up to them.
    pub fn attend(
        &mut self,
        [queries, keys, values]: [&Tensor; 3],
        position: &Tensor,
        options: AttentionOptions<'_>,
    ) -> Result<Tensor> {
        self.keys.slice_assign_at_(2, position, keys)?;
        self.values.slice_assign_at_(2, position, values)?;
        queries.attention(&self.keys, &self.values, options.causal_from(position))
    }
}
