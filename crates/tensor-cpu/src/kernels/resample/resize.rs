//! Resizing, in one pass for each dimension that changes.

use tensor_ir::{Dims, Interpolation, ResizeAxis, ResizeParams, Result};

use super::{Taps, runs, weighted};
use crate::context::{BLOCK, Context};
use crate::kernels::copy;
use crate::kernels::elementwise;
use crate::math::Real;
use crate::tensor::CpuTensor;

pub fn resize2d<C: Real>(cx: &Context, x: &CpuTensor, params: &ResizeParams) -> Result<CpuTensor> {
    in_passes::<C>(cx, x, params.axes(x.dims()), |x, dim, axis| match params.mode {
        Interpolation::Nearest | Interpolation::NearestExact => resize::<C, 1>(cx, x, dim, axis),
        Interpolation::Linear => resize::<C, 2>(cx, x, dim, axis),
        Interpolation::Cubic => resize::<C, 4>(cx, x, dim, axis),
    })
}

/// Puts `x` through `pass(x, dim, axis)` for each of `axes`. A pass sees a contiguous tensor of `C`,
/// in which the axis is dimension `dim`. A channels-last tensor is read as it lies, and stays so.
pub(super) fn in_passes<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    axes: impl Iterator<Item = ResizeAxis>,
    pass: impl Fn(&CpuTensor, usize, ResizeAxis) -> Result<CpuTensor>,
) -> Result<CpuTensor> {
    let is_channels_last = x.is_channels_last();
    let stored = if is_channels_last { x.channels_to_last() } else { x.clone() };
    let mut y = copy::widened::<C>(cx, &stored)?;
    for axis in axes {
        let dim = match (is_channels_last, axis.dim) {
            (false, dim) => dim,
            // At rank 3, the height is the dimension that has moved.
            (true, 1) => x.dims().len() - 1,
            (true, dim) => dim - 1,
        };
        y = pass(&y, dim, axis)?;
    }
    let y = elementwise::cast(cx, &y, x.dtype)?;
    Ok(if is_channels_last { y.channels_to_second() } else { y })
}

/// The taps of the outputs along `axis`, in an input that has `len` elements there.
pub(super) fn axis_taps<C: Real, const N: usize>(
    cx: &Context,
    axis: ResizeAxis,
    len: usize,
) -> Result<Taps<C, N>> {
    let ResizeAxis { size, shift, step, .. } = axis;
    let position = |i: usize| match N {
        1 => f64::from((i as f32 + shift as f32) * step as f32),
        _ => (i as f64 + shift) * step - shift,
    };
    Taps::new(cx, size, &position, &|at| (at as i64).clamp(0, len as i64 - 1))
}

/// A tensor like `x` with `size` along `dim`, whose elements cost `work` each. `fill(start, share)`
/// computes a share of them. Shares begin at whole blocks, so that they cut no vector in two.
pub(super) fn pass_output<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    dim: usize,
    size: usize,
    work: usize,
    fill: impl Fn(usize, &mut [C]) -> Result<()> + Sync,
) -> Result<CpuTensor> {
    let mut dims = Dims::from_slice(x.dims());
    dims[dim] = size;
    cx.rows::<C>(&dims, BLOCK, work.saturating_mul(BLOCK), &|first, share| {
        fill(first * BLOCK, share)
    })
}

fn resize<C: Real, const N: usize>(
    cx: &Context,
    x: &CpuTensor,
    dim: usize,
    axis: ResizeAxis,
) -> Result<CpuTensor> {
    let len = x.dims()[dim];
    let inner: usize = x.dims()[dim + 1..].iter().product();
    let taps = axis_taps::<C, N>(cx, axis, len)?;
    let source = x.elements::<C>();
    pass_output::<C>(cx, x, dim, axis.size, 2 * N, |start, share| {
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (outer, first, part) in runs(start, share, axis.size * inner) {
                    let plane = &source[outer * len * inner..][..len * inner];
                    if inner == 1 {
                        blend_elements(&taps, plane, first, part);
                    } else {
                        blend_lines(&taps, plane, inner, first, part);
                    }
                }
            },
        );
        Ok(())
    })
}

/// Fills `out` with the resized `line`, from place `first`.
#[inline(always)]
fn blend_elements<C: Real, const N: usize>(
    taps: &Taps<C, N>,
    line: &[C],
    first: usize,
    out: &mut [C],
) {
    let (places, weights) = taps.rows();
    for ((value, at), weights) in out.iter_mut().zip(&places[first..]).zip(&weights[first..]) {
        *value = weighted(weights, |tap| line[at[tap] as usize]);
    }
}

/// The same for a `plane` whose taps are whole lines of `inner` elements.
#[inline(always)]
fn blend_lines<C: Real, const N: usize>(
    taps: &Taps<C, N>,
    plane: &[C],
    inner: usize,
    first: usize,
    out: &mut [C],
) {
    let (places, weights) = taps.rows();
    for (row, column, run) in runs(first, out, inner) {
        let mut lines = [plane; N];
        for (line, at) in lines.iter_mut().zip(places[row]) {
            *line = &plane[at as usize * inner + column..][..run.len()];
        }
        let weights = weights[row];
        for (i, value) in run.iter_mut().enumerate() {
            *value = weighted(&weights, |tap| lines[tap][i]);
        }
    }
}
