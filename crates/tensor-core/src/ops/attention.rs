//! Attention.

use smallvec::SmallVec;
use tensor_ir::{AttentionParams, Meta, Op};

use super::Decomposed;
use crate::{DType, Result, Tensor};

/// Which keys each query sees in [`Tensor::attention`]. By default it sees all.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionOptions<'a> {
    causal: bool,
    position: Option<&'a Tensor>,
    mask: Option<&'a Tensor>,
    scale: Option<f64>,
}

impl<'a> AttentionOptions<'a> {
    /// Query `i` sees keys 0 to `i`.
    pub fn causal(mut self) -> Self {
        self.causal = true;
        self
    }

    /// Query `i` sees keys 0 to `position + i`, where `position` is a one-element integer tensor.
    /// Later keys are never read, so keys and values can be whole caches.
    pub fn causal_from(mut self, position: &'a Tensor) -> Self {
        self.position = Some(position);
        self.causal()
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`. A `bool` one is true for the keys
    /// that take part; a float one is added to the scores.
    pub fn mask(mut self, mask: &'a Tensor) -> Self {
        self.mask = Some(mask);
        self
    }

    /// What the scores are multiplied by. The default is `1 / sqrt(size)`.
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = Some(scale);
        self
    }
}

impl Tensor {
    /// Scaled dot-product attention of these queries, all as `[batch, heads, length, size]`.
    ///
    /// With fewer key heads than query heads, each serves a group of neighbouring query heads.
    /// A query that sees no key gives zeros.
    pub fn attention(&self, keys: &Self, values: &Self, options: AttentionOptions) -> Result<Self> {
        let AttentionOptions { causal, position, mask, scale } = options;
        let scale = scale.unwrap_or_else(|| {
            (self.shape().last().map_or(1, |size| *size.max(&1)) as f64).sqrt().recip()
        });
        let rest: SmallVec<[_; 4]> =
            [keys, values].into_iter().chain(mask).chain(position).collect();
        self.apply(
            Op::Attention {
                params: AttentionParams {
                    scale,
                    softcap: None,
                    causal,
                    window: None,
                    masked: mask.is_some(),
                    positioned: position.is_some(),
                    paged: false,
                    precision: self.0.client().precision(),
                },
            },
            &rest,
        )
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let Op::Attention { params } = op else { return Ok(None) };
    let inputs = inputs.iter().cloned().map(Tensor::upcast).collect::<Result<Vec<_>>>()?;
    let [mask, position, _] = params.optional(&inputs[3..]);
    Ok(Some(vec![attention(params.scale, params.causal, &inputs[..3], mask, position)?]))
}

fn attention(
    scale: f64,
    causal: bool,
    qkv: &[Tensor],
    mask: Option<&Tensor>,
    position: Option<&Tensor>,
) -> Result<Tensor> {
    let (q, k, v) = (&qkv[0], &qkv[1], &qkv[2]);
    let (batch, heads, queries, key_heads, keys) =
        (q.shape()[0], q.shape()[1], q.shape()[2], k.shape()[1], k.shape()[2]);
    // The queries of the heads that share a key head are the rows of one product.
    let grouped = |x: &Tensor| {
        x.reshape([batch, key_heads, heads / key_heads.max(1) * queries, x.shape()[3]])
    };
    let mut scores =
        grouped(&q.mul(scale)?)?.matmul(&k.t()?)?.reshape([batch, heads, queries, keys])?;
    if causal {
        let count = |len| Tensor::arange(0, len, 1, DType::I64, &q.device());
        let own = position
            .into_iter()
            .try_fold(count(queries)?, |own, at| own + at.reshape([1])?.to_dtype(DType::I64))?;
        scores = scores.masked_fill(&count(keys)?.gt(&own.unsqueeze(1)?)?, f64::NEG_INFINITY)?;
    }
    let weights = match mask.filter(|_| keys > 0) {
        None => scores.softmax(-1)?,
        Some(mask) => {
            let scores = if mask.dtype() == DType::Bool {
                scores.masked_fill(&mask.logical_not()?, f64::NEG_INFINITY)
            } else {
                scores + mask
            }?;
            let blind = scores.detach().max_dim(-1, true)?.eq(f64::NEG_INFINITY)?;
            scores.masked_fill(&blind, 0)?.softmax(-1)?.masked_fill(&blind, 0)?
        }
    };
    grouped(&weights)?.matmul(v)?.reshape([batch, heads, queries, v.shape()[3]])
}
