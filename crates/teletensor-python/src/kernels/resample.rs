//! Resizing, sampling on a grid, padding and Fourier transforms.

use teletensor::{DType, GridPadding, GridSampleOptions, Interpolation, PadMode, Tensor};
use tensor_ir::{Dims, Op, ResizeParams};

use super::{Table, gradients, output, outputs, take, transposed};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};

#[rustfmt::skip]
pub const KERNELS: Table = &[
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", |a| upsample(a, Interpolation::Nearest)),
    ("upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward",
        |a| upsample_backward(a, Interpolation::Nearest)),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
        |a| upsample(a, Interpolation::NearestExact)),
    ("_upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward",
        |a| upsample_backward(a, Interpolation::NearestExact)),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", |a| upsample(a, Interpolation::Linear)),
    ("upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward",
        |a| upsample_backward(a, Interpolation::Linear)),
    ("upsample_bicubic2d", |a| upsample(a, Interpolation::Cubic)),
    ("upsample_bicubic2d_backward", |a| upsample_backward(a, Interpolation::Cubic)),
    ("grid_sampler_2d", |a| output(a[0].view()?, a[0].tensor()?.grid_sample(&a[1].tensor()?, grid_options(&a[2..])?)?)),
    ("grid_sampler_2d_backward", grid_sample_backward),
    ("constant_pad_nd", constant_pad),
    ("reflection_pad1d reflection_pad2d reflection_pad3d", |a| pad(a, PadMode::Reflect)),
    ("replication_pad1d replication_pad2d replication_pad3d", |a| pad(a, PadMode::Replicate)),
    ("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
        |a| pad_backward(a, PadMode::Reflect)),
    ("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
        |a| pad_backward(a, PadMode::Replicate)),
    ("teletensor::fft", |a| output(a[0].view()?, a[0].tensor()?.apply(Op::Fft { inverse: a[1].flag()? }, &[])?)),
];

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    /// From the gradient of a resize's output to that of its input.
    Backward,
}

/// Takes `x` to `sizes`. `rest` is `align_corners` where the mode has it, and then a scale or none
/// for each dimension.
fn resize(
    x: &Tensor,
    sizes: &[usize],
    rest: &[Argument],
    mode: Interpolation,
    pass: Pass,
) -> Outcome<Tensor> {
    let (align_corners, scales) = match rest {
        [Argument::Bool(align_corners), scales @ ..] => (*align_corners, scales),
        _ => (false, rest),
    };
    require(x.rank() == sizes.len() + 2 && scales.len() == sizes.len() && !sizes.contains(&0))?;
    let scale = |axis: usize| scales[axis].float().ok().filter(|scale| *scale > 0.0);
    let planes = |x: &Tensor, size: [usize; 2], [height_scale, width_scale]: [Option<f64>; 2]| {
        let params = ResizeParams { mode, size, height_scale, width_scale, align_corners };
        let op = match pass {
            Pass::Forward => Op::Resize2d { params },
            Pass::Backward => {
                let given = [x.shape()[x.rank() - 2], x.shape()[x.rank() - 1]];
                Op::Resize2dGrad { params: ResizeParams { size: given, ..params }, size }
            }
        };
        x.apply(op, &[])
    };
    if let [height, width] = *sizes {
        return Ok(planes(x, [height, width], [scale(0), scale(1)])?);
    }
    let mut y = x.clone().upcast()?;
    for (axis, size) in sizes.iter().enumerate() {
        // The later dimensions are a width that stays.
        let mut shape = Dims::from_slice(y.shape());
        let outer = shape[..axis + 2].iter().product();
        let inner = shape[axis + 3..].iter().product();
        y = planes(
            &y.reshape([outer, shape[axis + 2], inner])?,
            [*size, inner],
            [scale(axis), None],
        )?;
        shape[axis + 2] = *size;
        y = y.reshape(&shape[..])?;
    }
    Ok(y.to_dtype(x.dtype())?)
}

fn upsample(arguments: &[Argument], mode: Interpolation) -> Outcome<Argument> {
    let [x, sizes] = take(arguments)?;
    let x = x.view()?;
    // Masks are bytes, and their nearest neighbours are exact in a float.
    let is_nearest = matches!(mode, Interpolation::Nearest | Interpolation::NearestExact);
    let dtype = if is_nearest && x.dtype == DType::U8 { DType::F32 } else { x.dtype };
    let values = x.tensor()?.to_dtype(dtype)?;
    let resized = resize(&values, &sizes.sizes()?, &arguments[2..], mode, Pass::Forward)?;
    output(x, resized.to_dtype(x.dtype)?)
}

fn upsample_backward(arguments: &[Argument], mode: Interpolation) -> Outcome<Argument> {
    let [gradient, sizes, dims] = take(arguments)?;
    let gradient = gradient.view()?;
    let dims = dims.sizes()?;
    let (leading, input_sizes) = dims.split_at_checked(2).ok_or(DECLINED)?;
    require(gradient.dims() == [leading, &sizes.sizes()?[..]].concat())?;
    let found = resize(&gradient.tensor()?, input_sizes, &arguments[3..], mode, Pass::Backward)?;
    output(gradient, found)
}

fn grid_options(arguments: &[Argument]) -> Outcome<GridSampleOptions> {
    let [mode, padding, align_corners] = take(arguments)?;
    let modes = [Interpolation::Linear, Interpolation::Nearest, Interpolation::Cubic];
    let paddings = [GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection];
    Ok(GridSampleOptions::default()
        .mode(*modes.get(mode.size()?).ok_or(DECLINED)?)
        .padding(*paddings.get(padding.size()?).ok_or(DECLINED)?)
        .align_corners(align_corners.flag()?))
}

fn grid_sample_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, grid, .., wanted] = take::<7>(arguments)?;
    let options = grid_options(&arguments[3..])?;
    let forward = |[x, grid]: &[Tensor; 2]| Ok(x.grid_sample(grid, options)?);
    let inputs = [x.tensor()?, grid.tensor()?];
    outputs(x.view()?, gradients(inputs, wanted.mask()?, &gradient.tensor()?, forward)?)
}

/// PyTorch's padding starts at the last dimension, and cuts where it is negative. `grow` is given
/// the rest in the order of the dimensions.
fn padded(
    x: &Tensor,
    padding: &Argument,
    grow: impl FnOnce(&[(usize, usize)]) -> Outcome<Tensor>,
) -> Outcome<Tensor> {
    let (pairs, odd) = padding.ints()?.as_chunks::<2>();
    require(odd.is_empty() && pairs.len() <= x.rank())?;
    let added = |amount: i64| amount.max(0) as usize;
    let mut y = grow(&Vec::from_iter(pairs.iter().rev().map(|[a, b]| (added(*a), added(*b)))))?;
    for (dim, [before, after]) in (0..x.rank()).rev().zip(pairs) {
        let [before, after] = [*before, *after].map(|amount| added(amount.saturating_neg()));
        if before + after > 0 {
            let len = y.shape()[dim].checked_sub(before + after).ok_or(DECLINED)?;
            y = y.narrow(dim, before, len)?;
        }
    }
    Ok(y.contiguous()?)
}

fn constant_pad(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, padding, value] = take(arguments)?;
    let tensor = x.tensor()?;
    let value = value.element(tensor.dtype())?;
    output(x.view()?, padded(&tensor, padding, |pairs| Ok(tensor.pad(pairs, value)?))?)
}

fn pad_with(x: &Tensor, padding: &Argument, mode: PadMode) -> Outcome<Tensor> {
    padded(x, padding, |pairs| {
        let sizes = &x.shape()[x.rank() - pairs.len()..];
        let has_mirror =
            pairs.iter().zip(sizes).all(|((before, after), size)| before.max(after) < size);
        let has_channels = matches!(x.rank() - pairs.len(), 1 | 2);
        require(has_channels && (has_mirror || mode != PadMode::Reflect))?;
        Ok(x.pad_with(pairs, mode)?)
    })
}

fn pad(arguments: &[Argument], mode: PadMode) -> Outcome<Argument> {
    let [x, padding] = take(arguments)?;
    output(x.view()?, pad_with(&x.tensor()?, padding, mode)?)
}

fn pad_backward(arguments: &[Argument], mode: PadMode) -> Outcome<Argument> {
    let [gradient, x, padding] = take(arguments)?;
    transposed(gradient.view()?, x.view()?.dims(), |x| pad_with(x, padding, mode))
}
