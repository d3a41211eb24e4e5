//! Values between the elements of an image: resizing, and sampling by a grid.

mod grid;
mod resize;
mod resize_grad;

use std::array::from_fn;
use std::iter::once;
use std::marker::PhantomData;

use tensor_ir::Result;

pub use self::grid::grid_sample2d;
pub use self::resize::resize2d;
pub use self::resize_grad::resize2d_grad;
use crate::context::Context;
use crate::math::Real;
use crate::tensor::CpuTensor;

/// For each of many outputs, the `N` elements along one dimension that it takes, and their weights.
struct Taps<C, const N: usize> {
    places: CpuTensor,
    weights: CpuTensor,
    compute_type: PhantomData<C>,
}

impl<C: Real, const N: usize> Taps<C, N> {
    /// Output `i` lies at `position(i)`, and `locate` turns a whole place near it into an element's.
    fn new(
        cx: &Context,
        count: usize,
        position: &(dyn Fn(usize) -> f64 + Sync),
        locate: &(dyn Fn(f64) -> i64 + Sync),
    ) -> Result<Self> {
        let before = if N == 4 { 1.0 } else { 0.0 };
        let places = cx.rows::<i64>(&[count, N], N, 16 * N, &|first, rows| {
            for (i, row) in (first..).zip(rows.as_chunks_mut::<N>().0) {
                let start = position(i).floor() - before;
                *row = from_fn(|tap| locate(start + tap as f64));
            }
            Ok(())
        })?;
        let weights = cx.rows::<C>(&[count, N], N, 16 * N, &|first, rows| {
            for (i, row) in (first..).zip(rows.as_chunks_mut::<N>().0) {
                let position = position(i);
                *row = weights::<N>(position - position.floor()).map(C::from_f64);
            }
            Ok(())
        })?;
        Ok(Self { places, weights, compute_type: PhantomData })
    }

    fn rows(&self) -> (&[[i64; N]], &[[C; N]]) {
        (self.places.storage().as_chunks().0, self.weights.storage().as_chunks().0)
    }
}

/// The weights of the `N` elements around a place that lies `ahead` of a whole one.
fn weights<const N: usize>(ahead: f64) -> [f64; N] {
    const A: f64 = -0.75;
    let behind = 1.0 - ahead;
    let near = |t: f64| ((A + 2.0) * t - (A + 3.0)) * t * t + 1.0;
    from_fn(|tap| match (N, tap) {
        (1, _) => 1.0,
        (2, 0) => behind,
        (2, _) => ahead,
        (_, 0) => A * ahead * behind * behind,
        (_, 1) => near(ahead),
        (_, 2) => near(behind),
        _ => A * behind * ahead * ahead,
    })
}

#[inline(always)]
fn weighted<C: Real, const N: usize>(weights: &[C; N], value: impl Fn(usize) -> C) -> C {
    (1..N).fold(weights[0] * value(0), |sum, tap| sum + weights[tap] * value(tap))
}

/// Cuts `block`, which begins at place `start` of rows of `width`, into parts of one row each. Each
/// comes after its row and its first column.
#[inline(always)]
fn runs<C>(
    start: usize,
    block: &mut [C],
    width: usize,
) -> impl Iterator<Item = (usize, usize, &mut [C])> {
    let (row, column) = (start / width, start % width);
    let (head, rest) = block.split_at_mut(block.len().min(width - column));
    let later = (row + 1..).zip(rest.chunks_mut(width)).map(|(row, run)| (row, 0, run));
    once((row, column, head)).chain(later)
}
