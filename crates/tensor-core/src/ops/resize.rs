//! Resizing signals, images and volumes, one dimension at a time.

use tensor_ir::{Dims, Interpolation, Meta, Op, ResizeAxis, ResizeParams};

use super::Decomposed;
use super::patches::last_two;
use crate::autodiff::{Backward, each_input, keeping};
use crate::{DType, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target<const N: usize> {
    Size([usize; N]),
    ScaleFactor([f64; N]),
}

/// How [`Tensor::interpolate`] resizes `N` dimensions.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct InterpolateOptions<const N: usize> {
    target: Target<N>,
    mode: Interpolation,
    align_corners: bool,
}

impl<const N: usize> InterpolateOptions<N> {
    /// To this size.
    pub fn size(size: [usize; N]) -> Self {
        Self::to(Target::Size(size))
    }

    /// By these factors, with the sizes rounded down.
    pub fn scale_factor(factors: [f64; N]) -> Self {
        Self::to(Target::ScaleFactor(factors))
    }

    /// How values are found. The default is `Nearest`. `Linear` is also PyTorch's bilinear and
    /// trilinear, and `Cubic` its bicubic.
    pub fn mode(self, mode: Interpolation) -> Self {
        Self { mode, ..self }
    }

    /// Keeps the centres of the corner elements in place, and not their outer edges. The default is
    /// `false`, and the nearest modes ignore it.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    fn to(target: Target<N>) -> Self {
        Self { target, mode: Interpolation::Nearest, align_corners: false }
    }
}

impl Tensor {
    /// Resizes the last `N` dimensions, without antialiasing.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// # use tensor_core::{Device, InterpolateOptions, Interpolation, Tensor};
    /// let x = Tensor::from_vec(vec![0f32, 4.], [1, 1, 2], &Device::cpu())?;
    /// let options = InterpolateOptions::scale_factor([2.0]).mode(Interpolation::Linear);
    /// assert_eq!(x.interpolate(options)?.to_vec::<f32>()?, [0., 1., 3., 4.]);
    /// # }
    /// # Ok::<(), tensor_core::Error>(())
    /// ```
    pub fn interpolate<const N: usize>(&self, options: InterpolateOptions<N>) -> Result<Self> {
        let Some(first) = self.rank().checked_sub(N) else {
            return Err(self.misuse("interpolate", format_args!("it has no {N} dimensions")));
        };
        // Each resized dimension's size and factor.
        let target = |dim: usize| match options.target {
            Target::Size(size) => (size[dim - first], None),
            Target::ScaleFactor(factors) => {
                let factor = factors[dim - first];
                ((self.shape()[dim] as f64 * factor) as usize, Some(factor))
            }
        };
        let resize = |x: &Self, (height, height_scale), (width, width_scale)| {
            let InterpolateOptions { mode, align_corners, .. } = options;
            let size = [height, width];
            let params = ResizeParams { mode, size, height_scale, width_scale, align_corners };
            x.apply(Op::Resize2d { params }, &[]).map_err(|cause| cause.context("interpolate"))
        };
        if N == 2 {
            return resize(self, target(first), target(first + 1));
        }
        let mut x = self.clone().upcast()?;
        for dim in first..self.rank() {
            // The later dimensions are the width, which stays.
            let mut shape = Dims::from_slice(x.shape());
            let outer = shape[..dim].iter().product();
            let inner = shape[dim + 1..].iter().product();
            let resized =
                resize(&x.reshape([outer, shape[dim], inner])?, target(dim), (inner, None))?;
            shape[dim] = resized.shape()[1];
            x = resized.reshape(&shape[..])?;
        }
        x.to_dtype(self.dtype())
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    match op {
        Op::Resize2d { params } => {
            let mut x = inputs[0].clone().upcast()?;
            for axis in params.axes(inputs[0].shape()) {
                x = resized(&x, params.mode, axis)?;
            }
            Ok(Some(vec![x]))
        }
        Op::Resize2dGrad { params, .. } => {
            let mut gradient = inputs[0].clone().upcast()?;
            for axis in params.axes(&out.shape).rev() {
                gradient = resized_gradient(&gradient, params.mode, axis, out.shape[axis.dim])?;
            }
            Ok(Some(vec![gradient]))
        }
        _ => Ok(None),
    }
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    let Op::Resize2d { params } = *op else { return Ok(None) };
    let meta = *inputs[0].0.meta();
    let size = last_two(&meta.shape, 1);
    let derivative = |_| {
        // The gradient op takes no empty plane.
        Ok(if y.numel() == 0 {
            keeping!(=> |g| Tensor::zeros(&*meta.shape, meta.dtype, &g.device()))
        } else {
            keeping!(=> |g| g.apply(Op::Resize2dGrad { params, size }, &[]))
        })
    };
    each_input(inputs, derivative).map(Some)
}

fn resized(x: &Tensor, mode: Interpolation, axis: ResizeAxis) -> Result<Tensor> {
    sum_over_taps(x, mode, axis, x.shape()[axis.dim], |index, weight| {
        weighted(&x.index_select(axis.dim, index)?, weight)
    })
}

/// From the `gradient` of [`resized`]'s output, that of its input, which has `len` along the axis.
fn resized_gradient(
    gradient: &Tensor,
    mode: Interpolation,
    axis: ResizeAxis,
    len: usize,
) -> Result<Tensor> {
    let mut shape = Dims::from_slice(gradient.shape());
    shape[axis.dim] = len;
    sum_over_taps(gradient, mode, axis, len, |index, weight| {
        let mut sums = Tensor::zeros(&shape[..], gradient.dtype(), &gradient.device())?;
        sums.index_add_(axis.dim, index, &weighted(gradient, weight)?)?;
        Ok(sums)
    })
}

fn weighted(x: &Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
    match weight {
        Some(weight) => x.mul(weight),
        None => Ok(x.clone()),
    }
}

/// The sum of `term(index, weight)` over the taps of `mode`. For each output along `axis`, a tap has
/// an index below `len`, and a weight that broadcasts to the rank of `like`. A nearest mode's has none.
fn sum_over_taps(
    like: &Tensor,
    mode: Interpolation,
    axis: ResizeAxis,
    len: usize,
    term: impl Fn(&Tensor, Option<&Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    let ResizeAxis { dim, size, shift, step } = axis;
    let last = len - 1;
    let to_index = |places: Tensor| places.clamp(0, last)?.to_dtype(DType::I64)?.minimum(last);
    if matches!(mode, Interpolation::Nearest | Interpolation::NearestExact) {
        let places = like.iota(size)?.to_dtype(DType::F32)?.add(shift)?.mul(step)?;
        return term(&to_index(places)?, None);
    }
    let mut line = Dims::from_elem(1, like.rank() - dim);
    line[0] = size;
    let places = like.iota(size)?.to_dtype(like.dtype())?.mul(step)?.add(shift * (step - 1.0))?;
    let of_tap = |(place, weight): (Tensor, Tensor)| {
        term(&to_index(place)?, Some(&weight.reshape(&line[..])?))
    };
    sum_of(taps(&places, mode == Interpolation::Cubic)?.into_iter().map(of_tap))
}

/// The whole places around `places`, each with its weight: four if `cubic`, and else two.
pub fn taps(places: &Tensor, cubic: bool) -> Result<Vec<(Tensor, Tensor)>> {
    const A: f64 = -0.75;
    let below = places.detach().floor()?;
    let ahead = places.sub(&below)?;
    let behind = (1.0 - &ahead)?;
    if !cubic {
        return Ok(vec![(below.clone(), behind), (below.add(1)?, ahead)]);
    }
    let near = |t: &Tensor| t.mul(A + 2.0)?.sub(A + 3.0)?.mul(&t.square()?)?.add(1);
    let far = |t: &Tensor, rest: &Tensor| t.mul(A)?.mul(&rest.square()?);
    Ok(vec![
        (below.sub(1)?, far(&ahead, &behind)?),
        (below.clone(), near(&ahead)?),
        (below.add(1)?, near(&behind)?),
        (below.add(2)?, far(&behind, &ahead)?),
    ])
}

/// The sum of at least one term, which holds only one of them at a time.
pub fn sum_of(terms: impl Iterator<Item = Result<Tensor>>) -> Result<Tensor> {
    terms.reduce(|sum, term| sum? + term).expect("each mode has a tap")
}
