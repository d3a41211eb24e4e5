//! Ops that give the places of elements by their order.

use tensor_ir::{ArgReduceOp, DType, Layout, Meta, Result};

use super::index;
use super::reduce::RUN;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::view::View;

/// A kernel on the rows of `x`, which goes on from the `places` of an earlier launch.
fn ordering(
    body: &'static str,
    x: &View,
    places: Option<&View>,
    descending: bool,
    nan_first: bool,
) -> Kernel {
    Kernel::new(body, x.dtype)
        .input("x", x, 1)
        .input("places", places, 0)
        .number("descending", descending.into())
        .number("nan_first", nan_first.into())
}

pub fn arg_reduce(
    cx: &mut Context,
    op: ArgReduceOp,
    x: &View,
    dim: usize,
    out: &Meta,
) -> Result<View> {
    const BODY: &str =
        concat!(include_str!("wgsl/order.wgsl"), include_str!("wgsl/arg_reduce.wgsl"));
    let descending = match op {
        ArgReduceOp::Max => true,
        ArgReduceOp::Min => false,
    };
    let rows = out.shape.numel();
    let mut len = x.dims()[dim];
    let mut places = None;
    loop {
        let parts = len.div_ceil(RUN);
        let best = cx.allocate(&[rows, parts], DType::I64)?;
        let kernel = ordering(BODY, &x.rows_along(dim), places.as_ref(), descending, true);
        kernel
            .output(&best, 0)
            .number("len", len)
            .number("parts", parts)
            .launch(cx, rows * parts)?;
        if parts == 1 {
            return Ok(best.with(Layout::packed(&out.shape)));
        }
        (places, len) = (Some(best), parts);
    }
}

/// The first `k` values of a stable sort, and their places. Each launch merges pairs of sorted runs.
pub fn sort(
    cx: &mut Context,
    x: &View,
    dim: usize,
    descending: bool,
    k: usize,
) -> Result<[View; 2]> {
    const BODY: &str = concat!(include_str!("wgsl/order.wgsl"), include_str!("wgsl/merge.wgsl"));
    let (rows, mut run, mut places) = (x.rows_along(dim), 1, None);
    loop {
        let merged = cx.allocate(rows.dims(), DType::I64)?;
        ordering(BODY, &rows, places.as_ref(), descending, descending)
            .output(&merged, 0)
            .number("run", run)
            .launch(cx, x.numel())?;
        if 2 * run >= x.dims()[dim] {
            let first = merged.rows_back_to(dim).narrow(dim, 0, k);
            // A view of a few would keep all the places alive.
            let first = if k < x.dims()[dim] { super::copy::pack(cx, &first)? } else { first };
            return Ok([index::gather(cx, x, &first, dim)?, first]);
        }
        (places, run) = (Some(merged), 2 * run);
    }
}
