//! Ops that turn each row into a new one, in one launch: softmax, the norms and rotary embedding.

use tensor_ir::{NormOp, Result, SoftmaxOp};

use crate::context::Context;
use crate::kernel::Kernel;
use crate::view::View;

/// Runs a body that passes three times over each row of `x`, with a workgroup for each row.
fn by_rows(cx: &mut Context, kernel: Kernel, x: &View) -> Result<View> {
    let len = x.dims()[x.dims().len() - 1];
    let threads = match len {
        4097.. => 256,
        33.. if cx.gpu.is_hardware => 64,
        _ => 8,
    };
    let out = cx.allocate(x.dims(), x.dtype)?;
    let kernel = kernel
        .input("x", x, 1)
        .output(&out, 0)
        .group(threads, true)
        .loop_iterations(len.div_ceil(threads) * 3);
    kernel.launch(cx, x.numel() / len * threads).map(|()| out)
}

pub fn softmax(cx: &mut Context, op: SoftmaxOp, x: &View, dim: usize) -> Result<View> {
    let is_log = match op {
        SoftmaxOp::Softmax => false,
        SoftmaxOp::LogSoftmax => true,
    };
    let kernel = Kernel::new(
        concat!(include_str!("wgsl/across.wgsl"), include_str!("wgsl/softmax.wgsl")),
        x.dtype,
    );
    Ok(by_rows(cx, kernel.constant("LOG", is_log), &x.rows_along(dim))?.rows_back_to(dim))
}

pub fn norm(
    cx: &mut Context,
    op: NormOp,
    x: &View,
    weight: &View,
    bias: Option<&View>,
    eps: f64,
) -> Result<View> {
    let is_centred = match op {
        NormOp::Layer => true,
        NormOp::Rms => false,
    };
    let kernel = Kernel::new(
        concat!(include_str!("wgsl/across.wgsl"), include_str!("wgsl/norm.wgsl")),
        x.dtype,
    )
    .constant("CENTRED", is_centred)
    .value("eps", eps.into(), x.dtype)
    .input("weight", weight, 0)
    .input("bias", bias, 0);
    by_rows(cx, kernel, x)
}

pub fn rope(cx: &mut Context, x: &View, cos: &View, sin: &View, interleaved: bool) -> Result<View> {
    let (last, out) = (x.dims().len() - 1, cx.allocate(x.dims(), x.dtype)?);
    let half = x.dims()[last] / 2;
    let pairs = x.narrow(last, 0, half);
    Kernel::new(include_str!("wgsl/rope.wgsl"), x.dtype)
        .input("x", x, 1)
        .input("cosines", &cos.expand(pairs.dims()), 0)
        .input("sines", &sin.expand(pairs.dims()), 0)
        .output(&out, 0)
        .number("spacing", if interleaved { 2 } else { 1 })
        .number("apart", if interleaved { 1 } else { half })
        .launch(cx, pairs.numel())?;
    Ok(out)
}
