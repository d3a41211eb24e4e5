//! Reading images at places that a tensor gives.

use tensor_ir::{GridPadding, Interpolation, Meta, Op};

use super::Decomposed;
use super::resize::{sum_of, taps};
use crate::{DType, Result, Tensor};

/// How [`Tensor::grid_sample`] reads its images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct GridSampleOptions {
    mode: Interpolation,
    padding: GridPadding,
    align_corners: bool,
}

impl Default for GridSampleOptions {
    fn default() -> Self {
        Self { mode: Interpolation::Linear, padding: GridPadding::Zeros, align_corners: false }
    }
}

impl GridSampleOptions {
    /// How values between elements are found. The default is `Linear`, PyTorch's bilinear.
    pub fn mode(self, mode: Interpolation) -> Self {
        Self { mode, ..self }
    }

    /// What lies outside the image. The default is zeros.
    pub fn padding(self, padding: GridPadding) -> Self {
        Self { padding, ..self }
    }

    /// Makes -1 and 1 the centres of the corner elements, and not their outer edges. The default is
    /// `false`.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }
}

impl Tensor {
    /// Reads these `[batch, channels, h, w]` images at the places `(x, y)` of `grid`, which is
    /// `[batch, height, width, 2]`, to `[batch, channels, height, width]`. `(-1, -1)` is the top
    /// left and `(1, 1)` the bottom right. NaN counts as -1.
    pub fn grid_sample(&self, grid: &Self, options: GridSampleOptions) -> Result<Self> {
        let GridSampleOptions { mode, padding, align_corners } = options;
        self.apply(Op::GridSample2d { mode, padding, align_corners }, &[grid])
    }
}

/// One of the elements along one dimension that each place of a grid takes.
struct Tap {
    index: Tensor,
    /// Where it is a zero of the padding, if it can be.
    is_outside: Option<Tensor>,
    /// None stands for 1.
    weight: Option<Tensor>,
}

impl Tap {
    fn weigh(&self, mut values: Tensor) -> Result<Tensor> {
        if let Some(is_outside) = &self.is_outside {
            values = values.masked_fill(is_outside, 0)?;
        }
        match &self.weight {
            Some(weight) => values.mul(weight),
            None => Ok(values),
        }
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let Op::GridSample2d { mode, padding, align_corners } = *op else { return Ok(None) };
    let options = GridSampleOptions { mode, padding, align_corners };
    let (height, width) = (inputs[0].shape()[2], inputs[0].shape()[3]);
    let flat = [out.shape[0], out.shape[1], out.shape[2] * out.shape[3]];
    let planes = inputs[0].flatten(2, 3)?.upcast()?;
    let grid = inputs[1].reshape([flat[0], 1, flat[2], 2])?.upcast()?;
    let grid = grid.masked_fill(&grid.isnan()?, -1)?.clamp(-GridPadding::FAR, GridPadding::FAR)?;
    let columns = taps_along(&grid.select(3, 0)?, width, options)?;
    let rows = taps_along(&grid.select(3, 1)?, height, options)?;

    let line = |row: &Tap| {
        let start = row.index.mul(width)?;
        let element = |column: &Tap| {
            column.weigh(planes.gather(2, &start.add(&column.index)?.expand(flat)?)?)
        };
        row.weigh(sum_of(columns.iter().map(element))?)
    };
    Ok(Some(vec![sum_of(rows.iter().map(line))?.reshape(&*out.shape)?]))
}

/// The taps of `coordinates` along a dimension of `len` elements.
fn taps_along(coordinates: &Tensor, len: usize, options: GridSampleOptions) -> Result<Vec<Tap>> {
    let (low, span) = if options.align_corners { (0.0, len - 1) } else { (-0.5, len) };
    let last = len - 1;
    let places = coordinates.add(1)?.mul(span as f64 / 2.0)?.add(low)?;
    let confined = |places: &Tensor| -> Result<Tensor> {
        let places = match options.padding {
            GridPadding::Zeros => return Ok(places.clone()),
            GridPadding::Border => places.clone(),
            GridPadding::Reflection => {
                let period = (2 * span).max(1) as f64;
                let phase = places.sub(low)?.abs()?.remainder(period)?;
                phase.gt(span)?.where_cond(&(period - &phase)?, &phase)?.add(low)?
            }
        };
        // As in PyTorch, a place on the edge has no gradient.
        let is_inside = places.gt(0)?.logical_and(&places.lt(last)?)?;
        is_inside.where_cond(&places, &places.detach().clamp(0, last)?)
    };
    let tap = |place: Tensor, weight: Option<Tensor>| {
        let held = place.clamp(0, last)?;
        let is_outside = (options.padding == GridPadding::Zeros).then(|| held.ne(&place));
        let index = held.to_dtype(DType::I64)?.minimum(last)?;
        Ok(Tap { index, is_outside: is_outside.transpose()?, weight })
    };
    match options.mode {
        Interpolation::Nearest | Interpolation::NearestExact => {
            Ok(vec![tap(confined(&places.detach())?.round()?, None)?])
        }
        Interpolation::Linear => {
            let taps = taps(&confined(&places)?, false)?;
            taps.into_iter().map(|(place, weight)| tap(place, Some(weight))).collect()
        }
        Interpolation::Cubic => {
            let taps = taps(&places, true)?;
            taps.into_iter().map(|(place, weight)| tap(confined(&place)?, Some(weight))).collect()
        }
    }
}
