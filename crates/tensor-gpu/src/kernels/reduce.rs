//! Folds and running sums. Each launch shortens the rows, so that no thread's loop is long and
//! the rounding error of a long sum stays small.

use tensor_ir::{DType, Layout, Meta, ReduceOp, Result};

use super::elementwise;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::shader::compute_type;
use crate::view::View;

/// How many elements one thread takes.
pub const RUN: usize = 256;

/// The dtype for results on the way to `out`, which are not rounded to half precision.
fn between(out: DType) -> DType {
    if matches!(out, DType::F16 | DType::BF16) { DType::F32 } else { out }
}

/// A kernel that works in the compute type of `out`, to which `$WIDEN` brings an element of `x`.
fn widening(body: &'static str, x: &View, out: DType) -> Kernel {
    let widen = match (compute_type(x.dtype), out) {
        ("i32", DType::I64) => "long_of_i32",
        ("u32", DType::I64) => "long_of_u32",
        _ => "",
    };
    Kernel::new(body, out).word("$WIDEN", widen).input("x", x, 0)
}

pub fn reduce(cx: &mut Context, op: ReduceOp, x: &View, mask: u8, out: &Meta) -> Result<View> {
    let (join, of_nothing) = match op {
        ReduceOp::Sum => ("add", 0.0),
        ReduceOp::Mean => ("add", f64::NAN),
        ReduceOp::Prod => ("mul", 1.0),
        ReduceOp::Max | ReduceOp::Any => ("maximum", 0.0),
        ReduceOp::Min | ReduceOp::All => ("minimum", 1.0),
    };
    let rows = out.shape.numel();
    let total = x.numel() / rows;
    if total == 0 {
        return elementwise::full(cx, of_nothing.into(), out);
    }
    let dims = |folded: u8| (0..x.dims().len()).filter(move |dim| mask >> dim & 1 == folded);
    // Neighbouring threads should read neighbouring elements.
    let mut across = rows > 1 && x.layout.permute(dims(0)).merged().strides().ends_with(&[1]);
    let (mut x, mut len) = (x.with(x.layout.permute(dims(0).chain(dims(1)))), total);
    loop {
        let parts = len.div_ceil(RUN);
        let folded =
            cx.allocate(&[rows, parts], if parts == 1 { out.dtype } else { between(out.dtype) })?;
        let mut kernel = widening(include_str!("wgsl/reduce.wgsl"), &x, out.dtype)
            .word("$JOIN", join)
            .output(&folded, 0);
        if op == ReduceOp::Mean && parts == 1 {
            kernel = kernel.value("count", total.into(), out.dtype);
        }
        kernel
            .number("across", across.into())
            .number("rows", rows)
            .number("len", len)
            .number("parts", parts)
            .launch(cx, rows * parts)?;
        if parts == 1 {
            return Ok(folded.with(Layout::packed(&out.shape)));
        }
        (x, len, across) = (folded, parts, false);
    }
}

/// The running sums along the last dimension, as `dtype`.
pub fn cumsum(cx: &mut Context, x: &View, dtype: DType) -> Result<View> {
    let len = x.dims()[x.dims().len() - 1];
    let (rows, blocks) = (x.numel() / len, len.div_ceil(RUN));
    let kernel = || {
        widening(include_str!("wgsl/scan.wgsl"), x, dtype)
            .number("len", len)
            .number("blocks", blocks)
            .constant("RUN", RUN)
    };
    let mut before = None;
    if blocks > 1 {
        let totals = cx.allocate(&[rows, blocks], between(dtype))?;
        kernel().constant("TOTALS", true).output(&totals, 0).launch(cx, rows * blocks)?;
        before = Some(cumsum(cx, &totals, totals.dtype)?);
    }
    let out = cx.allocate(x.dims(), dtype)?;
    kernel()
        .constant("TOTALS", false)
        .input("before", before.as_ref(), 0)
        .output(&out, 0)
        .launch(cx, rows * blocks)?;
    Ok(out)
}
