//! Norms.

use smallvec::SmallVec;
use tensor_ir::{Meta, NormOp, Op};

use super::Decomposed;
use crate::{Result, Tensor};

impl Tensor {
    /// Brings the last dimension to mean 0 and variance 1, then scales by `weight` and adds `bias`.
    pub fn layer_norm(&self, weight: &Self, bias: Option<&Self>, eps: f64) -> Result<Self> {
        let parameters: SmallVec<[_; 2]> = [weight].into_iter().chain(bias).collect();
        self.apply(Op::Norm { op: NormOp::Layer, eps }, &parameters)
    }

    /// Divides the last dimension by its root mean square, then scales by `weight`.
    pub fn rms_norm(&self, weight: &Self, eps: f64) -> Result<Self> {
        self.apply(Op::Norm { op: NormOp::Rms, eps }, &[weight])
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let Op::Norm { op, eps } = *op else { return Ok(None) };
    let inputs = inputs.iter().cloned().map(Tensor::upcast).collect::<Result<Vec<_>>>()?;
    Ok(Some(vec![norm(op, eps, &inputs)?]))
}

fn norm(op: NormOp, eps: f64, inputs: &[Tensor]) -> Result<Tensor> {
    let x = if op == NormOp::Layer {
        inputs[0].sub(&inputs[0].mean_dim(-1, true)?)?
    } else {
        inputs[0].clone()
    };
    let scaled = x.mul(&x.square()?.mean_dim(-1, true)?.add(eps)?.rsqrt()?)?.mul(&inputs[1])?;
    inputs[2..].iter().try_fold(scaled, |scaled, bias| scaled + bias)
}
