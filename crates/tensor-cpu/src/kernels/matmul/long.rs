//! Keeps a matmul exact when its inner size is long, by summing it in slices.

use tensor_ir::Result;

use super::{Factor, Format, Matrix, MatrixMut};
use crate::compute_type::ComputeType;
use crate::context::Context;

/// The most terms that one accumulator of a kernel adds up. Its rounding error grows with them.
pub const MAX_TERMS: usize = 4096;

/// Sets `out` to `a * b` on this thread. `b` is contiguous along its rows or its columns, and for
/// another format than `Floats`, `a` along its rows.
#[inline]
pub fn gemm<W: Factor>(
    cx: &Context,
    format: Format,
    a: Matrix<W::Compute>,
    b: Matrix<W>,
    out: &mut MatrixMut<W::Compute>,
) -> Result<()> {
    let max_depth = W::max_depth(a, b);
    if a.dims()[1] <= max_depth {
        return W::kernel(cx, format, a, b, out, false);
    }
    // Once there are slices, shorter ones cost little more and lose less.
    let step = max_depth / 8;
    let depth = a.dims()[1];
    sum_of(cx, (0..depth).step_by(step), out, |start, out| {
        let len = step.min(depth - start);
        W::kernel(cx, format, a.columns(start, len), b.rows(start, len), out, false)
    })
}

/// Sets `out` to the sum of what `compute` puts in it for each of `parts`, added up as totals.
pub fn sum_of<C: ComputeType, P>(
    cx: &Context,
    parts: impl Iterator<Item = P>,
    out: &mut MatrixMut<C>,
    mut compute: impl FnMut(P, &mut MatrixMut<C>) -> Result<()>,
) -> Result<()> {
    let (m, n) = (out.rows(), out.columns());
    let mut totals = cx.buffer(m * n, C::Total::DTYPE)?;
    let totals = totals.as_mut::<C::Total>();
    totals.fill(C::Total::ZERO);
    for part in parts {
        cx.stop.check()?;
        compute(part, out)?;
        for i in 0..m {
            for (total, sum) in totals[i * n..].iter_mut().zip(out.row(i)) {
                *total = total.plus(sum.into_total());
            }
        }
    }
    for i in 0..m {
        for (sum, total) in out.row(i).iter_mut().zip(&totals[i * n..]) {
            *sum = C::from_total(*total);
        }
    }
    Ok(())
}
