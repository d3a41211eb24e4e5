//! Matmuls with few rows. Memory bounds them, so the right side is read once, as it is stored.

use tensor_compute::StopFlag;
use tensor_ir::Result;

use super::{Matrix, MatrixMut};
use crate::simd::{Simd, Weight, prefetch, prefetch_stream, strided_rows};

/// How many columns, or rows, of the right side are read together.
pub const COLUMNS: usize = 4;

/// `out = a * b` as dot products, for a `b` with contiguous columns.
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
    let (b, n) = (b.transposed(), out.columns());
    for step in 0..n.div_ceil(COLUMNS) {
        stop.check()?;
        let places = strided_rows::<COLUMNS>(step, n);
        let columns: [&[W]; COLUMNS] = std::array::from_fn(|c| b.row(places[c]));
        for i in 0..out.rows() {
            // SAFETY: the caller gives the instructions.
            let sums = unsafe { dots::<S, W>(a.row(i), columns) };
            for c in 0..COLUMNS {
                out.row(i)[places[c]] = sums[c];
            }
        }
    }
    Ok(())
}

/// The dot product of `x` with each column.
#[inline(always)]
unsafe fn dots<S: Simd, W: Weight>(x: &[f32], columns: [&[W]; COLUMNS]) -> [f32; COLUMNS] {
    assert!(columns.iter().all(|column| column.len() == x.len()));
    let whole = x.len() - x.len() % (2 * S::LANES);
    let mut totals = [0.0; COLUMNS];
    // SAFETY: every load ends at or before `whole`, which is within `x` and each column.
    unsafe {
        let mut sums = [[S::splat(0.0); 2]; COLUMNS];
        for k in (0..whole).step_by(2 * S::LANES) {
            let (low, high) = (S::load(x.as_ptr().add(k)), S::load(x.as_ptr().add(k + S::LANES)));
            for c in 0..COLUMNS {
                let at = columns[c].as_ptr().add(k);
                prefetch_stream(at);
                sums[c][0] = sums[c][0].add_product(low, W::load(at));
                sums[c][1] = sums[c][1].add_product(high, W::load(at.add(S::LANES)));
            }
        }
        for c in 0..COLUMNS {
            totals[c] = sums[c][0].add(sums[c][1]).sum();
        }
    }
    for k in whole..x.len() {
        for c in 0..COLUMNS {
            totals[c] += x[k] * columns[c][k].widen();
        }
    }
    totals
}

/// `out = a * b` as sums of scaled rows, for a `b` with contiguous rows.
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
    let (depth, ahead) = (b.dims()[0], COLUMNS * b.strides()[0]);
    let whole = depth - depth % COLUMNS;
    for i in 0..out.rows() {
        out.row(i).fill(0.0);
    }
    for k in (0..whole).step_by(COLUMNS) {
        stop.check()?;
        let rows: [&[W]; COLUMNS] = std::array::from_fn(|r| b.row(k + r));
        for i in 0..out.rows() {
            // SAFETY: the caller gives the instructions.
            unsafe { add_scaled::<S, W, COLUMNS>(out.row(i), &a.row(i)[k..], rows, ahead) };
        }
    }
    for k in whole..depth {
        for i in 0..out.rows() {
            // SAFETY: as above.
            unsafe { add_scaled::<S, W, 1>(out.row(i), &a.row(i)[k..], [b.row(k)], ahead) };
        }
    }
    Ok(())
}

/// Adds to `sums` each of `rows` times its scale.
#[inline(always)]
unsafe fn add_scaled<S: Simd, W: Weight, const N: usize>(
    sums: &mut [f32],
    scales: &[f32],
    rows: [&[W]; N],
    ahead: usize,
) {
    assert!(rows.iter().all(|row| row.len() == sums.len()));
    let (scales, whole) = (&scales[..N], sums.len() - sums.len() % S::LANES);
    // SAFETY: every load and store ends at or before `whole`, which is within `sums` and each row.
    unsafe {
        let mut wide = [S::splat(0.0); N];
        for r in 0..N {
            wide[r] = S::splat(scales[r]);
        }
        for j in (0..whole).step_by(S::LANES) {
            let mut sum = S::load(sums.as_ptr().add(j));
            for r in 0..N {
                prefetch(rows[r].as_ptr().wrapping_add(j + ahead));
                sum = sum.add_product(wide[r], W::load(rows[r].as_ptr().add(j)));
            }
            sum.store(sums.as_mut_ptr().add(j));
        }
    }
    for j in whole..sums.len() {
        for r in 0..N {
            sums[j] += scales[r] * rows[r][j].widen();
        }
    }
}
