//! A convolution and its transpose are each other's gradient by the input.

use tensor_ir::Op;

use crate::autodiff::{Backward, each_input, keeping, upcasting};
use crate::ops::patches::last_two;
use crate::{Result, Tensor};

pub fn gradient(op: &Op, inputs: &[&Tensor], _: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let (params, is_transposed) = match *op {
        Op::Conv2d { params } => (params, false),
        Op::ConvTranspose2d { params, .. } => (params, true),
        _ => return Ok(None),
    };
    let x = inputs[0];
    let weight = inputs[1];
    let size = last_two(x.shape(), 1);
    let kernel = last_two(weight.shape(), 1);
    let derivative = |place| {
        Ok(match (place, is_transposed) {
            (0, false) => {
                keeping!(weight => |g| g.apply(Op::ConvTranspose2d { params, size }, &[&weight]))
            }
            (0, true) => keeping!(weight => |g| g.apply(Op::Conv2d { params }, &[&weight])),
            (1, false) => {
                keeping!(x => |g| x.apply(Op::Conv2dWeightGrad { params, kernel }, &[&g]))
            }
            (1, true) => keeping!(x => |g| g.apply(Op::Conv2dWeightGrad { params, kernel }, &[&x])),
            _ => upcasting!(=> |g| g.sum_dim([0, 2, 3], false)),
        })
    };
    each_input(inputs, derivative).map(Some)
}
