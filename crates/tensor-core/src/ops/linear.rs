//! A linear layer with a bias, which libraries such as cuBLAS compute in one kernel.

use tensor_ir::{Meta, Op};

use super::Decomposed;
use crate::autodiff::{Backward, each_input, keeping};
use crate::{Result, Tensor};

impl Tensor {
    /// `self · weightᵀ + bias`, from `[..., in]`, `[out, in]` and `[out]` to `[..., out]`.
    ///
    /// `weight` and `bias` may be `f16` or `bf16` where this is `f32`.
    pub fn linear(&self, weight: &Self, bias: &Self) -> Result<Self> {
        self.apply(Op::Linear { precision: self.0.client().precision() }, &[weight, bias])
    }

    /// This as a matrix with its last dimension.
    fn as_rows(&self) -> Result<Self> {
        if self.rank() == 1 { self.unsqueeze(0) } else { self.flatten(0, -2) }
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let (&Op::Linear { precision }, [x, weight, bias]) = (op, inputs) else { return Ok(None) };
    let bias = bias.to_dtype(x.dtype())?;
    Ok(Some(vec![x.matmul_with(&weight.t()?, precision)?.add(&bias)?]))
}

pub fn gradient(op: &Op, inputs: &[&Tensor], _: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let (&Op::Linear { precision }, &[x, weight, _]) = (op, inputs) else { return Ok(None) };
    let derivative = |place| {
        Ok(match place {
            0 => keeping!(weight => |g| g.matmul_with(&weight, precision)),
            1 => keeping!(x => |g| g.as_rows()?.t()?.matmul_with(&x.as_rows()?, precision)),
            _ => keeping!(=> |g| Ok(g)),
        })
    };
    each_input(inputs, derivative).map(Some)
}
