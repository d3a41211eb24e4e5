//! Sampling images at the places that a grid gives.

use tensor_ir::{GridPadding, Interpolation, Meta, Result};

use super::{Taps, runs, weighted};
use crate::context::Context;
use crate::kernels::copy;
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The place of a tap that is a zero of the padding.
const OUTSIDE: i64 = -1;

pub fn grid_sample2d<C: Real>(
    cx: &Context,
    [x, grid]: [&CpuTensor; 2],
    mode: Interpolation,
    padding: GridPadding,
    align_corners: bool,
    out: &Meta,
) -> Result<CpuTensor> {
    let (x, grid) = (copy::widened::<C>(cx, x)?, copy::widened::<C>(cx, grid)?);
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
        let coordinates = grid.elements::<C>();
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
    let (source, area) = (x.elements::<C>(), height.len * width.len);
    let points = out.shape[2] * out.shape[3];
    cx.generate::<C>(out, 4 * N * N, &|start, block, _| {
        for (plane, first, run) in runs(start, block, points) {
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
        }
        Ok(())
    })
}
