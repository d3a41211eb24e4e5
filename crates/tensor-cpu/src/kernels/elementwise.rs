//! Ops that make each output element from the same place of their inputs.

use std::ops::Range;

use tensor_ir::{
    BinaryOp, CompareOp, DType, Error, Layout, MathOp, Meta, Op, RangeSubject, Result, Run, Scalar,
    UnaryOp,
};

use super::functions::{self, Functions};
use crate::compute_type::{self, ComputeType, with_compute_type};
use crate::context::{BLOCK, BlockFn, Context};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The right side of a comparison.
pub enum Operand<'a> {
    Tensor(&'a CpuTensor),
    Scalar(Scalar),
}

/// Whether the output can take over `x`'s buffer.
#[inline]
fn reusable(x: &CpuTensor, out: &Meta) -> bool {
    x.dtype == out.dtype && x.layout.numel() == out.shape.numel() && x.seems_exclusive()
}

/// Applies `update` to each block of `x`, broadcast to `out`: in place if nothing else holds `x`.
#[inline]
fn transform<C: ComputeType>(
    cx: &Context,
    x: &mut CpuTensor,
    out: &Meta,
    work: usize,
    update: BlockFn<C>,
) -> Result<CpuTensor> {
    if x.dtype == out.dtype
        && x.layout.numel() == out.shape.numel()
        && let Some(bytes) = x.exclusive()
    {
        cx.blocks(bytes, out.dtype, true, work, update)?;
        return Ok(if x.dims() == &*out.shape {
            x.clone()
        } else {
            x.view(Layout::packed(&out.shape))
        });
    }
    let x = x.broadcast(&out.shape);
    cx.generate(out, work, &|start, block, spare| {
        x.read(start, block);
        update(start, block, spare)
    })
}

/// Runs a small `f32` op over its first input `x`, if that is in its last use and nothing is broadcast.
/// Going through blocks would take longer than the op.
#[inline]
pub fn overwrite_small(
    cx: &Context,
    op: &Op,
    x: &mut CpuTensor,
    y: Option<&CpuTensor>,
    out: &Meta,
) -> Result<bool> {
    let len = out.shape.numel();
    let fits = |it: &CpuTensor| it.dims().len() == out.shape.len() && it.layout.numel() == len;
    let is_plain = |y: &CpuTensor| fits(y) && y.layout.is_contiguous();
    let is_simple = matches!(op, Op::Unary { .. } | Op::Binary { .. }) && x.dtype == DType::F32;
    if !(is_simple && len <= 4 * BLOCK && fits(x) && y.is_none_or(is_plain) && x.seems_exclusive())
    {
        return Ok(false);
    }
    match (op, x.exclusive().map(bytemuck::cast_slice_mut), y) {
        (Op::Unary { op }, Some(x), None) => f32::unary(cx.isa, *op, x)?,
        (Op::Binary { op }, Some(x), Some(y)) => f32::binary(cx.isa, *op, x, y.elements())?,
        _ => return Ok(false),
    }
    Ok(true)
}

pub fn unary(cx: &Context, op: UnaryOp, x: &mut CpuTensor, out: &Meta) -> Result<CpuTensor> {
    let work = if matches!(op, UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Relu) { 1 } else { 4 };
    with_compute_type!(x.dtype, C => transform::<C>(cx, x, out, work, &|_, block, _| C::unary(cx.isa, op, block)))
}

pub fn math<C: Real>(cx: &Context, op: MathOp, x: &mut CpuTensor, out: &Meta) -> Result<CpuTensor> {
    transform::<C>(cx, x, out, 16, &|_, block, _| {
        functions::math(op, block);
        Ok(())
    })
}

pub fn atan2<C: Real>(
    cx: &Context,
    y: &mut CpuTensor,
    x: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    let x = x.broadcast(&out.shape);
    transform::<C>(cx, y, out, 16, &|start, block, spare| {
        let x = x.slice(start, block.len(), spare);
        block.iter_mut().zip(x).for_each(|(y, x)| *y = y.atan2(*x));
        Ok(())
    })
}

pub fn in_range(
    cx: &Context,
    x: &mut CpuTensor,
    subject: RangeSubject,
    range: Range<i64>,
    out: &Meta,
) -> Result<CpuTensor> {
    transform::<i64>(
        cx,
        x,
        out,
        1,
        &|_, block, _| match block.iter().find(|it| !range.contains(it)) {
            Some(value) => {
                Err(Error::invalid(subject.error_message(*value, range.start, range.end)))
            }
            None => Ok(()),
        },
    )
}

pub fn binary(
    cx: &Context,
    op: BinaryOp,
    a: &mut CpuTensor,
    b: &mut CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul);
    let (a, b) = if commutes && reusable(b, out) { (b, a) } else { (a, b) };
    with_compute_type!(a.dtype, C => {
        if b.dtype == C::DTYPE && b.layout.numel() == out.shape.numel() && b.layout.is_contiguous() {
            let b = &b.storage::<C>()[b.layout.offset..];
            return transform::<C>(cx, a, out, 1, &|start, block, _| {
                C::binary(cx.isa, op, block, &b[start..start + block.len()])
            });
        }
        let b = b.broadcast(&out.shape);
        transform::<C>(cx, a, out, 1, &|start, block, spare| {
            C::binary(cx.isa, op, block, b.slice(start, block.len(), spare))
        })
    })
}

pub fn binary_scalar(
    cx: &Context,
    op: BinaryOp,
    x: &mut CpuTensor,
    scalar: Scalar,
    reversed: bool,
    out: &Meta,
) -> Result<CpuTensor> {
    with_compute_type!(x.dtype, C => transform::<C>(cx, x, out, 1, &|_, block, other| {
        other.truncate(if reversed { 0 } else { block.len() });
        other.resize(block.len(), C::from_scalar(scalar));
        if reversed {
            block.swap_with_slice(other);
        }
        C::binary(cx.isa, op, block, other)
    }))
}

pub fn compare(
    cx: &Context,
    op: CompareOp,
    a: &mut CpuTensor,
    b: Operand,
    out: &Meta,
) -> Result<CpuTensor> {
    with_compute_type!(a.dtype, C => match b {
            Operand::Tensor(b) => {
                let b = b.broadcast(&out.shape);
                transform::<C>(cx, a, out, 2, &|start, block, spare| {
                    functions::compare(cx.isa, op, block, b.slice(start, block.len(), spare));
    Ok(())
                })
            }
            Operand::Scalar(scalar) => {
                // A half-precision tensor made from 0.1 has to equal 0.1.
                let value = if a.dtype.is_float() { rounded::<C>(scalar, a.dtype) } else { C::from_scalar(scalar) };
                transform::<C>(cx, a, out, 2, &|_, block, other| {
                    other.resize(block.len(), value);
                    functions::compare(cx.isa, op, block, other);
    Ok(())
                })
            }
        })
}

/// `scalar` as it is after being stored as `dtype`.
pub fn rounded<C: ComputeType>(scalar: Scalar, dtype: DType) -> C {
    let (mut value, mut word) = ([C::from_scalar(scalar)], [0u64]);
    let bytes = &mut bytemuck::cast_slice_mut(&mut word)[..dtype.size()];
    compute_type::store(&value, dtype, bytes);
    compute_type::load(dtype, bytes, Run { offset: 0, stride: 1, len: 1 }, &mut value);
    value[0]
}

pub fn select<C: ComputeType>(
    cx: &Context,
    a: &mut CpuTensor,
    b: &CpuTensor,
    condition: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    let (b, condition) = (b.broadcast(&out.shape), condition.broadcast(&out.shape));
    transform::<C>(cx, a, out, 3, &|start, block, spare| {
        let len = block.len();
        spare.resize(2 * len, C::ZERO);
        let (others, keeps) = spare.split_at_mut(len);
        b.read(start, others);
        condition.read(start, keeps);
        functions::select(cx.isa, block, others, keeps);
        Ok(())
    })
}

pub fn cast(cx: &Context, x: &CpuTensor, dtype: DType) -> Result<CpuTensor> {
    if x.dtype == dtype {
        return Ok(x.clone());
    }
    if x.is_channels_last() {
        return Ok(cast(cx, &x.channels_to_last(), dtype)?.channels_to_second());
    }
    let (out, source) = (Meta::new(x.dims(), dtype)?, x.reader());
    with_compute_type!(x.dtype, C => cx.generate::<C>(&out, 2, &|start, block, _| {
        source.read(start, block);
        Ok(())
    }))
}
