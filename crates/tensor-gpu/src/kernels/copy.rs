//! Moves elements without looking at them.

use tensor_ir::{Meta, Result};

use crate::context::Context;
use crate::kernel::Kernel;
use crate::shader::lane;
use crate::view::View;

fn assignment(target: &View, source: &View) -> Kernel {
    Kernel::new(include_str!("wgsl/assign.wgsl"), source.dtype)
        .input("x", source, 0)
        .output(target, 0)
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

/// `x` in one buffer, to be changed in place; or a copy, if anything else holds it.
pub fn exclusive(cx: &mut Context, x: &View) -> Result<View> {
    if x.is_exclusive() {
        return x.place().map(|_| x.clone());
    }
    cx.counts.copies += 1;
    pack(cx, x)
}

pub fn slice_assign(cx: &mut Context, x: &View, source: &View, starts: &[usize]) -> Result<View> {
    let out = if x.is_exclusive() { x.clone() } else { exclusive(cx, x)? };
    let target = (0..starts.len())
        .fold(out.clone(), |view, dim| view.narrow(dim, starts[dim], source.dims()[dim]));
    if target.place().is_ok() {
        return assign(cx, &target, source).map(|()| out);
    }
    target
        .pieces(0)?
        .iter()
        .try_for_each(|(start, piece)| {
            assign(cx, piece, &source.narrow(0, *start, piece.dims()[0]))
        })
        .map(|()| out)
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
        .word("$I", lane(position.dtype))
        .number("end", size - len + 1)
        .number("stride", out.layout.strides()[dim])
        .flag(&flag)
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
