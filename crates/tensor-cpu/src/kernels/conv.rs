//! Convolution, as a matrix product of the weights with unfolded patches of the input.

use tensor_ir::{ConvParams, Meta, Result};

use super::matmul::{Factor, Matrix, Tiles, product};
use super::{copy, elementwise};
use crate::context::Context;
use crate::maths::Real;
use crate::tensor::CpuTensor;

/// How many output places are unfolded at once.
const PLACES: usize = 192;

/// The input coordinate that kernel element `tap` reads for output coordinate `at`.
#[inline]
fn source(params: &ConvParams, axis: usize, at: usize, tap: usize, size: usize) -> Option<usize> {
    let padded = at * params.stride[axis] + tap * params.dilation[axis];
    padded.checked_sub(params.padding[axis]).filter(|inside| *inside < size)
}

pub fn conv2d<C: Real + Factor<Lane = C>>(
    cx: &Context,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: Option<&CpuTensor>,
    geometry: &ConvParams,
    out: &Meta,
) -> Result<CpuTensor> {
    let x = elementwise::cast(cx, x, C::DTYPE)?;
    let weight = copy::contiguous(cx, &elementwise::cast(cx, weight, C::DTYPE)?)?;
    let bias = bias.map(|bias| elementwise::cast(cx, bias, C::DTYPE)).transpose()?;
    let (input, strides, size) = (x.storage::<C>(), x.layout.strides(), &x.dims()[2..]);
    let (channels, kernel) = (weight.dims()[1], &weight.dims()[2..]);
    let (filters, taps) = (out.shape[1] / geometry.groups, channels * kernel[0] * kernel[1]);
    let (width, places) = (out.shape[3], out.shape[2] * out.shape[3]);

    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let tiles = Tiles::new(buffer.as_mut::<C>(), [filters, places], [filters, PLACES]);
    cx.tasks(tiles.len(), out.shape.numel().saturating_mul(taps), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let (image, group) = (tile.matrix / geometry.groups, tile.matrix % geometry.groups);
        let count = tile.out.columns();
        let mut patches = cx.buffer(taps.saturating_mul(count), C::DTYPE)?;
        let patches = patches.as_mut::<C>();
        for (tap, unfolded) in patches.chunks_mut(count).enumerate() {
            cx.stop.check()?;
            let channel = group * channels + tap / (kernel[0] * kernel[1]);
            let plane = x.layout.offset + image * strides[0] + channel * strides[1];
            let (down, across) = (tap / kernel[1] % kernel[0], tap % kernel[1]);
            let (mut row, mut column) = (tile.column / width, tile.column % width);
            for value in unfolded {
                let at = source(geometry, 0, row, down, size[0])
                    .zip(source(geometry, 1, column, across, size[1]));
                *value =
                    at.map_or(C::ZERO, |(y, x)| input[plane + y * strides[2] + x * strides[3]]);
                (row, column) = if column + 1 == width { (row + 1, 0) } else { (row, column + 1) };
            }
        }
        let weights = &weight.storage::<C>()[weight.layout.offset + group * filters * taps..];
        let (a, b) = (
            Matrix::new(weights, [filters, taps], [taps, 1]),
            Matrix::new(patches, [taps, count], [count, 1]),
        );
        product(cx, a, b, &mut tile.out)?;
        if let Some(bias) = &bias {
            for filter in 0..filters {
                let bias = bias.storage::<C>()[bias.layout.offset_of(group * filters + filter)];
                tile.out.row(filter).iter_mut().for_each(|value| *value = *value + bias);
            }
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE))
}
