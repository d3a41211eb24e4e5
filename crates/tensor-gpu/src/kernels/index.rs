//! Ops whose indices live in tensors. One that is out of range raises a flag, and counts as 0.

use cubecl::prelude::*;
use tensor_ir::{BinaryOp, DType, Error, Layout, Meta, Op, RangeSubject, Result, ScatterOp};

use super::{copy, elementwise};
use crate::context::Context;
use crate::cube::bits::{self, Bits};
use crate::cube::operand::Operand;
use crate::cube::{float, ops};
use crate::faults::Flag;
use crate::launch::{ELEMENT, Grid, launch};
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

#[cube]
fn check_range(
    id: u32,
    x: Operand,
    out: Operand,
    start: Bits,
    end: Bits,
    flag: Operand,
    #[comptime] _config: (),
) {
    let value = x.at(id);
    let is_inside = !bits::less(value, start) & bits::less(value, end);
    if !is_inside {
        flag.raise(value);
    }
    out.set(id, bits::choose(is_inside, value, start));
}

/// `x` as `i64`. A number outside `start..end` raises a flag, and counts as `start`.
pub fn in_range(
    cx: &mut Context,
    op: &'static str,
    x: &View,
    subject: RangeSubject,
    start: i64,
    end: i64,
) -> Result<View> {
    let flag = cx.flag(op, move |value| subject.error_message(value, start, end))?;
    let out = cx.allocate(x.dims(), DType::I64)?;
    let grid = Grid::threads(out.numel());
    launch!(cx, grid, check_range(x.input(0)?, out.output(0)?, start as u64, end as u64, Some(flag); ()))?;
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

/// `x` holds `count` of the `size` slices, from `first`. Another launch takes the indices of the others.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments are its parameters")]
fn gather_slices(
    id: u32,
    x: Operand,
    index: Operand,
    out: Operand,
    size: u32,
    stride: u32,
    first: u32,
    count: u32,
    flag: Operand,
    #[comptime] _config: (),
) {
    let slice = flag.checked(index.at(id), size) - first;
    if slice < count {
        out.set(id, x.get(x.place(id) + slice * stride));
    }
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
        let (size, stride) = (x.dims()[dim], x.layout.strides()[dim]);
        launch!(cx, Grid::threads(out.numel()), gather_slices(
            starts(&piece).input(0)?, index.input(0)?, out.bits().output(0)?,
            size, stride, first, piece.dims()[dim], Some(flag.clone()); ()
        ))?;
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

/// Without a `join`, an element replaces what is there. `excess` lies as `out` does, and has what
/// Kahan's summation keeps for each sum.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments are its parameters")]
fn scatter_row<F: Float>(
    row: u32,
    x: Operand,
    index: Operand,
    out: Operand,
    excess: Operand,
    size: u32,
    stride: u32,
    flag: Operand,
    #[comptime] join: Option<BinaryOp>,
) {
    let (source, indices, target) = (x.place(row), index.place(row), out.place(row));
    for step in 0..x.size(0usize) {
        let at =
            target + flag.checked(index.get(indices + step * index.stride(0usize)), size) * stride;
        let value = x.get(source + step * x.stride(0usize));
        let is_compensated = excess.is_given();
        if comptime!(is_compensated) {
            let term = float::of_bits::<F>(value);
            let (sum, left) =
                float::add_compensated::<F>(out.real::<F>(at), excess.real::<F>(at), term);
            out.set_real::<F>(at, sum);
            excess.set_real::<F>(at, left);
        } else if comptime!(join.is_some()) {
            let op = comptime!(join.unwrap_or(BinaryOp::Add));
            out.set(at, ops::binary(out.get(at), value, op, comptime!(out.key.dtype)));
        } else {
            out.set(at, value);
        }
    }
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
        ScatterOp::Set => (None, false),
        ScatterOp::Add => (Some(BinaryOp::Add), true),
        ScatterOp::Mul => (Some(BinaryOp::Mul), true),
        ScatterOp::Max => (Some(BinaryOp::Maximum), false),
        ScatterOp::Min => (Some(BinaryOp::Minimum), false),
    };
    // Half precision is rounded once, at the end.
    let widens = rounds && matches!(x.dtype, DType::F16 | DType::BF16);
    let out = if widens { elementwise::cast(cx, x, DType::F32)? } else { copy::exclusive(cx, x)? };
    let operand = if op == ScatterOp::Set { View::bits } else { View::clone };
    let source = operand(source);
    let target = operand(&out);
    let flag = range_flag(cx, Op::Scatter { op, dim }.spec(), x, dim)?;
    let len = index.dims()[dim];
    let mut excess = None;
    if op == ScatterOp::Add && x.dtype.is_float() && len > SCATTER_RUN {
        excess = Some(elementwise::full(cx, 0.into(), &Meta::new(out.dims(), out.dtype)?)?);
    }
    for start in (0..len).step_by(SCATTER_RUN) {
        let rows =
            |view: &View| view.narrow(dim, start, SCATTER_RUN.min(len - start)).rows_along(dim);
        let grid = Grid::threads(index.numel() / len).looping(SCATTER_RUN.min(len), 4 * ELEMENT);
        launch!(cx, grid, scatter_row[out.dtype](
            rows(&source).input(1)?, rows(index).input(1)?, rows(&starts(&target, index, dim)).output(1)?,
            excess.as_ref().map(|it| it.output(0)).transpose()?, x.dims()[dim], out.layout.strides()[dim], Some(flag.clone()); join
        ))?;
    }
    if widens { elementwise::cast(cx, &out, x.dtype) } else { Ok(out) }
}
