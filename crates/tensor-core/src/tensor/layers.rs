//! Matrix products, and the fused ops that transformers are made of.

use smallvec::SmallVec;
use tensor_ir::{NormOp, Op, SoftmaxOp};

use crate::{Dim, Result, Tensor};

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
    /// The matrix product, with leading dimensions broadcast, as NumPy's `matmul`.
    ///
    /// `other` may be `f16` or `bf16` where `self` is `f32`. It is then read as it is stored, and
    /// the sums and the result are `f32`.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let as_matrices = || match (self.rank(), other.rank()) {
            (1, 1..) => {
                self.unsqueeze(0)?.matmul(other)?.squeeze(if other.rank() == 1 { -1 } else { -2 })
            }
            _ => self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
        };
        match (self.rank(), other.rank()) {
            (1, 1..) | (2.., 1) => as_matrices().map_err(|e| {
                e.context(format_args!("matmul({}, {})", self.0.meta(), other.0.meta()))
            }),
            _ => self.apply(Op::Matmul, &[other]),
        }
    }

    /// The softmax along `dim`.
    pub fn softmax(&self, dim: impl Dim) -> Result<Self> {
        self.apply(Op::Softmax { op: SoftmaxOp::Softmax, dim: self.dim("softmax", dim)? }, &[])
    }

    /// The logarithm of the softmax along `dim`, without its overflow.
    pub fn log_softmax(&self, dim: impl Dim) -> Result<Self> {
        self.apply(
            Op::Softmax { op: SoftmaxOp::LogSoftmax, dim: self.dim("log_softmax", dim)? },
            &[],
        )
    }

    /// Brings the last dimension to mean 0 and variance 1, then scales by `weight` and adds `bias`.
    pub fn layer_norm(&self, weight: &Self, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let parameters: SmallVec<[_; 2]> = [weight].into_iter().chain(bias).collect();
        self.apply(Op::Norm { op: NormOp::Layer, eps }, &parameters)
    }

    /// Divides the last dimension by its root mean square, then scales by `weight`.
    pub fn rms_norm(&self, weight: &Self, eps: f64) -> Result<Self> {
        self.apply(Op::Norm { op: NormOp::Rms, eps }, &[weight])
    }

    /// Rotary embedding, as Llama's: element `i` of the last dimension's first half turns with
    /// element `i` of its second. `cos` and `sin` broadcast to one half.
    pub fn rope(&self, cos: &Self, sin: &Self) -> Result<Self> {
        self.apply(Op::Rope { interleaved: false }, &[cos, sin])
    }

    /// As [`rope`](Self::rope), but neighbouring elements turn together.
    pub fn rope_interleaved(&self, cos: &Self, sin: &Self) -> Result<Self> {
        self.apply(Op::Rope { interleaved: true }, &[cos, sin])
    }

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
            Op::Attention { scale, causal, masked: mask.is_some(), positioned: position.is_some() },
            &rest,
        )
    }
}
