//! Sums down the columns of matrices, vectorised across the columns and threaded over the rows.

use std::convert::identity;

use half::f16;
use tensor_ir::{DType, Layout, Result, Run};

use super::lanes::{block_starts, each_lane, from_lanes, lanes, lanes_mut, with_lanes};
use crate::compute_type::widen_bf16;
use crate::context::Context;
use crate::math::Real;
use crate::simd::prefetch;
use crate::tensor::CpuTensor;

/// How many rows are added in the compute type before their sum goes into an `f64` total.
const RUN: usize = 16;
/// The rows are cut into at most this many parts, each with totals of its own. The number does not
/// follow that of the threads, so neither does the rounding.
const MAX_PARTS: usize = 32;
/// The fewest elements in a part.
const PART_ELEMENTS: usize = 32 << 10;

/// The terms of `SUMS` sums down each column.
pub trait Terms<const SUMS: usize>: Sync {
    /// The sums of `N` columns from `column` over a few rows, whose blocks start at the offsets of
    /// `run`. Mark it `#[inline(always)]`.
    fn sums<const N: usize>(&self, run: Run, column: usize) -> [[f64; N]; SUMS];
}

/// The block in row `row` of `run`. It also asks for that of the next run, since a CPU does not
/// foresee a walk down the columns.
#[inline(always)]
pub fn block<T, const N: usize>(values: &[T], run: Run, row: usize) -> &[T; N] {
    let block = lanes(values, run.offset + row * run.stride);
    let next = block.as_ptr().wrapping_add(RUN * run.stride).cast::<u8>();
    for line in 0..size_of::<[T; N]>().div_ceil(64) {
        prefetch(next.wrapping_add(64 * line));
    }
    block
}

/// Stored elements, and what widens them to their compute type.
struct Elements<'a, T, F>(&'a [T], F);

impl<T: Copy + Sync, C: Real, F: Fn(T) -> C + Sync> Terms<1> for Elements<'_, T, F> {
    #[inline(always)]
    fn sums<const N: usize>(&self, run: Run, _: usize) -> [[f64; N]; 1] {
        let mut sums = [C::ZERO; N];
        for row in 0..run.len {
            let values = block::<T, N>(self.0, run, row);
            each_lane::<N>(|i| sums[i] = sums[i] + self.1(values[i]));
        }
        [from_lanes(|i| sums[i].into_f64())]
    }
}

/// The [`column_sums`] of the elements of the view `layout` of a float tensor's buffer.
pub fn sum_rows(cx: &Context, x: &CpuTensor, layout: &Layout) -> Result<CpuTensor> {
    match x.dtype {
        DType::F64 => column_sums(cx, layout, &Elements(x.storage(), identity::<f64>)),
        DType::F16 => column_sums(cx, layout, &Elements(x.storage(), f16::to_f32)),
        DType::BF16 => column_sums(cx, layout, &Elements(x.storage(), widen_bf16)),
        _ => column_sums(cx, layout, &Elements(x.storage(), identity::<f32>)),
    }
}

/// The `f64` sums of `terms`, packed as `[matrices, SUMS, columns]`. `layout` is `[..., rows,
/// columns]`, with at least one row, and at least `MIN_LANES` columns that lie side by side.
pub fn column_sums<const SUMS: usize>(
    cx: &Context,
    layout: &Layout,
    terms: &impl Terms<SUMS>,
) -> Result<CpuTensor> {
    let outer = layout.dims().len() - 2;
    let [rows, columns] = [layout.dims()[outer], layout.dims()[outer + 1]];
    let pitch = layout.strides()[outer];
    let origins = layout.only(0..outer);
    let matrices = origins.numel();
    // With this many rows, a part's totals are small beside its input, and all parts' are one part.
    let fewest = (MAX_PARTS * SUMS).max(PART_ELEMENTS / columns);
    let part_rows = rows.div_ceil(MAX_PARTS.div_ceil(matrices)).max(fewest).next_multiple_of(RUN);
    let parts = rows.div_ceil(part_rows);
    let width = SUMS * columns;

    let work = part_rows.min(rows) * width;
    let totals = cx.rows::<f64>(&[matrices, parts, width], width, work, &|first, share| {
        for (part, totals) in (first..).zip(share.chunks_mut(width)) {
            let start = part % parts * part_rows;
            let offset = origins.offset_of(part / parts) + start * pitch;
            let rows = Run { offset, stride: pitch, len: part_rows.min(rows - start) };
            cx.slices(totals, |_, slice| slice.fill(0.0))?;
            with_lanes!(cx.isa, columns, N => add_rows::<SUMS, N>(cx, terms, rows, totals))?;
        }
        Ok(())
    })?;
    let totals = if parts == 1 { totals } else { sum_rows(cx, &totals, &totals.layout)? };
    Ok(totals.view(Layout::packed(&[matrices, SUMS, columns])))
}

/// Adds the terms of the rows that start at the offsets of `rows` to `totals`.
#[inline(always)]
fn add_rows<const SUMS: usize, const N: usize>(
    cx: &Context,
    terms: &impl Terms<SUMS>,
    rows: Run,
    totals: &mut [f64],
) -> Result<()> {
    let columns = totals.len() / SUMS;
    // The last block has totals of its own, or it would add twice where it overlaps.
    let mut last = [[0.0; N]; SUMS];
    for first in (0..rows.len).step_by(RUN) {
        let len = RUN.min(rows.len - first);
        for column in block_starts::<N>(columns) {
            cx.stop.check()?;
            let run = Run { offset: rows.offset + first * rows.stride + column, len, ..rows };
            let sums = terms.sums::<N>(run, column);
            for index in 0..SUMS {
                let totals = match column + N == columns {
                    true => &mut last[index],
                    false => lanes_mut(totals, index * columns + column),
                };
                each_lane::<N>(|i| totals[i] += sums[index][i]);
            }
        }
    }
    for (totals, last) in totals.chunks_mut(columns).zip(&last) {
        *lanes_mut(totals, columns - N) = *last;
    }
    Ok(())
}
