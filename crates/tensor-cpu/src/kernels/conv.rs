//! Convolution and its two gradients, as matmuls with blocks of an image's patch matrix.

mod patches;

use std::ops::Range;

use tensor_ir::{ConvParams, DType, Meta, ReduceOp, Result, Run};

use self::patches::{Block, Patches};
use super::matmul::{Factor, MAX_TERMS, Matrix, MatrixMut, Tiles, gemm};
use super::{copy, elementwise, reduce};
use crate::compute_type::{self, ComputeType};
use crate::context::Context;
use crate::tensor::CpuTensor;

/// The most columns of one matmul's result: those of a packed block.
const WIDTH: usize = 192;
/// The other size of a block of patches in a gradient, with which it fits the second-level cache.
const DEPTH: usize = 384;

/// `0..len` in pieces of `size`.
fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// The bias of a channel, or zero.
fn bias_of<C: ComputeType>(bias: Option<&CpuTensor>, channel: usize) -> C {
    let mut value = [C::ZERO];
    if let Some(bias) = bias {
        let run = Run { offset: bias.layout.offset_of(channel), stride: 1, len: 1 };
        compute_type::load(bias.dtype, bias.buffer.bytes(), run, &mut value);
    }
    value[0]
}

/// The output of a convolution whose input is empty.
fn only_bias(cx: &Context, bias: Option<&CpuTensor>, out: &Meta) -> Result<CpuTensor> {
    let Some(bias) = bias else { return cx.zeros(out) };
    let strides = [0, 1, 0, 0];
    copy::pack(cx, &bias.view(bias.layout.as_strided(&out.shape, &strides, 0)))
}

pub fn conv2d<C: ComputeType + Factor<Compute = C>>(
    cx: &Context,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: Option<&CpuTensor>,
    params: &ConvParams,
    out: &Meta,
) -> Result<CpuTensor> {
    if x.layout.numel() == 0 {
        return only_bias(cx, bias, out);
    }
    let x = elementwise::cast(cx, x, C::DTYPE)?;
    let weight = copy::contiguous(cx, &elementwise::cast(cx, weight, C::DTYPE)?)?;
    let patches = Patches::new(params, x.dims(), weight.dims(), &out.shape);
    let filters = out.shape[1] / params.groups;
    let depth = weight.dims()[1] * patches.taps();

    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let tiles = Tiles::new(buffer.as_mut::<C>(), [filters, patches.places()], [filters, WIDTH]);
    cx.tasks(tiles.len(), out.shape.numel().saturating_mul(depth), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let image = tile.matrix / params.groups;
        let group = tile.matrix % params.groups;
        let count = tile.out.columns();
        let block = Block {
            rows: group * depth..(group + 1) * depth,
            columns: tile.column..tile.column + count,
        };
        let mut unfolded = cx.buffer(depth.saturating_mul(count), C::DTYPE)?;
        let unfolded = unfolded.as_mut::<C>();
        patches.clear_padding(cx, unfolded)?;
        patches.unfold(cx, &x, image, &block, unfolded, count)?;
        let start = weight.layout.offset + group * filters * depth;
        let a = Matrix::at(weight.storage::<C>(), start, [filters, depth], [depth, 1]);
        gemm(cx, a, Matrix::new(unfolded, [depth, count], [count, 1]), &mut tile.out)?;
        if bias.is_some() {
            for filter in 0..filters {
                let bias = bias_of::<C>(bias, group * filters + filter);
                tile.out.row(filter).iter_mut().for_each(|value| *value = value.plus(bias));
            }
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE))
}

pub fn conv_transpose2d(
    cx: &Context,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: Option<&CpuTensor>,
    params: &ConvParams,
    out: &Meta,
) -> Result<CpuTensor> {
    if x.layout.numel() == 0 {
        return only_bias(cx, bias, out);
    }
    // An element adds up its taps one after another, which `f32` does well only if they are few.
    if x.dtype == DType::F64 || weight.dims()[2] * weight.dims()[3] > MAX_TERMS {
        transposed::<f64>(cx, x, weight, bias, params, out)
    } else {
        transposed::<f32>(cx, x, weight, bias, params, out)
    }
}

/// Each task has some planes of the output, and adds blocks of their patches to them.
fn transposed<C: ComputeType + Factor<Compute = C>>(
    cx: &Context,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: Option<&CpuTensor>,
    params: &ConvParams,
    out: &Meta,
) -> Result<CpuTensor> {
    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let patches = Patches::new(params, &out.shape, weight.dims(), x.dims());
    let taps = patches.taps();
    let places = patches.places();
    let filters = x.dims()[1] / params.groups;
    let channels = weight.dims()[1];
    let packed = |x: &CpuTensor| copy::contiguous(cx, &elementwise::cast(cx, x, C::DTYPE)?);
    let x = packed(x)?;
    let weight = copy::reshape(cx, weight, &[params.groups, filters, channels * taps])?;
    let weight = packed(&weight.view(weight.layout.permute([0, 2, 1])))?;

    let work = x.layout.numel().saturating_mul(channels * taps).max(out.shape.numel());
    let shares = cx.threads_for(work).div_ceil(out.shape[0] * params.groups);
    let plane = out.shape[2] * out.shape[3];
    let tile = [channels.div_ceil(shares).min((DEPTH / taps).max(1)), plane];
    let tiles = Tiles::new(buffer.as_mut::<C>(), [channels, plane], tile);
    cx.tasks(tiles.len(), work, &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let first = tile.matrix % params.groups * channels + tile.row;
        for channel in 0..tile.out.rows() {
            let bias = bias_of::<C>(bias, first + channel);
            cx.slices(tile.out.row(channel), |_, part| part.fill(bias))?;
        }
        let height = tile.out.rows() * taps;
        let start = weight.layout.offset + first * taps * filters;
        let a = Matrix::at(weight.storage::<C>(), start, [height, filters], [filters, 1]);
        let start = x.layout.offset + tile.matrix * filters * places;
        let b = Matrix::at(x.storage::<C>(), start, [filters, places], [places, 1]);
        let mut room = cx.buffer(height.min(DEPTH) * places.min(WIDTH), C::DTYPE)?;
        for rows in pieces(height, DEPTH) {
            for columns in pieces(places, WIDTH) {
                let dims = [rows.len(), columns.len()];
                let values = &mut room.as_mut::<C>()[..dims[0] * dims[1]];
                let a = a.rows(rows.start, dims[0]);
                let b = b.columns(columns.start, dims[1]);
                gemm(cx, a, b, &mut MatrixMut::new(values, dims))?;
                patches.fold(cx, values, &Block { rows: rows.clone(), columns }, &mut tile.out)?;
            }
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE))
}

/// Each task has a tile of the weight, and sums over a part of the places of all images.
pub fn weight_grad<C: ComputeType + Factor<Compute = C>>(
    cx: &Context,
    x: &CpuTensor,
    gradient: &CpuTensor,
    params: &ConvParams,
    out: &Meta,
) -> Result<CpuTensor> {
    /// The most filters of a tile.
    const FILTERS: usize = 128;
    /// A weight of few tiles has its sums cut into about this many tasks. They do not follow the
    /// number of threads, so neither does the rounding.
    const TASKS: usize = 32;

    if x.layout.numel() == 0 {
        return cx.zeros(out);
    }
    let x = elementwise::cast(cx, x, C::DTYPE)?;
    let patches = Patches::new(params, x.dims(), &out.shape, gradient.dims());
    let by_filter = gradient.reader_of(&gradient.layout.move_dim(1, 0));
    let places = patches.places();
    let terms = x.dims()[0] * places;
    let groups = params.groups;
    let filters = out.shape[0] / groups;
    let width = out.shape[1] * patches.taps();
    let tiles = groups * filters.div_ceil(FILTERS) * width.div_ceil(WIDTH);
    let part_len = terms.div_ceil(TASKS.div_ceil(tiles)).next_multiple_of(DEPTH);
    let parts = terms.div_ceil(part_len);

    let mut totals = cx.buffer(parts * out.shape.numel(), DType::F64)?;
    let tiles = Tiles::new(totals.as_mut::<f64>(), [filters, width], [FILTERS, WIDTH]);
    cx.tasks(tiles.len(), out.shape.numel().saturating_mul(terms), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let group = tile.matrix % groups;
        let part = tile.matrix / groups * part_len;
        let [m, n] = [tile.out.rows(), tile.out.columns()];
        let rows = group * width + tile.column..group * width + tile.column + n;
        let mut room = cx.buffer(m * n + (m + n) * terms.min(DEPTH), C::DTYPE)?;
        let (sums, factors) = room.as_mut::<C>().split_at_mut(m * n);
        (0..m).for_each(|i| tile.out.row(i).fill(0.0));
        for piece in pieces(part_len.min(terms - part), DEPTH) {
            let start = part + piece.start;
            let end = part + piece.end;
            let depth = piece.len();
            let (a, b) = factors[..(m + n) * depth].split_at_mut(m * depth);
            for (filter, row) in (group * filters + tile.row..).zip(a.chunks_mut(depth)) {
                by_filter.read(filter * terms + start, row);
            }
            patches.clear_padding(cx, b)?;
            for image in start / places..end.div_ceil(places) {
                let origin = image * places;
                let columns = start.max(origin) - origin..places.min(end - origin);
                let out = &mut b[origin + columns.start - start..];
                patches.unfold(
                    cx,
                    &x,
                    image,
                    &Block { rows: rows.clone(), columns },
                    out,
                    depth,
                )?;
            }
            let a = Matrix::new(a, [m, depth], [depth, 1]);
            let b = Matrix::new(b, [depth, n], [1, depth]);
            gemm(cx, a, b, &mut MatrixMut::new(sums, [m, n]))?;
            for (i, sums) in sums.chunks(n).enumerate() {
                let totals = tile.out.row(i).iter_mut();
                totals.zip(sums).for_each(|(total, sum)| *total += sum.into_f64());
            }
        }
        Ok(())
    })?;
    if parts == 1 {
        return Ok(CpuTensor::new(totals, &out.shape, DType::F64));
    }
    let totals = CpuTensor::new(totals, &[parts, out.shape.numel()], DType::F64);
    reduce::reduce::<f64>(cx, ReduceOp::Sum, &totals, 1, &Meta::new(&out.shape, DType::F64)?)
}
