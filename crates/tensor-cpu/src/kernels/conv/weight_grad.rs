//! The gradient of a convolution's weight: the output's gradient, transposed, times the patch matrix.

use std::ops::Range;

use tensor_ir::{ConvParams, DType, Layout, Meta, ReduceOp, Result};

use super::image::{Axis, Image};
use super::{Element, depthwise, winograd};
use crate::context::Context;
use crate::kernels::functions::Functions;
use crate::kernels::matmul::{Format, MAX_TERMS, Matrix, MatrixMut, Tiles};
use crate::kernels::{copy, elementwise, reduce};
use crate::tensor::CpuTensor;

/// The places of one block.
pub const PLACES: usize = 192;

/// How a sum over `terms` is cut into parts, for a result of `tiles` tasks. They do not follow the
/// number of threads, so neither does the rounding.
pub fn parts(terms: usize, tiles: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    const TASKS: usize = 16;
    let share = terms.div_ceil(TASKS.div_ceil(tiles)).clamp(2 * PLACES, 4 * MAX_TERMS);
    let share = terms.div_ceil(terms.div_ceil(share));
    (0..terms.div_ceil(share)).map(move |part| part * share..terms.min((part + 1) * share))
}

/// `range` in the fewest even pieces of at most [`PLACES`].
pub fn blocks(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let step = range.len().div_ceil(range.len().div_ceil(PLACES)).next_multiple_of(32);
    range.clone().step_by(step).map(move |start| start..range.end.min(start + step))
}

/// The sum of `x` over its first dimension.
pub fn sum_parts<C: Functions>(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    if x.dims()[0] == 1 {
        return Ok(x.view(Layout::packed(&x.dims()[1..])));
    }
    reduce::reduce::<C>(cx, ReduceOp::Sum, x, 1, &Meta::new(&x.dims()[1..], C::DTYPE)?)
}

/// The size of the fewest even pieces of `len` that have at most `most`.
pub fn even_piece(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most)).next_multiple_of(32)
}

pub fn weight_grad<C: Element + Functions>(
    cx: &Context,
    x: &CpuTensor,
    gradient: &CpuTensor,
    params: &ConvParams,
    out: &Meta,
) -> Result<CpuTensor> {
    if x.layout.numel() == 0 {
        return cx.zeros(out);
    }
    let pixels = copy::channels_last(cx, x, C::DTYPE)?;
    let given = copy::channels_last(cx, gradient, C::DTYPE)?;
    let axes = Axis::of(params, x.dims(), &out.shape, gradient.dims());
    let image = Image::<C>::new(&pixels, params.groups, axes);
    let filters = out.shape[0];
    let format = |sizes| Format::choose(cx.isa, [x.dtype; 2], params.precision, sizes);
    let [_, channels, height, width] = [0, 1, 2, 3].map(|dim| out.shape[dim]);

    let (sums, order) = if depthwise::fits(&image, filters) {
        let parts = depthwise::weight_grad(cx, &image.as_f32(), given.elements())?;
        let sums = elementwise::cast(cx, &sum_parts::<f64>(cx, &parts)?, DType::F32)?;
        (sums.view(Layout::packed(&[height, width, filters, channels])), [2, 3, 0, 1])
    } else if let Some(sums) = winograd::weight_grad(cx, &image, &given, &format)? {
        (sums, [0, 3, 1, 2])
    } else {
        let sums = sum_parts::<C>(cx, &unfolded(cx, &image, &given, &format)?)?;
        (sums.view(Layout::packed(&[filters, height, width, channels])), [0, 3, 1, 2])
    };
    let sums = copy::contiguous(cx, &sums.view(sums.layout.permute(order)))?;
    Ok(sums.view(Layout::packed(&out.shape)))
}

/// `[parts, filters, depth]`. Each task has a tile of one part.
fn unfolded<C: Element>(
    cx: &Context,
    image: &Image<C>,
    given: &CpuTensor,
    format: &dyn Fn([usize; 3]) -> Format,
) -> Result<CpuTensor> {
    let (places, depth, groups) = (image.places(), image.depth(), image.groups);
    let all = given.dims()[3];
    let filters = all / groups;
    let format = format([filters, places, depth]);
    let tile = [even_piece(filters, 256), even_piece(depth, format.max_block()[1].min(384))];
    let parts = parts(places, groups * filters.div_ceil(tile[0]) * depth.div_ceil(tile[1]));

    let out = Meta::new(&[parts.len(), all, depth], C::DTYPE)?;
    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let tiles = Tiles::new(buffer.as_mut::<C>(), [filters, depth], tile);
    cx.tasks(tiles.len(), (all * depth).saturating_mul(places) / 8, &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let Some(part) = parts.clone().nth(tile.matrix / groups) else { return Ok(()) };
        let group = tile.matrix % groups;
        let [m, n] = [tile.out.rows(), tile.out.columns()];
        let most = PLACES.min(part.len());
        let mut room = cx.buffer((m + n) * most, C::DTYPE)?;
        let (transposed, room) = room.as_mut::<C>().split_at_mut(m * most);
        for (number, block) in blocks(part).enumerate() {
            let k = block.len();
            let start = block.start * all + group * filters + tile.row;
            let mut a = Matrix::at(given.elements(), start, [k, m], [all, 1]).transposed();
            if format != Format::Floats || m > 64 {
                a.transposed()
                    .transpose_to(cx.isa, &mut MatrixMut::new(&mut transposed[..m * k], [m, k]));
                a = Matrix::new(transposed, [m, k], [k, 1]);
            }
            let (patches, pitch) = image.patches(group, block, tile.column..tile.column + n, room);
            let b = Matrix::new(patches, [k, n], [pitch, 1]);
            C::kernel(cx, format, a, b, &mut tile.out, number > 0)?;
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE))
}
