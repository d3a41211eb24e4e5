//! Ops that turn each row into a new one: running sums, softmax, the norms and rotary embedding.

use tensor_ir::{NormOp, Result, SoftmaxOp};

use super::{copy, elementwise};
use crate::context::Context;
use crate::lane::Lane;
use crate::maths::{Real, fold};
use crate::simd::Isa;
use crate::tensor::CpuTensor;

/// Takes a row's number, the row, and two spare vectors.
type RowFn<'a, C> = &'a (dyn Fn(usize, &mut [C], &mut [Vec<C>; 2]) + Sync);

/// Applies `update` to each row along `dim`, whose elements cost `work` each.
fn along<C: Lane>(
    cx: &Context,
    x: &CpuTensor,
    dim: usize,
    work: usize,
    update: RowFn<C>,
) -> Result<CpuTensor> {
    let (last, len) = (x.dims().len() - 1, x.dims()[dim]);
    let moved = x.layout.move_dim(dim, last);
    let source = x.reader_of(&moved);
    let made = cx.rows(moved.dims(), len, work * len, &|first, rows| {
        let mut spares = Default::default();
        for (number, row) in (first..).zip(rows.chunks_mut(len)) {
            source.read(number * len, row);
            update(number, row, &mut spares);
        }
        Ok(())
    })?;
    Ok(if dim == last { made } else { made.view(made.layout.move_dim(last, dim)) })
}

pub fn cumsum<C: Lane>(cx: &Context, x: &CpuTensor, dim: usize) -> Result<CpuTensor> {
    along::<C>(cx, x, dim, 4, &|_, row, _| {
        // Floats are summed as `f64`, or a long row would stop growing.
        let (mut real, mut whole) = (0f64, C::ZERO);
        for value in row {
            (real, whole) = (real + value.into_f64(), whole.plus(*value));
            *value = if C::DTYPE.is_float() { C::from_f64(real) } else { whole };
        }
    })
}

/// The sum of `map` over `values`. Blocks are added as `f64`, so a long row loses little.
#[inline(always)]
fn sum<C: Real>(values: &[C], map: impl Fn(C) -> C + Copy) -> C {
    let mut total = 0.0;
    for block in values.chunks(4096) {
        total += fold(block, C::ZERO, map, C::plus).into_f64();
    }
    C::from_f64(total)
}

/// Replaces `row` with its softmax. If no element is above minus infinity, it gets `if_masked`.
pub fn softmax_row<C: Real>(isa: Isa, row: &mut [C], if_masked: C) {
    isa.vectorize(
        #[inline(always)]
        || {
            let top = fold(row, C::LEAST, |v| v, C::larger);
            if top == C::LEAST {
                return row.fill(if_masked);
            }
            for value in row.iter_mut() {
                *value = (*value - top).fast_exp();
            }
            let scale = sum(row, |v| v).recip();
            for value in row {
                *value = *value * scale;
            }
        },
    );
}

pub fn softmax<C: Real>(
    cx: &Context,
    op: SoftmaxOp,
    x: &CpuTensor,
    dim: usize,
) -> Result<CpuTensor> {
    along::<C>(cx, x, dim, 8, &|_, row, _| match op {
        SoftmaxOp::LogSoftmax => cx.isa.vectorize(
            #[inline(always)]
            || {
                let top = fold(row, C::LEAST, |v| v, C::larger);
                let log_total = sum(
                    row,
                    #[inline(always)]
                    |v| (v - top).fast_exp(),
                )
                .ln();
                for value in row {
                    *value = *value - top - log_total;
                }
            },
        ),
        _ => softmax_row(cx.isa, row, C::nan()),
    })
}

pub fn norm<C: Real>(
    cx: &Context,
    op: NormOp,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: Option<&CpuTensor>,
    eps: f64,
) -> Result<CpuTensor> {
    let widened = |vector| copy::contiguous(cx, &elementwise::cast(cx, vector, C::DTYPE)?);
    let (weight, bias) = (widened(weight)?, bias.map(widened).transpose()?);
    let weight = &weight.storage::<C>()[weight.layout.offset..];
    let bias = bias.as_ref().map_or(&[][..], |bias| &bias.storage::<C>()[bias.layout.offset..]);
    along::<C>(cx, x, x.dims().len() - 1, 3, &|_, row, _| {
        cx.isa.vectorize(
            #[inline(always)]
            || {
                let len = C::from_f64(row.len() as f64);
                let mean = if op == NormOp::Layer { sum(row, |v| v) / len } else { C::ZERO };
                let scale =
                    (sum(row, |v| (v - mean) * (v - mean)) / len + C::from_f64(eps)).sqrt().recip();
                for (value, weight) in row.iter_mut().zip(weight) {
                    *value = (*value - mean) * scale * *weight;
                }
                for (value, bias) in row.iter_mut().zip(bias) {
                    *value = *value + *bias;
                }
            },
        );
    })
}

pub fn rope<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    cos: &CpuTensor,
    sin: &CpuTensor,
    interleaved: bool,
) -> Result<CpuTensor> {
    let last = x.dims().len() - 1;
    let half = x.dims()[last] / 2;
    let angles = x.layout.slice(last, 0, half, 1);
    let (cos, sin) = (cos.broadcast(angles.dims()), sin.broadcast(angles.dims()));
    along::<C>(cx, x, last, 6, &|number, row, [cos_spare, sin_spare]| {
        let turns = cos.slice(number * half, half, cos_spare).iter().zip(sin.slice(
            number * half,
            half,
            sin_spare,
        ));
        let turn = |a: &mut C, b: &mut C, (&cos, &sin): (&C, &C)| {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        };
        if interleaved {
            row.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], by)| turn(a, b, by));
        } else {
            let (low, high) = row.split_at_mut(half);
            low.iter_mut().zip(high).zip(turns).for_each(|((a, b), by)| turn(a, b, by));
        }
    })
}
