//! Ops whose indices live in tensors. One that is out of range raises a flag, and counts as 0.

use tensor_ir::{DType, Error, Layout, Result};

use super::{copy, elementwise};
use crate::context::Context;
use crate::faults::Flag;
use crate::kernel::Kernel;
use crate::shader::lane;
use crate::view::View;

/// How many indices one thread of a scatter takes in one launch.
const SCATTER_RUN: usize = 1 << 14;

fn range_flag(cx: &mut Context, op: &'static str, x: &View, dim: usize) -> Result<Flag> {
    match x.dims()[dim] {
        0 => Err(Error::invalid(format!(
            "every index is out of range for dimension {dim}, of size 0"
        ))),
        size => cx.flag(op, move |index| {
            format!("index {index} is out of range for dimension {dim}, of size {size}")
        }),
    }
}

/// `x` in the shape of `index`, held at the start of `dim`.
fn starts(x: &View, index: &View, dim: usize) -> View {
    let axes = index.dims().iter().zip(x.layout.strides()).enumerate();
    x.with(Layout::of(
        x.layout.offset,
        axes.map(|(at, (size, stride))| (*size, if at == dim { 0 } else { *stride })),
    ))
}

/// For each element of `index`, the element of `x` that lies so far along `dim` from its `starts`.
fn look_up(
    cx: &mut Context,
    op: &'static str,
    x: &View,
    index: &View,
    dim: usize,
    starts: impl Fn(&View) -> View,
) -> Result<View> {
    let (pieces, flag) = (x.pieces(dim)?, range_flag(cx, op, x, dim)?);
    let out = cx.allocate(index.dims(), x.dtype)?;
    for (first, piece) in pieces {
        Kernel::new(include_str!("wgsl/gather.wgsl"), x.dtype)
            .input("x", &starts(&piece), 0)
            .input("index", index, 0)
            .output(&out, 0)
            .word("$I", lane(index.dtype))
            .number("size", x.dims()[dim])
            .number("stride", x.layout.strides()[dim])
            .number("first", first)
            .number("count", piece.dims()[dim])
            .flag(&flag)
            .launch(cx, out.numel())?;
    }
    Ok(out)
}

pub fn gather(cx: &mut Context, x: &View, index: &View, dim: usize) -> Result<View> {
    x.place()?;
    look_up(cx, "gather", x, index, dim, |x| starts(x, index, dim))
}

pub fn select(cx: &mut Context, x: &View, index: &View, dim: usize) -> Result<View> {
    let still = |size: &usize| (*size, 0);
    let (before, after) =
        (x.dims()[..dim].iter().map(still), x.dims()[dim + 1..].iter().map(still));
    let spread =
        index.with(Layout::of(index.layout.offset, before.chain(index.layout.axes()).chain(after)));
    look_up(cx, "index_select", x, &spread, dim, |x| {
        let axes = || x.layout.axes();
        x.with(Layout::of(
            x.layout.offset,
            axes().take(dim).chain(index.dims().iter().map(still)).chain(axes().skip(dim + 1)),
        ))
    })
}

/// One thread adds along `dim`, in index order, so the result is the same each time.
pub fn scatter_add(
    cx: &mut Context,
    x: &View,
    index: &View,
    source: &View,
    dim: usize,
) -> Result<View> {
    let is_half = matches!(x.dtype, DType::F16 | DType::BF16);
    let sums =
        if is_half { elementwise::cast(cx, x, DType::F32)? } else { copy::exclusive(cx, x)? };
    let (len, flag) = (index.dims()[dim], range_flag(cx, "scatter_add", x, dim)?);
    for start in (0..len).step_by(SCATTER_RUN) {
        let rows =
            |view: &View| view.narrow(dim, start, SCATTER_RUN.min(len - start)).rows_along(dim);
        Kernel::new(include_str!("wgsl/scatter.wgsl"), x.dtype)
            .input("x", &rows(source), 1)
            .input("index", &rows(index), 1)
            .output(&rows(&starts(&sums, index, dim)), 1)
            .word("$I", lane(index.dtype))
            .number("size", x.dims()[dim])
            .number("stride", sums.layout.strides()[dim])
            .flag(&flag)
            .launch(cx, index.numel() / len)?;
    }
    if is_half { elementwise::cast(cx, &sums, x.dtype) } else { Ok(sums) }
}
