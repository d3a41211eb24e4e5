//! Rules for ops on images: convolution, pools and resampling.

use super::{four_dims, gradient_of, require, retyped, same_dtype, weight_dtype};
use crate::{ConvParams, DType, Dims, Error, Meta, PoolOp, ResizeParams, Result, Window};

/// The largest stride, padding, dilation or window: with it, no coordinate overflows.
const MAX_GEOMETRY: usize = 1 << 24;

const IMAGES: &str = "batch, channels, height, width";
const FILTERS: &str = "out, in / groups, height, width";

/// How many places a window has along one dimension. With `ceil`, the last may reach past the end.
fn places(
    size: usize,
    [kernel, stride, padding, dilation]: [usize; 4],
    ceil: bool,
) -> Result<usize> {
    let sane = |n| (1..=MAX_GEOMETRY).contains(&n);
    require!(
        sane(kernel) && sane(stride) && sane(dilation) && padding <= MAX_GEOMETRY,
        "kernel {kernel}, stride {stride} and dilation {dilation} must be 1 to {MAX_GEOMETRY}, \
         and padding {padding} no more"
    );
    let [size, stride, padding] = [size, stride, padding].map(|it| it as u64);
    let padded = size + 2 * padding;
    let reach = (kernel as u64 - 1) * dilation as u64 + 1;
    let room = if ceil { padded + stride - 1 } else { padded };
    require!(reach <= room, "the window spans {reach}, and the padded input only {padded}");
    let last = (room - reach) / stride;
    let starts_outside = ceil && last * stride >= size + padding;
    Ok(usize::try_from(last + u64::from(!starts_outside)).unwrap_or(usize::MAX))
}

impl ConvParams {
    /// The `[height, width]` of the output, from those of the input and of the kernel.
    pub fn output_size(&self, input: [usize; 2], kernel: [usize; 2]) -> Result<[usize; 2]> {
        let along = |axis: usize| {
            let window = [kernel, self.stride, self.padding, self.dilation].map(|pair| pair[axis]);
            places(input[axis], window, false)
        };
        Ok([along(0)?, along(1)?])
    }
}

fn bias_fits(x: &Meta, bias: Option<&&Meta>, channels: usize) -> Result<()> {
    if let Some(bias) = bias {
        weight_dtype(x, bias)?;
        require!(*bias.shape == [channels], "the bias must be [{channels}]");
    }
    Ok(())
}

pub fn conv2d(params: &ConvParams, x: &Meta, weight: &Meta, bias: Option<&&Meta>) -> Result<Meta> {
    let groups = params.groups;
    weight_dtype(x, weight)?;
    let [batch, channels, height, width] = four_dims(x, IMAGES)?;
    let [out, per_group, rows, columns] = four_dims(weight, FILTERS)?;
    let divides = groups > 0 && out.is_multiple_of(groups);
    require!(divides, "{groups} groups do not divide {out} output channels");
    require!(
        per_group.checked_mul(groups) == Some(channels),
        "the input has {channels} channels, and the weight takes {per_group} in each of {groups} groups"
    );
    bias_fits(x, bias, out)?;
    let [height, width] = params.output_size([height, width], [rows, columns])?;
    Meta::new(&[batch, out, height, width], x.dtype)
}

pub fn conv_transpose2d(
    params: &ConvParams,
    [height, width]: [usize; 2],
    x: &Meta,
    weight: &Meta,
    bias: Option<&&Meta>,
) -> Result<Meta> {
    let [batch, ..] = four_dims(x, IMAGES)?;
    let [_, per_group, ..] = four_dims(weight, "in, out / groups, height, width")?;
    let out = Meta::new(&[batch, per_group.saturating_mul(params.groups), height, width], x.dtype)?;
    let back = conv2d(params, &out, weight, None)?;
    require!(back == *x, "for an output of {out}, the input must be {back}");
    bias_fits(x, bias, out.shape[1]).map(|()| out)
}

pub fn conv2d_weight_grad(
    params: &ConvParams,
    [rows, columns]: [usize; 2],
    x: &Meta,
    gradient: &Meta,
) -> Result<Meta> {
    let per_group = four_dims(x, IMAGES)?[1] / params.groups.max(1);
    let weight = Meta::new(&[four_dims(gradient, IMAGES)?[1], per_group, rows, columns], x.dtype)?;
    gradient_of(&conv2d(params, x, &weight, None)?, gradient).map(|()| weight)
}

/// `x` with its last two dimensions, which must not be empty, resized by `resize(axis, size)`.
fn resized(x: &Meta, resize: impl Fn(usize, usize) -> Result<usize>) -> Result<Meta> {
    let mut dims = Dims::from_slice(&x.shape);
    let [.., height, width] = &mut dims[..] else {
        return Err(Error::invalid("its input needs at least two dimensions"));
    };
    require!(*height > 0 && *width > 0, "one of the last two dimensions is empty");
    *height = resize(0, *height)?;
    *width = resize(1, *width)?;
    Meta::new(&dims, x.dtype)
}

pub fn pool2d(op: PoolOp, window: &Window, x: &Meta) -> Result<Meta> {
    resized(x, |axis, size| match *window {
        Window::Adaptive { size } => Ok(size[axis]),
        Window::Sliding { kernel, stride, padding, dilation, ceil_mode, .. } => {
            let window = [kernel, stride, padding, dilation].map(|pair| pair[axis]);
            let [kernel, _, padding, dilation] = window;
            require!(
                padding <= kernel / 2,
                "padding {padding} is more than half of kernel {kernel}"
            );
            require!(op == PoolOp::Max || dilation == 1, "an average has no dilation");
            let is_hit = padding == 0 || dilation <= size;
            require!(is_hit, "with dilation {dilation}, a window may hold nothing but padding");
            places(size, window, ceil_mode)
        }
    })
}

pub fn max_pool2d_indices(window: &Window, x: &Meta) -> Result<[Meta; 2]> {
    pool2d(PoolOp::Max, window, x).map(|out| [out, retyped(&out, DType::I64)])
}

pub fn pool2d_grad(op: PoolOp, window: &Window, size: [usize; 2], gradient: &Meta) -> Result<Meta> {
    let x = resized(gradient, |axis, _| Ok(size[axis]))?;
    gradient_of(&pool2d(op, window, &x)?, gradient).map(|()| x)
}

pub fn max_pool2d_grad(
    window: &Window,
    size: [usize; 2],
    gradient: &Meta,
    indices: &Meta,
) -> Result<Meta> {
    let expected = retyped(gradient, DType::I64);
    require!(*indices == expected, "the indices must be {expected}");
    pool2d_grad(PoolOp::Max, window, size, gradient)
}

pub fn resize2d(params: &ResizeParams, x: &Meta) -> Result<Meta> {
    for scale in params.scales().into_iter().flatten() {
        require!(scale > 0.0 && scale.is_finite(), "a scale factor is {scale}");
    }
    resized(x, |axis, _| Ok(params.size[axis]))
}

pub fn resize2d_grad(params: &ResizeParams, size: [usize; 2], gradient: &Meta) -> Result<Meta> {
    let x = resized(gradient, |axis, _| Ok(size[axis]))?;
    gradient_of(&resize2d(params, &x)?, gradient).map(|()| x)
}

pub fn grid_sample2d(x: &Meta, grid: &Meta) -> Result<Meta> {
    same_dtype(x, grid)?;
    let [batch, ..] = four_dims(x, IMAGES)?;
    let [grids, height, width, pair] = four_dims(grid, "batch, height, width, 2")?;
    require!(grids == batch && pair == 2, "the grid is not [{batch}, height, width, 2]");
    resized(x, |axis, _| Ok([height, width][axis]))
}
