//! The pools' gradients, which are ops.

use tensor_ir::{Op, PoolOp};

use crate::autodiff::{Backward, each_input, keeping};
use crate::ops::patches::last_two;
use crate::{Result, Tensor};

pub fn gradient(
    op: &Op,
    inputs: &[&Tensor],
    y: &Tensor,
    others: &[Tensor],
) -> Result<Option<Backward>> {
    let (Op::Pool2d { window, .. } | Op::MaxPool2dIndices { window }) = *op else {
        return Ok(None);
    };
    let x = inputs[0];
    let meta = *x.0.meta();
    let size = last_two(x.shape(), 1);
    let derivative = |_| {
        Ok(match op {
            // The gradient ops take no empty plane, which an adaptive pool may give.
            _ if y.numel() == 0 => {
                keeping!(=> |g| Tensor::zeros(&*meta.shape, meta.dtype, &g.device()))
            }
            Op::Pool2d { op: PoolOp::Avg, .. } => {
                keeping!(=> |g| g.apply(Op::AvgPool2dGrad { window, size }, &[]))
            }
            Op::Pool2d { op: PoolOp::Max, .. } => keeping!(x => |g| {
                let [_, indices] = x.apply_n(Op::MaxPool2dIndices { window }, &[])?;
                g.apply(Op::MaxPool2dGrad { window, size }, &[&indices])
            }),
            _ => {
                let indices = &others[0];
                keeping!(indices => |g| g.apply(Op::MaxPool2dGrad { window, size }, &[&indices]))
            }
        })
    };
    each_input(inputs, derivative).map(Some)
}
