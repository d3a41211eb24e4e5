//! Convolution and pooling, with a thread for each output.

use tensor_ir::{Meta, PoolOp, ReduceOp, Result, Window};

use super::reduce::reduce;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::view::View;

fn sliding(kernel: Kernel, stride: [usize; 2], padding: [usize; 2]) -> Kernel {
    kernel
        .number("stride_y", stride[0])
        .number("stride_x", stride[1])
        .number("padding_y", padding[0])
        .number("padding_x", padding[1])
}

pub fn conv2d(
    cx: &mut Context,
    [x, weight]: [&View; 2],
    bias: Option<&View>,
    [stride, padding, dilation]: [[usize; 2]; 3],
    groups: usize,
    out: &Meta,
) -> Result<View> {
    let (out, filter) = (cx.allocate(&out.shape, out.dtype)?, &weight.dims()[1..]);
    sliding(Kernel::new(include_str!("wgsl/conv.wgsl"), x.dtype), stride, padding)
        .input("x", x, 3)
        .input("weight", weight, 3)
        .input("bias", bias, 0)
        .output(&out, 3)
        .number("dilation_y", dilation[0])
        .number("dilation_x", dilation[1])
        .number("filters", weight.dims()[0] / groups)
        .loop_iterations(filter[1] * filter[2] * (filter[0] + 2))
        .launch(cx, out.numel())?;
    Ok(out)
}

/// Pools the last two dimensions by a sliding `window`, or adaptively if there is none.
pub fn pool2d(cx: &mut Context, op: PoolOp, x: &View, window: &Window, out: &Meta) -> Result<View> {
    let rows = x.dims().len() - 2;
    let (from, to) = (&x.dims()[rows..], &out.shape[rows..]);
    let mut kernel =
        Kernel::new(include_str!("wgsl/pool.wgsl"), x.dtype).constant("LARGEST", op == PoolOp::Max);
    let span = match window {
        Window::Adaptive { .. } if to == [1, 1] => {
            return reduce(
                cx,
                if op == PoolOp::Max { ReduceOp::Max } else { ReduceOp::Mean },
                x,
                3 << rows,
                out,
            );
        }
        Window::Adaptive { .. } => [0, 1].map(|axis| from[axis].div_ceil(to[axis]) + 1),
        Window::Sliding { kernel: size, stride, padding, .. } => {
            kernel = sliding(kernel, *stride, *padding)
                .number("size_y", size[0])
                .number("size_x", size[1]);
            [0, 1].map(|axis| size[axis].min(from[axis]))
        }
    };
    let out = cx.allocate(&out.shape, out.dtype)?;
    kernel
        .input("x", x, 2)
        .output(&out, 2)
        .loop_iterations(span[0] * (span[1] + 2))
        .launch(cx, out.numel())
        .map(|()| out)
}
