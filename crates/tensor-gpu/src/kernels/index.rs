//! Ops whose indices live in tensors. One that is out of range raises a flag, and counts as 0.

use tensor_ir::{BinaryOp, DType, Error, Layout, Op, RangeSubject, Result, ScatterOp};

use super::{copy, elementwise};
use crate::context::Context;
use crate::faults::Flag;
use crate::kernel::Kernel;
use crate::shader::{compute_type, names};
use crate::view::View;

/// How many indices one thread of a scatter takes in one launch.
const SCATTER_RUN: usize = 1 << 14;

fn range_flag(cx: &mut Context, op: impl ToString + 'static, x: &View, dim: usize) -> Result<Flag> {
    match x.dims()[dim] {
        0 => Err(Error::invalid(format!(
            "every index is out of range for dimension {dim}, of size 0"
        ))),
        size => cx.flag(op, move |index| {
            format!("index {index} is out of range for dimension {dim}, of size {size}")
        }),
    }
}

/// `x` as `i64`. A number outside `start..end` raises a flag, and counts as `start`.
pub fn in_range(
    cx: &mut Context,
    x: &View,
    subject: RangeSubject,
    start: i64,
    end: i64,
) -> Result<View> {
    let flag = cx.flag("in_range", move |value| subject.error_message(value, start, end))?;
    let out = cx.allocate(x.dims(), DType::I64)?;
    Kernel::new(include_str!("wgsl/in_range.wgsl"), x.dtype)
        .input("x", x, 0)
        .output(&out, 0)
        .value("start", start.into(), DType::I64)
        .value("end", end.into(), DType::I64)
        .flag("flag", &flag)
        .launch(cx, out.numel())?;
    Ok(out)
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
        let piece = piece.bits();
        Kernel::new(include_str!("wgsl/gather.wgsl"), piece.dtype)
            .input("x", &starts(&piece), 0)
            .input("index", index, 0)
            .output(&out.bits(), 0)
            .word("$I", compute_type(index.dtype))
            .number("size", x.dims()[dim])
            .number("stride", x.layout.strides()[dim])
            .number("first", first)
            .number("count", piece.dims()[dim])
            .flag("flag", &flag)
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

/// One thread joins along `dim`, in index order, so the result is the same each time.
pub fn scatter(
    cx: &mut Context,
    op: ScatterOp,
    x: &View,
    index: &View,
    source: &View,
    dim: usize,
) -> Result<View> {
    if index.numel() == 0 {
        return Ok(x.clone());
    }
    let (join, rounds) = match op {
        ScatterOp::Set => ("replace", false),
        ScatterOp::Add => (names::binary(BinaryOp::Add), true),
        ScatterOp::Mul => (names::binary(BinaryOp::Mul), true),
        ScatterOp::Max => (names::binary(BinaryOp::Maximum), false),
        ScatterOp::Min => (names::binary(BinaryOp::Minimum), false),
    };
    // Half precision is rounded once, at the end.
    let widens = rounds && matches!(x.dtype, DType::F16 | DType::BF16);
    let out = if widens { elementwise::cast(cx, x, DType::F32)? } else { copy::exclusive(cx, x)? };
    let operand = if op == ScatterOp::Set { View::bits } else { View::clone };
    let source = operand(source);
    let target = operand(&out);
    let flag = range_flag(cx, Op::Scatter { op, dim }.spec(), x, dim)?;
    let len = index.dims()[dim];
    for start in (0..len).step_by(SCATTER_RUN) {
        let rows =
            |view: &View| view.narrow(dim, start, SCATTER_RUN.min(len - start)).rows_along(dim);
        Kernel::new(include_str!("wgsl/scatter.wgsl"), source.dtype)
            .input("x", &rows(&source), 1)
            .input("index", &rows(index), 1)
            .output(&rows(&starts(&target, index, dim)), 1)
            .word("$I", compute_type(index.dtype))
            .word("$JOIN", join)
            .number("size", x.dims()[dim])
            .number("stride", out.layout.strides()[dim])
            .flag("flag", &flag)
            .launch(cx, index.numel() / len)?;
    }
    if widens { elementwise::cast(cx, &out, x.dtype) } else { Ok(out) }
}
