//! Keeps a matmul exact when its inner size is long, by summing it in slices.

use tensor_ir::{DType, Result};

use super::blocked::PANEL_BYTES;
use super::{Factor, Matrix, MatrixMut, Path};
use crate::compute_type::ComputeType;
use crate::context::Context;

/// The most terms that one accumulator of a kernel adds up. Its rounding error grows with them.
pub const MAX_TERMS: usize = 4096;

/// Sets `out` to `a * b` on this thread. `b` is contiguous along its rows or its columns.
#[inline]
pub fn gemm<W: Factor>(
    cx: &Context,
    a: Matrix<W::Compute>,
    b: Matrix<W>,
    out: &mut MatrixMut<W::Compute>,
) -> Result<()> {
    if W::Compute::DTYPE == DType::F32 && Path::of(a, b) == Path::Blocked {
        cx.panels.get_or_init(|| cx.allocator.count_overhead(PANEL_BYTES));
    }
    let max_depth = W::max_depth(a, b);
    if a.dims()[1] <= max_depth {
        return W::kernel(cx.isa, &cx.stop, a, b, out);
    }
    // Once there are slices, shorter ones cost little more and lose less.
    let step = max_depth / 8;
    let depth = a.dims()[1];
    sum_of(cx, (0..depth).step_by(step), out, |start, out| {
        let len = step.min(depth - start);
        W::kernel(cx.isa, &cx.stop, a.columns(start, len), b.rows(start, len), out)
    })
}

/// Sets `out` to the sum of what `compute` puts in it for each of `parts`, added up as totals.
pub fn sum_of<C: ComputeType, P>(
    cx: &Context,
    parts: impl Iterator<Item = P>,
    out: &mut MatrixMut<C>,
    compute: impl Fn(P, &mut MatrixMut<C>) -> Result<()>,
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tensor_compute::MemoryBudget;

    use super::*;
    use crate::buffer::{Allocator, Pools};
    use crate::simd::Isa;
    use crate::threads::ThreadPool;

    #[test]
    fn a_session_counts_its_packed_block_once_it_has_one() {
        let budget = MemoryBudget::new(1 << 20);
        let allocator = Allocator::new(budget.clone(), &Pools::new(0));
        let cx = Context::new(Isa::best(), Arc::new(ThreadPool::new(1)), allocator);
        let spare = budget.spare_overhead();
        for (m, counted) in [(1, 0), (8, PANEL_BYTES), (8, PANEL_BYTES)] {
            let a = Matrix::new(&[1f32; 8], [m, 1], [1, 1]);
            gemm(&cx, a, a.transposed(), &mut MatrixMut::new(&mut vec![0.0; m * m], [m, m]))
                .unwrap();
            assert_eq!(spare - budget.spare_overhead(), counted);
        }
        drop(cx);
        assert_eq!(budget.spare_overhead(), spare);
    }
}
