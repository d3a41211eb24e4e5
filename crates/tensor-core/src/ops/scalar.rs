//! Element-wise ops with a number. Their methods and gradients are those of the ops on two tensors.

use tensor_ir::{Meta, Op};

use super::Decomposed;
use crate::{DType, Tensor};

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let x = &inputs[0];
    let beside = |x: &Tensor, scalar| Tensor::full([], scalar, x.dtype(), &x.device());
    Ok(Some(vec![match *op {
        Op::BinaryScalar { op, scalar, reversed } => {
            // The number is not rounded to half precision.
            let x = x.clone().upcast()?;
            let scalar = beside(&x, scalar)?;
            let [a, b] = if reversed { [&scalar, &x] } else { [&x, &scalar] };
            a.apply(Op::Binary { op }, &[b])?
        }
        Op::CompareScalar { op, scalar } => {
            let x = if scalar.fits(x.dtype()) { x.clone() } else { x.to_dtype(DType::I64)? };
            x.apply(Op::Compare { op }, &[&beside(&x, scalar)?])?
        }
        _ => return Ok(None),
    }]))
}
