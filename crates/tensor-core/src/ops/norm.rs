//! Norms: over rows, over groups of channels, and over a batch.

mod decompose;
mod gradient;

use smallvec::SmallVec;
use tensor_ir::{NormOp, Op};

pub use self::decompose::decompose;
pub use self::gradient::gradient;
use crate::{Result, Tensor};

impl Tensor {
    /// Unlike PyTorch's, it spans only the last dimension. It brings that to mean 0 and variance 1,
    /// then scales by `weight` and adds `bias`.
    ///
    /// In every norm, `eps` is added to the variance, and either `self` or its parameters may be
    /// `f16` or `bf16` where the other is `f32`. The result has `self`'s dtype.
    pub fn layer_norm(&self, weight: &Self, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let parameters: SmallVec<[_; 2]> = [weight].into_iter().chain(bias).collect();
        self.apply(Op::Norm { op: NormOp::Layer, eps }, &parameters)
    }

    /// Unlike PyTorch's, it spans only the last dimension. It divides that by its root mean square,
    /// then scales by `weight`.
    pub fn rms_norm(&self, weight: &Self, eps: f64) -> Result<Self> {
        self.apply(Op::Norm { op: NormOp::Rms, eps }, &[weight])
    }

    /// Cuts each item of `[batch, channels, ...]` into `groups` of channels, and brings each group
    /// to mean 0 and variance 1. Then it scales by `weight` and adds `bias`, both `[channels]`.
    pub fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let [weight, bias] = self.affine("group_norm", weight, bias)?;
        self.apply(Op::GroupNorm { groups, eps }, &[&weight, &bias])
    }

    /// [`group_norm`](Self::group_norm) with a group for each channel.
    pub fn instance_norm(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let groups = self.channels("instance_norm")?;
        self.group_norm(groups, weight, bias, eps).map_err(|e| e.context("instance_norm"))
    }

    /// Batch norm for inference: `(self - mean) / sqrt(var + eps) * weight + bias`, where `self` is
    /// `[batch, channels, ...]` and the others are `[channels]`.
    pub fn batch_norm(
        &self,
        mean: &Self,
        var: &Self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let [weight, bias] = self.affine("batch_norm", weight, bias)?;
        self.apply(Op::BatchNorm { eps }, &[&weight, &bias, mean, var])
    }

    /// [`batch_norm`](Self::batch_norm) by each channel's own mean and biased variance, which it
    /// gives after the result. These two are at least `f32` and have no gradient: they are for
    /// updating running statistics.
    pub fn batch_norm_train(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<(Self, Self, Self)> {
        let [weight, bias] = self.affine("batch_norm_train", weight, bias)?;
        Ok(self.apply_n::<3>(Op::BatchNormTrain { eps }, &[&weight, &bias])?.into())
    }

    fn channels(&self, name: &str) -> Result<usize> {
        let channels = self.shape().get(1).copied();
        channels.ok_or_else(|| self.misuse(name, "it is not [batch, channels, ...]"))
    }

    /// The weight and the bias of a norm over channels, with ones and zeros where none is given.
    fn affine(&self, name: &str, weight: Option<&Self>, bias: Option<&Self>) -> Result<[Self; 2]> {
        let channels = self.channels(name)?;
        let or_full = |given: Option<&Self>, value: i64| match given {
            Some(given) => Ok(given.clone()),
            None => Self::full([channels], value, self.dtype(), &self.device()),
        };
        Ok([or_full(weight, 1)?, or_full(bias, 0)?])
    }
}
