//! Ops on whole rows: softmax, the index of an extreme, and rotary embedding.

use tensor_ir::{ArgReduceOp, Meta, Op, SoftmaxOp};

use super::Decomposed;
use super::views::along;
use crate::autodiff::{Backward, Derivative, each_input, keeping, upcasting};
use crate::{Dim, Result, Tensor};

impl Tensor {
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

    /// Rotary embedding, as Llama's: element `i` of the last dimension's first half rotates with
    /// element `i` of its second. `cos` and `sin` broadcast to one half.
    pub fn rope(&self, cos: &Self, sin: &Self) -> Result<Self> {
        self.apply(Op::Rope { interleaved: false }, &[cos, sin])
    }

    /// As [`rope`](Self::rope), but neighbouring elements rotate together.
    pub fn rope_interleaved(&self, cos: &Self, sin: &Self) -> Result<Self> {
        self.apply(Op::Rope { interleaved: true }, &[cos, sin])
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let x = &inputs[0];
    Ok(Some(vec![match *op {
        Op::Softmax { op, dim } => {
            let x = x.clone().upcast()?;
            let shifted = x.sub(&x.max_dim(dim, true)?)?;
            let powers = shifted.exp()?;
            let sums = powers.sum_dim(dim, true)?;
            match op {
                SoftmaxOp::Softmax => powers.div(&sums)?,
                SoftmaxOp::LogSoftmax => shifted.sub(&sums.log()?)?,
            }
        }
        Op::ArgReduce { op, dim, keepdim } => {
            let extreme = match op {
                ArgReduceOp::Max => x.max_dim(dim, true)?,
                ArgReduceOp::Min => x.min_dim(dim, true)?,
            };
            let len = x.shape()[dim];
            let misses = x.ne(&extreme)?.logical_and(&x.eq(x)?)?;
            along(&x.iota(len)?, dim, x.shape())?
                .masked_fill(&misses, len)?
                .min_dim(dim, keepdim)?
        }
        Op::Rope { interleaved } => {
            let [a, b] = pairs(&x.clone().upcast()?, interleaved)?;
            let cos = inputs[1].clone().upcast()?;
            let sin = inputs[2].clone().upcast()?;
            let rotated = [(a.mul(&cos)? - b.mul(&sin)?)?, (a.mul(&sin)? + b.mul(&cos)?)?];
            let width = if interleaved { 1 } else { a.size(-1)? };
            let [a, b] = rotated.map(|side| side.reshape([side.numel() / width, width]));
            Tensor::cat(&[a?, b?], 1)?.reshape(&*out.shape)?
        }
        _ => return Ok(None),
    }]))
}

/// The first and the second element of each pair that rotates together.
fn pairs(x: &Tensor, interleaved: bool) -> Result<[Tensor; 2]> {
    let half = x.size(-1)? / 2;
    if interleaved {
        Ok([x.slice_step(-1, .., 2)?, x.slice_step(-1, half.min(1).., 2)?])
    } else {
        Ok([x.narrow(-1, 0, half)?, x.narrow(-1, half, half)?])
    }
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    match *op {
        Op::Softmax { op, dim } => each_input(inputs, |_| {
            Ok(upcasting!(y => |g| match op {
                SoftmaxOp::Softmax => g.sub(&g.mul(&y)?.sum_dim(dim, true)?)?.mul(&y),
                SoftmaxOp::LogSoftmax => g.sub(&y.exp()?.mul(&g.sum_dim(dim, true)?)?),
            }))
        }),
        Op::Rope { interleaved } => {
            each_input(inputs, |place| Ok(rope_derivative(interleaved, inputs, place)))
        }
        _ => return Ok(None),
    }
    .map(Some)
}

fn rope_derivative(interleaved: bool, inputs: &[&Tensor], place: usize) -> Derivative {
    let [x, cos, sin] = [inputs[0], inputs[1], inputs[2]];
    if place == 0 {
        return keeping!(cos, sin => |g| g.apply(Op::Rope { interleaved }, &[&cos, &sin.neg()?]));
    }
    upcasting!(x => |g| {
        let [a, b] = pairs(&x, interleaved)?;
        let [of_a, of_b] = pairs(&g, interleaved)?;
        if place == 1 { of_a.mul(&a)? + of_b.mul(&b)? } else { of_b.mul(&a)? - of_a.mul(&b)? }
    })
}
