//! The attention layer.

use tensor_core::{AttentionOptions, Device, Error, Result, Tensor};

use crate::{Linear, Members, Module};

/// [`Tensor::attention`] between its four projections.
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
    heads: usize,
}

impl MultiheadAttention {
    /// A layer with random weights, whose `heads` share out `size`.
    pub fn new(size: usize, heads: usize, device: &Device) -> Result<Self> {
        if heads == 0 || !size.is_multiple_of(heads) {
            return Err(Error::invalid(format!(
                "attention: {heads} heads do not divide the size {size}"
            )));
        }
        let linear = || Linear::new(size, size, device);
        Ok(Self { query: linear()?, key: linear()?, value: linear()?, out: linear()?, heads })
    }

    /// Lets `x` attend to `context`, which may be `x` itself. Both are `[batch, length, size]`.
    pub fn forward(
        &self,
        x: &Tensor,
        context: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let in_heads = |projection: &Linear, input: &Tensor| match *input.shape() {
            [batch, length, size] => projection
                .forward(input)?
                .reshape([batch, length, self.heads, size / self.heads])?
                .transpose(1, 2),
            _ => Err(Error::invalid(format!("attention: {input:?} is not [batch, length, size]"))),
        };
        let mixed = in_heads(&self.query, x)?.attention(
            &in_heads(&self.key, context)?,
            &in_heads(&self.value, context)?,
            options,
        )?;
        self.out.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)
    }
}

impl Module for MultiheadAttention {
    fn members(&self) -> Members {
        Members::default()
            .module("query", &self.query)
            .module("key", &self.key)
            .module("value", &self.value)
            .module("out", &self.out)
    }
}
