//! Folds along dimensions.

pub mod columns;
pub mod lanes;

use tensor_compute::StopFlag;
use tensor_ir::{ArgReduceOp, BinaryOp, Layout, Meta, ReduceOp, Result};

use self::lanes::MIN_LANES;
use super::functions::Functions;
use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context};
use crate::math::{fold, sum};
use crate::simd::Isa;
use crate::tensor::{CpuTensor, MAX_SPARE, Reader};

/// How many rows are folded one after another. More are halved, which keeps rounding errors small.
const ROWS: usize = 32;
/// The fewest columns in a thread's share of the rows, so that it is long enough to stream.
const COLUMNS: usize = 256;

/// A fold, as the binary op that joins two values and the value that changes nothing.
struct Fold<'a, C> {
    isa: Isa,
    stop: &'a StopFlag,
    join: BinaryOp,
    identity: C,
    source: Reader<'a>,
}

impl<C: Functions> Fold<'_, C> {
    fn block(&self, values: &[C]) -> C {
        let (start, same) = (self.identity, |value| value);
        self.isa.vectorize(
            #[inline(always)]
            || match self.join {
                BinaryOp::Add => C::from_total(sum(values, same)),
                BinaryOp::Mul => fold(values, start, same, C::times),
                BinaryOp::Maximum => fold(values, start, same, C::larger),
                _ => fold(values, start, same, C::smaller),
            },
        )
    }

    /// Folds `len` places from `start`. Halving keeps the rounding error of a long sum small.
    fn range(&self, start: usize, len: usize, spare: &mut Vec<C>) -> Result<C> {
        if len <= MAX_SPARE {
            return Ok(self.block(self.source.slice(start, len, spare)));
        }
        self.stop.check()?;
        let half = len / 2;
        let first = self.range(start, half, spare)?;
        let second = self.range(start + half, len - half, spare)?;
        Ok(self.block(&[first, second]))
    }

    /// Folds `rows` rows, `pitch` places apart from `start`, element by element into `out`.
    fn columns(
        &self,
        start: usize,
        pitch: usize,
        rows: usize,
        out: &mut [C],
        spare: &mut Vec<C>,
    ) -> Result<()> {
        if rows > ROWS {
            self.stop.check()?;
            let (half, mut lower) = (rows / 2, out.to_vec());
            self.columns(start, pitch, half, out, spare)?;
            self.columns(start + half * pitch, pitch, rows - half, &mut lower, spare)?;
            return C::binary(self.isa, self.join, out, &lower);
        }
        out.fill(self.identity);
        (0..rows).try_for_each(|row| {
            C::binary(
                self.isa,
                self.join,
                out,
                self.source.slice(start + row * pitch, out.len(), spare),
            )
        })
    }
}

/// `[..., rows, columns]`, if the `folded` dimensions make one, whose rows are so many and so short
/// that a call for each would show. `kept` is merged.
fn as_matrices(kept: &Layout, folded: &Layout) -> Option<Layout> {
    const MIN_ROWS: usize = 8;
    const MAX_COLUMNS: usize = 4096;
    let folded = folded.merged();
    let &[rows] = folded.dims() else { return None };
    let (&columns, outer) = kept.dims().split_last()?;
    let all_rows = rows * outer.iter().product::<usize>();
    let suits = columns <= MAX_COLUMNS && rows >= MIN_ROWS && all_rows >= ROWS;
    let axes = kept.axes().take(outer.len()).chain(folded.axes()).chain([(columns, 1)]);
    suits.then(|| Layout::of(kept.offset, axes))
}

pub fn reduce<C: Functions>(
    cx: &Context,
    op: ReduceOp,
    x: &CpuTensor,
    mask: u8,
    out: &Meta,
) -> Result<CpuTensor> {
    let (join, identity) = match op {
        ReduceOp::Sum | ReduceOp::Mean => (BinaryOp::Add, C::ZERO),
        ReduceOp::Prod => (BinaryOp::Mul, C::ONE),
        ReduceOp::Max => (BinaryOp::Maximum, C::LEAST),
        ReduceOp::Min => (BinaryOp::Minimum, C::GREATEST),
        ReduceOp::Any => (BinaryOp::Maximum, C::ZERO),
        ReduceOp::All => (BinaryOp::Minimum, C::ONE),
    };
    let dims = |folded: u8| (0..x.dims().len()).filter(move |dim| mask >> dim & 1 == folded);
    let (results, len) = (out.shape.numel(), x.layout.numel() / out.shape.numel());
    // Walk the buffer the way it lies: by whole rows if the kept elements are side by side.
    let kept = x.layout.permute(dims(0)).merged();
    let by_rows = matches!(kept.axes().next_back(), Some((MIN_LANES.., 1)));
    if by_rows
        && join == BinaryOp::Add
        && x.dtype.is_float()
        && let Some(matrices) = as_matrices(&kept, &x.layout.permute(dims(1)))
    {
        let sums = columns::sum_rows(cx, x, &matrices)?;
        let sums = sums.elements::<f64>();
        let divisor = if op == ReduceOp::Mean { len as f64 } else { 1.0 };
        return cx.generate::<C>(out, 4, &|start, block, _| {
            for (result, sum) in block.iter_mut().zip(&sums[start..]) {
                *result = C::from_f64(sum / divisor);
            }
            Ok(())
        });
    }
    let order = if by_rows { dims(1).chain(dims(0)) } else { dims(0).chain(dims(1)) };
    let source = x.reader_of(&x.layout.permute(order));
    let fold = Fold { isa: cx.isa, stop: &cx.stop, join, identity, source };

    let fill = |start: usize, block: &mut [C], spare: &mut Vec<C>| {
        if by_rows {
            fold.columns(start, results, len, block, spare)?;
        } else {
            for (i, result) in (start..).zip(&mut *block) {
                *result = fold.range(i * len, len, spare)?;
            }
        }
        if op == ReduceOp::Mean {
            block.iter_mut().for_each(|sum| *sum = C::from_f64(sum.into_f64() / len as f64));
        }
        Ok(())
    };
    if !by_rows {
        return cx.generate::<C>(out, len + 16, &fill);
    }
    let mut buffer = cx.buffer(results, out.dtype)?;
    let work = COLUMNS * len.max(1);
    cx.share(buffer.bytes_mut(), COLUMNS * out.dtype.size(), work, &|first, share| {
        cx.share_in_blocks::<C>(first * COLUMNS, share, out.dtype, false, &fill)
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, out.dtype))
}

pub fn arg_reduce<C: Functions>(
    cx: &Context,
    op: ArgReduceOp,
    x: &CpuTensor,
    dim: usize,
    out: &Meta,
) -> Result<CpuTensor> {
    let (join, identity) = match op {
        ArgReduceOp::Max => (BinaryOp::Maximum, C::LEAST),
        ArgReduceOp::Min => (BinaryOp::Minimum, C::GREATEST),
    };
    let (len, source) = (x.dims()[dim], x.reader_of(&x.layout.move_dim(dim, x.dims().len() - 1)));
    let fold = Fold { isa: cx.isa, stop: &cx.stop, join, identity, source };
    cx.rows::<i64>(&out.shape, 1, len + 16, &|first, results| {
        let mut spare = Vec::new();
        for (row, result) in (first..).zip(results) {
            // The extreme is found with vectors, and only then its place.
            let best = fold.range(row * len, len, &mut spare)?;
            let is_best = |value: &C| *value == best || ComputeType::is_unordered(*value);
            *result = 0;
            for start in (0..len).step_by(BLOCK) {
                cx.stop.check()?;
                let values =
                    fold.source.slice(row * len + start, BLOCK.min(len - start), &mut spare);
                if let Some(i) = values.iter().position(is_best) {
                    *result = (start + i) as i64;
                    break;
                }
            }
        }
        Ok(())
    })
}
