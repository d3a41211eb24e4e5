//! Values between the elements of an image: resizing, and sampling by a grid.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::cast_slice;
use tensor_ir::{Dims, GridPadding, Interpolation, Meta, ResizeAxis, ResizeParams, Result};

use super::{copy, elementwise};
use crate::context::Context;
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The place of a tap that is a zero of the padding.
const OUTSIDE: i64 = -1;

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

/// `x` as `C`, with its elements side by side.
fn widened<C: Real>(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    copy::contiguous(cx, &elementwise::cast(cx, x, C::DTYPE)?)
}

fn elements<C: Real>(x: &CpuTensor) -> &[C] {
    &cast_slice(x.buffer.bytes())[x.layout.offset..]
}

pub fn resize2d<C: Real>(cx: &Context, x: &CpuTensor, params: &ResizeParams) -> Result<CpuTensor> {
    let mut resized = widened::<C>(cx, x)?;
    for axis in params.axes(x.dims()) {
        let ResizeAxis { shift, step, .. } = axis;
        let nearest = |i: usize| f64::from((i as f32 + shift as f32) * step as f32);
        let between = |i: usize| (i as f64 + shift) * step - shift;
        resized = match params.mode {
            Interpolation::Nearest | Interpolation::NearestExact => {
                resize::<C, 1>(cx, &resized, axis, &nearest)
            }
            Interpolation::Linear => resize::<C, 2>(cx, &resized, axis, &between),
            Interpolation::Cubic => resize::<C, 4>(cx, &resized, axis, &between),
        }?;
    }
    Ok(resized)
}

fn resize<C: Real, const N: usize>(
    cx: &Context,
    x: &CpuTensor,
    ResizeAxis { dim, size, .. }: ResizeAxis,
    position: &(dyn Fn(usize) -> f64 + Sync),
) -> Result<CpuTensor> {
    let len = x.dims()[dim];
    let inner: usize = x.dims()[dim + 1..].iter().product();
    let mut dims = Dims::from_slice(x.dims());
    dims[dim] = size;
    let out = Meta::new(&dims, C::DTYPE)?;
    let taps = Taps::<C, N>::new(cx, size, position, &|at| (at as i64).clamp(0, len as i64 - 1))?;
    let (places, weights) = taps.rows();
    let source = elements::<C>(x);
    // A run of outputs is part of a row of the image.
    let width = if inner == 1 { size } else { inner };
    cx.generate::<C>(&out, 2 * N, &|start, block, _| {
        in_runs(start, block, width, |row, first, run| {
            if inner == 1 {
                let line = &source[row * len..][..len];
                for ((value, at), weights) in
                    run.iter_mut().zip(&places[first..]).zip(&weights[first..])
                {
                    *value = weighted(weights, |tap| line[at[tap] as usize]);
                }
            } else {
                let plane = &source[row / size * len * inner..];
                let lines =
                    places[row % size].map(|at| &plane[at as usize * inner + first..][..run.len()]);
                let weights = weights[row % size];
                for (i, value) in run.iter_mut().enumerate() {
                    *value = weighted(&weights, |tap| lines[tap][i]);
                }
            }
        });
        Ok(())
    })
}

/// Cuts `block`, which begins at place `start` of rows of `width`, into parts of one row each, and
/// calls `visit(row, first_column, part)`.
#[inline(always)]
fn in_runs<C>(
    start: usize,
    mut block: &mut [C],
    width: usize,
    mut visit: impl FnMut(usize, usize, &mut [C]),
) {
    let (mut row, mut column) = (start / width, start % width);
    while !block.is_empty() {
        let run;
        (run, block) = block.split_at_mut(block.len().min(width - column));
        visit(row, column, run);
        (row, column) = (row + 1, 0);
    }
}

pub fn grid_sample2d<C: Real>(
    cx: &Context,
    [x, grid]: [&CpuTensor; 2],
    mode: Interpolation,
    padding: GridPadding,
    align_corners: bool,
    out: &Meta,
) -> Result<CpuTensor> {
    let (x, grid) = (widened::<C>(cx, x)?, widened::<C>(cx, grid)?);
    let axes = [2, 3].map(|dim| GridAxis { len: x.dims()[dim], padding, align_corners });
    match mode {
        Interpolation::Nearest | Interpolation::NearestExact => {
            sample::<C, 1>(cx, &x, &grid, axes, out)
        }
        Interpolation::Linear => sample::<C, 2>(cx, &x, &grid, axes, out),
        Interpolation::Cubic => sample::<C, 4>(cx, &x, &grid, axes, out),
    }
}

/// The height or the width of the images that a grid reads.
#[derive(Clone, Copy)]
struct GridAxis {
    len: usize,
    padding: GridPadding,
    align_corners: bool,
}

impl GridAxis {
    /// The place of coordinate -1, and how far from it that of 1 is.
    fn extent(self) -> (f64, f64) {
        if self.align_corners { (0.0, (self.len - 1) as f64) } else { (-0.5, self.len as f64) }
    }

    /// It rounds as `C`, so that the nearest element is the one that PyTorch takes.
    fn place<C: Real>(self, coordinate: C) -> f64 {
        let (low, span) = self.extent();
        let far = C::from_f64(GridPadding::FAR);
        let held = if coordinate.is_nan() { -C::ONE } else { coordinate.larger(-far).smaller(far) };
        ((held + C::ONE) * C::from_f64(span / 2.0) + C::from_f64(low)).into_f64()
    }

    /// The place that has the value of `place`, which only a padding of zeros leaves outside.
    fn confined(self, place: f64) -> f64 {
        let (low, span) = self.extent();
        let last = (self.len - 1) as f64;
        match self.padding {
            GridPadding::Zeros => place,
            GridPadding::Border => place.clamp(0.0, last),
            GridPadding::Reflection => {
                let period = (2.0 * span).max(1.0);
                let phase = (place - low).abs() % period;
                (phase.min(period - phase) + low).clamp(0.0, last)
            }
        }
    }

    /// The taps of element `which` of each of the grid's pairs.
    fn taps<C: Real, const N: usize>(
        self,
        cx: &Context,
        grid: &CpuTensor,
        which: usize,
    ) -> Result<Taps<C, N>> {
        let coordinates = elements::<C>(grid);
        let position = |i: usize| {
            let place = self.place(coordinates[2 * i + which]);
            match N {
                1 => self.confined(place).round_ties_even(),
                2 => self.confined(place),
                _ => place,
            }
        };
        Taps::new(cx, grid.layout.numel() / 2, &position, &|place| {
            let place = self.confined(place) as i64;
            if (0..self.len as i64).contains(&place) { place } else { OUTSIDE }
        })
    }
}

fn sample<C: Real, const N: usize>(
    cx: &Context,
    x: &CpuTensor,
    grid: &CpuTensor,
    [height, width]: [GridAxis; 2],
    out: &Meta,
) -> Result<CpuTensor> {
    let (across, down) = (width.taps::<C, N>(cx, grid, 0)?, height.taps::<C, N>(cx, grid, 1)?);
    let (columns, column_weights) = across.rows();
    let (rows, row_weights) = down.rows();
    let (source, area) = (elements::<C>(x), height.len * width.len);
    let points = out.shape[2] * out.shape[3];
    cx.generate::<C>(out, 4 * N * N, &|start, block, _| {
        in_runs(start, block, points, |plane, first, run| {
            let image = &source[plane * area..][..area];
            for (i, value) in (plane / out.shape[1] * points + first..).zip(run) {
                *value = weighted(&row_weights[i], |tap| match rows[i][tap] {
                    OUTSIDE => C::ZERO,
                    row => weighted(&column_weights[i], |tap| match columns[i][tap] {
                        OUTSIDE => C::ZERO,
                        column => image[row as usize * width.len + column as usize],
                    }),
                });
            }
        });
        Ok(())
    })
}
