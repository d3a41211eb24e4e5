//! Matmuls of a few rows with a right side that has one short size, as a head's keys and values do.
//! The rows share each load of it, and their sums stay in registers.

use tensor_compute::StopFlag;
use tensor_ir::Result;

use super::{Matrix, MatrixMut};
use crate::simd::{Simd, Weight, prefetch_stream};

/// The longest short size.
const SHORT: usize = 256;
/// The most vectors of a row of the result that are summed at once.
const WIDEST: usize = 4;

/// Whether [`by_columns`] takes a right side of these sizes.
#[inline(always)]
pub fn suits_columns<S: Simd>([depth, n]: [usize; 2]) -> bool {
    depth <= SHORT && depth.is_multiple_of(S::LANES) && n >= 4
}

/// Whether [`by_rows`] does.
#[inline(always)]
pub fn suits_rows<S: Simd>([_, n]: [usize; 2]) -> bool {
    n <= SHORT && n.is_multiple_of(S::TILE.min(WIDEST) * S::LANES)
}

/// Calls a kernel with the number of rows of `out`, from 1 to 4, as its last parameter.
macro_rules! for_rows {
    ($kernel:ident($stop:ident, $a:ident, $b:ident, $out:ident)) => {
        match $out.rows() {
            1 => $kernel::<S, W, 1>($stop, $a, $b, $out),
            2 => $kernel::<S, W, 2>($stop, $a, $b, $out),
            3 => $kernel::<S, W, 3>($stop, $a, $b, $out),
            _ => $kernel::<S, W, 4>($stop, $a, $b, $out),
        }
    };
}

/// `out = a * b`, for a `b` with short contiguous columns.
///
/// # Safety
/// The CPU has `S`'s instructions.
#[inline(always)]
pub unsafe fn by_columns<S: Simd, W: Weight>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
) -> Result<()> {
    // SAFETY: the contract is the same.
    unsafe { for_rows!(dots(stop, a, b, out)) }
}

/// `out = a * b`, for a `b` with short contiguous rows.
///
/// # Safety
/// The CPU has `S`'s instructions.
#[inline(always)]
pub unsafe fn by_rows<S: Simd, W: Weight>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
) -> Result<()> {
    // SAFETY: the contract is the same.
    unsafe { for_rows!(weighted_sums(stop, a, b, out)) }
}

#[inline(always)]
unsafe fn dots<S: Simd, W: Weight, const ROWS: usize>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
) -> Result<()> {
    let [depth, n] = b.dims();
    assert!(a.dims() == [ROWS, depth] && suits_columns::<S>(b.dims()));
    let b = b.transposed();
    let rows: [&[f32]; ROWS] = std::array::from_fn(|r| a.row(r));
    for first in (0..n).step_by(4) {
        stop.check()?;
        // The last four overlap those before.
        let first = first.min(n - 4);
        let columns: [&[W]; 4] = std::array::from_fn(|c| b.row(first + c));
        // SAFETY: each row and each column has `depth` elements, which are whole vectors.
        unsafe {
            let mut sums = [[S::splat(0.0); 4]; ROWS];
            for k in (0..depth).step_by(S::LANES) {
                for c in 0..4 {
                    let at = columns[c].as_ptr().add(k);
                    prefetch_stream(at);
                    let column = W::load::<S>(at);
                    for r in 0..ROWS {
                        sums[r][c] =
                            sums[r][c].add_product(S::load(rows[r].as_ptr().add(k)), column);
                    }
                }
            }
            for (r, sums) in sums.into_iter().enumerate() {
                out.row(r)[first..first + 4].copy_from_slice(&S::four_sums(sums));
            }
        }
    }
    Ok(())
}

#[inline(always)]
unsafe fn weighted_sums<S: Simd, W: Weight, const ROWS: usize>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
) -> Result<()> {
    let [depth, n] = b.dims();
    assert!(a.dims() == [ROWS, depth] && suits_rows::<S>(b.dims()));
    let width = S::TILE.min(WIDEST);
    let rows: [&[f32]; ROWS] = std::array::from_fn(|r| &a.row(r)[..depth]);
    for first in (0..n).step_by(width * S::LANES) {
        stop.check()?;
        // SAFETY: each row of `b` and of `out` has `width` whole vectors from `first`.
        unsafe {
            let mut sums = [[S::splat(0.0); WIDEST]; ROWS];
            for k in 0..depth {
                let values = b.row(k)[first..].as_ptr();
                for v in 0..width {
                    let at = values.add(v * S::LANES);
                    prefetch_stream(at);
                    let value = W::load::<S>(at);
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        sums[v] = sums[v].add_product(S::splat(row[k]), value);
                    }
                }
            }
            for (r, sums) in sums.iter().enumerate() {
                for (v, sum) in sums[..width].iter().enumerate() {
                    sum.store(out.row(r)[first + v * S::LANES..].as_mut_ptr());
                }
            }
        }
    }
    Ok(())
}
