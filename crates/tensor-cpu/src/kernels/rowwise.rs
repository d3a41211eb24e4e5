//! Ops that turn each row into a new one: running sums, softmax and rotary embedding.

use tensor_ir::{Result, SoftmaxOp};

use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context, SLICE};
use crate::math::{self, Real, fold};
use crate::tensor::CpuTensor;

/// Takes a row's number, the row, and two spare vectors.
type RowFn<'a, C> = &'a (dyn Fn(usize, &mut [C], &mut [Vec<C>; 2]) -> Result<()> + Sync);

/// Applies `update` to each row along `dim`, whose elements cost `work` each.
fn along<C: ComputeType>(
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
            cx.slices(row, |start, part| source.read(number * len + start, part))?;
            update(number, row, &mut spares)?;
        }
        Ok(())
    })?;
    Ok(if dim == last { made } else { made.view(made.layout.move_dim(last, dim)) })
}

pub fn cumsum<C: ComputeType>(cx: &Context, x: &CpuTensor, dim: usize) -> Result<CpuTensor> {
    along::<C>(cx, x, dim, 4, &|_, row, _| {
        let mut total = C::Total::ZERO;
        cx.slices(row, |_, part| {
            for value in part {
                total = total.plus(value.into_total());
                *value = C::from_total(total);
            }
        })
    })
}

/// The sum of `map` over `row`.
#[inline(always)]
pub fn sum<C: Real>(cx: &Context, row: &[C], map: impl Fn(C) -> C + Copy) -> Result<C> {
    let mut total = C::Total::ZERO;
    for part in row.chunks(SLICE) {
        cx.stop.check()?;
        total = total.plus(math::sum(part, map));
    }
    Ok(C::from_total(total))
}

#[inline(always)]
fn largest<C: Real>(cx: &Context, row: &[C]) -> Result<C> {
    let mut top = C::LEAST;
    for part in row.chunks(SLICE) {
        cx.stop.check()?;
        top = fold(part, top, |v| v, C::larger);
    }
    Ok(top)
}

/// Replaces each element of `row` with `map` of it.
#[inline(always)]
fn replace<C: Real>(cx: &Context, row: &mut [C], map: impl Fn(C) -> C) -> Result<()> {
    for part in row.chunks_mut(SLICE) {
        cx.stop.check()?;
        for value in part {
            *value = map(*value);
        }
    }
    Ok(())
}

/// Replaces `row` with its softmax. If no element is above minus infinity, it gets `if_masked`.
pub fn softmax_row<C: Real>(cx: &Context, row: &mut [C], if_masked: C) -> Result<()> {
    cx.isa.vectorize(
        #[inline(always)]
        || {
            let top = largest(cx, row)?;
            if top == C::LEAST {
                return replace(cx, row, |_| if_masked);
            }
            replace(
                cx,
                row,
                #[inline(always)]
                move |v| (v - top).fast_exp(),
            )?;
            let scale = sum(cx, row, |v| v)?.recip();
            replace(cx, row, move |v| v * scale)
        },
    )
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
                let top = largest(cx, row)?;
                let log_total = sum(
                    cx,
                    row,
                    #[inline(always)]
                    move |v| (v - top).fast_exp(),
                )?
                .ln();
                replace(cx, row, move |v| v - top - log_total)
            },
        ),
        _ => softmax_row(cx, row, C::nan()),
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
        let turn = |a: &mut C, b: &mut C, (&cos, &sin): (&C, &C)| {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        };
        for start in (0..half).step_by(BLOCK) {
            cx.stop.check()?;
            let (place, len) = (number * half + start, BLOCK.min(half - start));
            let turns =
                cos.slice(place, len, cos_spare).iter().zip(sin.slice(place, len, sin_spare));
            if interleaved {
                let pairs = row[2 * start..].as_chunks_mut().0;
                pairs.iter_mut().zip(turns).for_each(|([a, b], by)| turn(a, b, by));
            } else {
                let (low, high) = row[start..].split_at_mut(half);
                low.iter_mut().zip(high).zip(turns).for_each(|((a, b), by)| turn(a, b, by));
            }
        }
        Ok(())
    })
}
