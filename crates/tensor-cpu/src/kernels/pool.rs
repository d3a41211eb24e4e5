//! Max and average pools over the last two dimensions, and their gradients.

mod channels_last;
mod max_grad;
mod planar;
mod table;

use tensor_ir::{Error, Layout, Meta, PoolOp, RangeSubject, Result, Window};

use super::copy;
use super::reduce::lanes::MIN_LANES;
use crate::context::Context;
use crate::math::Real;
use crate::tensor::CpuTensor;

fn last_two(dims: &[usize]) -> [usize; 2] {
    [dims[dims.len() - 2], dims[dims.len() - 1]]
}

fn area(dims: &[usize]) -> usize {
    last_two(dims).iter().product()
}

/// A layout with the sizes `[batch, ..., channels]` of `out`.
fn pixels_of(out: &Meta) -> Layout {
    Layout::packed(&out.shape).move_dim(1, out.shape.len() - 1)
}

#[inline]
fn check_index(index: i64, area: usize) -> Result<()> {
    let end = area as i64;
    if !(0..end).contains(&index) {
        return Err(Error::invalid(RangeSubject::Index.error_message(index, 0, end)));
    }
    Ok(())
}

/// Whether `x` is pooled a vector of channels at a time, and not a plane at a time.
fn by_pixels(x: &CpuTensor) -> bool {
    matches!(x.dims(), [_, (MIN_LANES..), _, _, ..]) && x.is_channels_last()
}

pub fn pool2d<C: Real>(
    cx: &Context,
    op: PoolOp,
    x: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<CpuTensor> {
    match op {
        PoolOp::Max if by_pixels(x) => channels_last::max::<C>(cx, x, window, out),
        PoolOp::Avg if by_pixels(x) => channels_last::avg::<C>(cx, x, window, out),
        _ => planar::pool2d::<C>(cx, op, &copy::channels_first(cx, x)?, window, out),
    }
}

pub fn max_with_indices<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<[CpuTensor; 2]> {
    if by_pixels(x) && u32::try_from(area(x.dims())).is_ok() {
        return channels_last::max_with_indices::<C>(cx, x, window, out);
    }
    planar::max_with_indices::<C>(cx, &copy::channels_first(cx, x)?, window, out)
}

pub fn max_grad<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    indices: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    if by_pixels(gradient) || by_pixels(indices) {
        return max_grad::channels_last::<C>(cx, gradient, indices, out);
    }
    let gradient = copy::channels_first(cx, gradient)?;
    planar::max_grad::<C>(cx, &gradient, &copy::channels_first(cx, indices)?, out)
}

pub fn avg_grad<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<CpuTensor> {
    // A global pool's gradient is in both layouts at once, and a convolution's is likely to follow.
    if by_pixels(gradient) || matches!(gradient.dims(), [_, (MIN_LANES..), 1, 1]) {
        return channels_last::avg_grad::<C>(cx, gradient, window, out);
    }
    planar::avg_grad::<C>(cx, &copy::channels_first(cx, gradient)?, window, out)
}
