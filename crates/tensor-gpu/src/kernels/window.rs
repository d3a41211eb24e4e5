//! Convolution and pooling, with a thread for each output.

use tensor_ir::{ConvParams, Meta, PoolOp, ReduceOp, Result, Window};

use super::reduce::reduce;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::view::View;

fn sliding(kernel: Kernel, [stride, padding, dilation]: [[usize; 2]; 3]) -> Kernel {
    kernel
        .number("stride_y", stride[0])
        .number("stride_x", stride[1])
        .number("padding_y", padding[0])
        .number("padding_x", padding[1])
        .number("dilation_y", dilation[0])
        .number("dilation_x", dilation[1])
}

pub fn conv2d(
    cx: &mut Context,
    x: &View,
    weight: &View,
    bias: Option<&View>,
    params: &ConvParams,
    out: &Meta,
) -> Result<View> {
    let ConvParams { stride, padding, dilation, groups, precision: _ } = *params;
    let out = cx.allocate(&out.shape, out.dtype)?;
    let filter = &weight.dims()[1..];
    sliding(Kernel::new(include_str!("wgsl/conv.wgsl"), x.dtype), [stride, padding, dilation])
        .input("x", x, 3)
        .input("weight", weight, 3)
        .input("bias", bias, 0)
        .output(&out, 3)
        .number("filters", weight.dims()[0] / groups)
        .loop_iterations(filter[1] * filter[2] * (filter[0] + 2))
        .launch(cx, out.numel())?;
    Ok(out)
}

/// Pools the last two dimensions.
pub fn pool2d(cx: &mut Context, op: PoolOp, x: &View, window: &Window, out: &Meta) -> Result<View> {
    let fold = match op {
        PoolOp::Max => ReduceOp::Max,
        PoolOp::Avg => ReduceOp::Mean,
    };
    let rows = x.dims().len() - 2;
    let from = &x.dims()[rows..];
    let mut kernel = Kernel::new(include_str!("wgsl/pool.wgsl"), x.dtype)
        .constant("LARGEST", fold == ReduceOp::Max);
    let span = match *window {
        Window::Adaptive { size: [1, 1] } => return reduce(cx, fold, x, 3 << rows, out),
        Window::Adaptive { size } => [0, 1].map(|axis| from[axis].div_ceil(size[axis]) + 1),
        // The output's shape says all that `ceil_mode` does.
        Window::Sliding {
            kernel: size,
            stride,
            padding,
            dilation,
            ceil_mode: _,
            count_padding,
        } => {
            kernel = sliding(kernel, [stride, padding, dilation])
                .number("size_y", size[0])
                .number("size_x", size[1])
                .number("count_padding", count_padding.into());
            [0, 1].map(|axis| size[axis].min(from[axis]))
        }
    };
    let out = cx.allocate(&out.shape, out.dtype)?;
    kernel
        .input("x", x, 2)
        .output(&out, 2)
        .loop_iterations(span[0] * (span[1] + 2))
        .launch(cx, out.numel())?;
    Ok(out)
}
