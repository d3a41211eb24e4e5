//! Quantized matmuls: rounds the activations, and cuts the work into tasks for the threads.
#![allow(unsafe_code, reason = "threads write disjoint tiles of one matrix")]

use bytemuck::{cast_slice, cast_slice_mut};
use parking_lot::Mutex;
use tensor_ir::{DType, Error, ErrorKind, Quantization, Result};

use super::formats::{GROUP, kernels_of};
use super::panel::{Kernels, MAX_ROWS};
use super::rounded::{BAND, Rounded};
use crate::context::{Context, SLICE};
use crate::kernels::matmul::{Disjoint, MAX_TERMS, Matrix, MatrixMut, sum_of};
use crate::simd::MAX_LANES;

/// The rounded rows of one task, which stay in the second-level cache.
const RUN_BYTES: usize = 768 << 10;
/// The weight that a task of one row streams. Its first panel is not prefetched, so it has many.
const TASK_BYTES: usize = 1536 << 10;
/// Multiplying so many more rows takes about as long as the first.
const ROWS_PER_PASS: usize = 8;
/// How many groups of a row that is too long for sums in `f32` are summed at once.
const SLICE_GROUPS: usize = 64;

/// Rows that are multiplied together: the number of their matrix, the first, and how many they are.
type Run = [usize; 3];

/// Sets `out` to the products of the rows of `x` with those of matrices of `[n, k]`, which lie one
/// after another in `blocks`. `spans` gives a matrix's number and how many of the next rows take it.
pub fn multiply(
    cx: &Context,
    format: Quantization,
    (x, blocks): (&[f32], &[u8]),
    [n, k]: [usize; 2],
    spans: impl Iterator<Item = (usize, usize)> + Clone,
    out: &mut [f32],
) -> Result<()> {
    let most = (RUN_BYTES / (k / GROUP * size_of::<Rounded>()) / BAND * BAND).clamp(BAND, MAX_ROWS);
    let cut = spans.flat_map(|(matrix, rows)| {
        (0..rows).step_by(most).map(move |done| (matrix, most.min(rows - done)))
    });
    let mut runs = cx.buffer(cut.clone().count() * size_of::<Run>(), DType::U8)?;
    let (runs, mut first) = (cast_slice_mut::<_, Run>(runs.bytes_mut()), 0);
    for (run, (matrix, rows)) in runs.iter_mut().zip(cut) {
        *run = [matrix, first, rows];
        first += rows;
    }
    multiply_runs(cx, format, (x, blocks), [n, k], runs, out)
}

fn multiply_runs(
    cx: &Context,
    format: Quantization,
    (x, blocks): (&[f32], &[u8]),
    [n, k]: [usize; 2],
    runs: &[Run],
    out: &mut [f32],
) -> Result<()> {
    let kernels = kernels_of(format).ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, format!("the CPU cannot multiply {format}"))
    })?;
    let (groups, row_bytes) = (k / GROUP, k / format.block_len() * format.block_bytes());
    let mut rounded = cx.buffer(x.len() / GROUP * size_of::<Rounded>(), DType::U8)?;
    round(cx, &kernels, x.as_chunks().0, groups, runs, cast_slice_mut(rounded.bytes_mut()))?;
    let rounded: &[Rounded] = cast_slice(rounded.bytes_mut());

    let passes = runs.len() + (x.len() / k - runs.len()) / ROWS_PER_PASS;
    let work = passes.saturating_mul(n * row_bytes);
    // The tasks are few, so they are equal, and as many for each thread.
    let shares = (work / runs.len()).div_ceil(TASK_BYTES);
    let shares = shares.next_multiple_of(cx.threads_for(work).div_ceil(runs.len()));
    let width = n.div_ceil(shares).next_multiple_of(MAX_LANES);
    let (shares, out) = (n.div_ceil(width), Disjoint::new(out));
    cx.tasks(runs.len() * shares, work, &|task| {
        let ([matrix, first, rows], column) = (runs[task / shares], task % shares * width);
        let columns = width.min(n - column);
        let x = &rounded[first * groups..][..rows * groups];
        let blocks = Matrix::at(
            blocks,
            (matrix * n + column) * row_bytes,
            [columns, row_bytes],
            [row_bytes, 1],
        );
        // SAFETY: no two runs have a row in common, and no two shares a column.
        let mut out = unsafe { out.matrix(first * n + column, [rows, columns], n) };
        if groups > MAX_TERMS {
            return multiply_long(cx, &kernels, x, blocks, &mut out);
        }
        (kernels.multiply)(cx.isa, x, blocks, &mut out);
        Ok(())
    })
}

/// Fills `rounded` with the bands of each run, from rows of so many `groups`.
fn round(
    cx: &Context,
    kernels: &Kernels,
    x: &[[f32; GROUP]],
    groups: usize,
    runs: &[Run],
    rounded: &mut [Rounded],
) -> Result<()> {
    let heights = runs
        .iter()
        .flat_map(|&[.., rows]| (0..rows).step_by(BAND).map(move |done| BAND.min(rows - done)));
    let count = heights.clone().count();
    let bands = Mutex::new(heights.scan((x, rounded), |(x, rounded), height| {
        Some((x.split_off(..height * groups)?, rounded.split_off_mut(..height * groups)?))
    }));
    cx.tasks(count, x.len() * GROUP, &|_| {
        let Some((x, band)) = bands.lock().next() else { return Ok(()) };
        let (height, step) = (x.len() / groups, SLICE / GROUP / BAND);
        for (part, start) in band.chunks_mut(step * height).zip((0..).step_by(step)) {
            cx.stop.check()?;
            cx.isa.vectorize(
                #[inline(always)]
                || {
                    for (group, rounded) in (start..).zip(part.chunks_exact_mut(height)) {
                        for (row, rounded) in rounded.iter_mut().enumerate() {
                            *rounded = Rounded::new(&x[row * groups + group]);
                        }
                    }
                },
            );
            (kernels.add_up)(cx.isa, part);
        }
        Ok(())
    })
}

/// For one band, whose rows are too long for sums in `f32`.
fn multiply_long(
    cx: &Context,
    kernels: &Kernels,
    x: &[Rounded],
    blocks: Matrix<u8>,
    out: &mut MatrixMut<f32>,
) -> Result<()> {
    const { assert!(RUN_BYTES < 2 * BAND * MAX_TERMS * size_of::<Rounded>()) };
    let (rows, bytes) = (out.rows(), blocks.dims()[1]);
    let step = bytes * SLICE_GROUPS / (x.len() / rows);
    let slices = x.chunks(SLICE_GROUPS * rows).zip((0..bytes).step_by(step));
    sum_of(cx, slices, out, |(x, start), out| {
        (kernels.multiply)(cx.isa, x, blocks.columns(start, step.min(bytes - start)), out);
        Ok(())
    })
}
