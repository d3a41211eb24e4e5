//! Moves elements without looking at them.

use tensor_ir::{Layout, Meta, Result, Scalar};

use super::elementwise;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::shader::compute_type;
use crate::view::View;

fn assignment(target: &View, source: &View) -> Kernel {
    let source = source.bits();
    Kernel::new(include_str!("wgsl/assign.wgsl"), source.dtype)
        .input("x", &source, 0)
        .output(&target.bits(), 0)
}

/// Writes `source` over `target`, a view of as many elements in another buffer.
pub fn assign(cx: &mut Context, target: &View, source: &View) -> Result<()> {
    assignment(target, source).launch(cx, source.numel())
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
    value: Scalar,
    out: &Meta,
) -> Result<View> {
    let padded = elementwise::full(cx, value, out)?;
    slice_assign(cx, &padded, x, before)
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
    assignment(&out.narrow(dim, 0, len), source)
        .input("position", position, 0)
        .word("$I", compute_type(position.dtype))
        .number("end", size - len + 1)
        .number("stride", out.layout.strides()[dim])
        .flag("flag", &flag)
        .launch(cx, source.numel())?;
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
