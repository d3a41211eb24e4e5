//! Moves elements without looking at them.

use cubecl::prelude::*;
use tensor_ir::{Layout, Meta, Result, Scalar as Number};

use super::elementwise::{self, Step};
use crate::context::Context;
use crate::cube::operand::Operand;
use crate::launch::{Grid, launch};
use crate::view::View;

/// Writes `source` over `target`, a view of the same shape in another buffer.
pub fn assign(cx: &mut Context, target: &View, source: &View) -> Result<()> {
    elementwise::run(cx, &[Step::Load(&source.bits())], &target.bits(), None).map(drop)
}

/// A row-major copy in a new buffer.
pub fn pack(cx: &mut Context, x: &View) -> Result<View> {
    let out = cx.allocate(x.dims(), x.dtype)?;
    assign(cx, &out, x).map(|()| out)
}

/// `x` if it is row-major and all that its storage holds, or else a copy that is.
pub fn packed(cx: &mut Context, x: &View) -> Result<View> {
    if x.is_packed() { Ok(x.clone()) } else { pack(cx, x) }
}

/// A view where it can be.
pub fn reshape(cx: &mut Context, x: &View, dims: &[usize]) -> Result<View> {
    if x.numel() == 0 {
        return Ok(x.with(Layout::packed(dims)));
    }
    match x.layout.reshape(dims) {
        Some(layout) => Ok(x.with(layout)),
        None => Ok(pack(cx, x)?.with(Layout::packed(dims))),
    }
}

/// A view where it can be. It never joins a fused chain, whose floats do not keep every bit.
pub fn bitcast(cx: &mut Context, x: &View, out: &Meta) -> Result<View> {
    if x.dtype.size() == out.dtype.size() {
        return Ok(x.retyped(out.dtype));
    }
    let x = packed(cx, x)?;
    // A wider element could lie across two buffers.
    x.place()?;
    Ok(View { storage: x.storage, layout: Layout::packed(&out.shape), dtype: out.dtype })
}

/// `x` in one buffer, to be changed in place; or a copy, if anything else holds it.
pub fn exclusive(cx: &mut Context, x: &View) -> Result<View> {
    if x.is_exclusive() {
        return x.place().map(|_| x.clone());
    }
    cx.counts.copies += 1;
    pack(cx, x)
}

/// `x` with `source` written over the part of it that `select` gives. It may be several buffers.
fn overwrite(
    cx: &mut Context,
    x: &View,
    source: &View,
    select: impl FnOnce(Layout) -> Layout,
) -> Result<View> {
    // Nothing bounds the strides of an empty view.
    if source.numel() == 0 {
        return Ok(x.clone());
    }
    let out = if x.is_exclusive() { x.clone() } else { exclusive(cx, x)? };
    let target = out.with(select(out.layout));
    if target.place().is_ok() {
        assign(cx, &target, source)?;
    } else {
        for (start, piece) in target.pieces(0)? {
            assign(cx, &piece, &source.narrow(0, start, piece.dims()[0]))?;
        }
    }
    Ok(out)
}

pub fn strided_assign(
    cx: &mut Context,
    x: &View,
    source: &View,
    strides: &[usize],
    offset: usize,
) -> Result<View> {
    overwrite(cx, x, source, |flat| flat.as_strided(source.dims(), strides, offset))
}

pub fn slice_assign(cx: &mut Context, x: &View, source: &View, starts: &[usize]) -> Result<View> {
    let narrowed =
        |layout: Layout, dim: usize| layout.slice(dim, starts[dim], source.dims()[dim], 1);
    overwrite(cx, x, source, |whole| (0..starts.len()).fold(whole, narrowed))
}

pub fn pad(
    cx: &mut Context,
    x: &View,
    before: &[usize],
    value: Number,
    out: &Meta,
) -> Result<View> {
    let padded = elementwise::full(cx, value, out)?;
    slice_assign(cx, &padded, x, before)
}

/// `out` is the target at position 0, and each position moves it by `stride`.
#[cube]
fn assign_from_position(
    id: u32,
    x: Operand,
    position: Operand,
    out: Operand,
    end: u32,
    stride: u32,
    flag: Operand,
    #[comptime] _config: (),
) {
    out.set(out.place(id) + flag.checked(position.at(0u32), end) * stride, x.at(id));
}

pub fn assign_at(
    cx: &mut Context,
    x: &View,
    source: &View,
    position: &View,
    dim: usize,
) -> Result<View> {
    let (out, len, size) = (exclusive(cx, x)?, source.dims()[dim], x.dims()[dim]);
    let flag = cx.flag("slice_assign_at", move |at| {
        format!("{len} elements at position {at} do not fit dimension {dim}, of size {size}")
    })?;
    let first = out.narrow(dim, 0, len).bits();
    let stride = out.layout.strides()[dim];
    launch!(cx, Grid::threads(source.numel()), assign_from_position(
        source.bits().input(0)?, position.input(0)?, first.output(0)?, size - len + 1, stride, Some(flag); ()
    ))?;
    Ok(out)
}

pub fn concat(cx: &mut Context, parts: &[View], dim: usize, out: &Meta) -> Result<View> {
    let (out, mut start) = (cx.allocate(&out.shape, out.dtype)?, 0);
    for part in parts {
        assign(cx, &out.narrow(dim, start, part.dims()[dim]), part)?;
        start += part.dims()[dim];
    }
    Ok(out)
}
