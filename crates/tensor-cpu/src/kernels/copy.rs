//! Moves elements without looking at them.

mod tiles;

use std::sync::atomic::Ordering;

use bytemuck::{Pod, cast_slice_mut};
use tensor_ir::{DType, Dims, Error, ErrorKind, Layout, MAX_RANK, Meta, Result};

use super::{elementwise, index};
use crate::compute_type::{gather_run, with_word};
use crate::context::{Context, SLICE};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The fewest elements that repay planning tiles.
const TILED: usize = 512;

/// Fills `out` with the elements of the view `layout` of `source`, from place `start`.
#[inline]
pub fn read_words<T: Pod>(source: &[T], layout: &Layout, start: usize, out: &mut [T]) {
    layout.runs(start, out.len(), |done, run| {
        gather_run(source, run, &mut out[done..done + run.len], |word| word);
    });
}

/// A row-major copy in a new buffer.
pub fn pack(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    let mut buffer = cx.buffer(x.layout.numel(), x.dtype)?;
    if x.layout.numel() < TILED {
        let layout = x.layout.merged();
        with_word!(x.dtype, T => read_words::<T>(x.storage(), &layout, 0, buffer.as_mut()));
    } else {
        write_at(cx, buffer.bytes_mut(), x.dims(), &[0; MAX_RANK], x)?;
    }
    Ok(CpuTensor::new(buffer, x.dims(), x.dtype))
}

/// `x` if its elements lie in order, side by side; or else a copy whose do.
pub fn contiguous(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    if x.layout.is_contiguous() { Ok(x.clone()) } else { pack(cx, x) }
}

/// `x`, or if it is channels-last a row-major copy, for a kernel that reads whole planes or rows.
pub fn channels_first(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    if x.is_channels_last() { pack(cx, x) } else { Ok(x.clone()) }
}

/// `x` in the compute type `C`, with its elements side by side.
pub fn widened<C: Real>(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    elementwise::cast(cx, &contiguous(cx, x)?, C::DTYPE)
}

/// `[batch, channels, ...]` as a contiguous `[batch, ..., channels]` of `dtype`.
pub fn channels_last(cx: &Context, x: &CpuTensor, dtype: DType) -> Result<CpuTensor> {
    elementwise::cast(cx, &contiguous(cx, &x.channels_to_last())?, dtype)
}

pub fn reshape(cx: &Context, x: &CpuTensor, dims: &[usize]) -> Result<CpuTensor> {
    match x.layout.reshape(dims) {
        Some(layout) => Ok(x.view(layout)),
        None => Ok(pack(cx, x)?.view(Layout::packed(dims))),
    }
}

pub fn bitcast(cx: &Context, x: &CpuTensor, out: &Meta) -> Result<CpuTensor> {
    if x.dtype.size() == out.dtype.size() {
        return Ok(CpuTensor::new(x.buffer.clone(), &[], out.dtype).view(x.layout));
    }
    let packed = if x.is_packed() { x.clone() } else { pack(cx, x)? };
    Ok(CpuTensor::new(packed.buffer.clone(), &out.shape, out.dtype))
}

/// The packed bytes of `x`, to change in place. If anything else holds them, `x` becomes a copy.
pub fn make_exclusive<'a>(cx: &Context, x: &'a mut CpuTensor) -> Result<&'a mut [u8]> {
    if x.exclusive().is_none() {
        cx.copies.fetch_add(1, Ordering::Relaxed);
        *x = pack(cx, x)?;
    }
    x.exclusive().ok_or_else(|| Error::new(ErrorKind::Internal, "a new buffer is shared"))
}

/// The view of a packed tensor of `dims` that has `sizes`, from `starts`.
fn region(dims: &[usize], starts: &[usize], sizes: &[usize]) -> Layout {
    let narrowed = |layout: Layout, dim: usize| layout.slice(dim, starts[dim], sizes[dim], 1);
    (0..dims.len()).fold(Layout::packed(dims), narrowed)
}

/// Writes `source` into the packed tensor of `dims` that `bytes` holds, at `starts`.
fn write_at(
    cx: &Context,
    bytes: &mut [u8],
    dims: &[usize],
    starts: &[usize],
    source: &CpuTensor,
) -> Result<()> {
    if source.layout.numel() < TILED {
        return write_view(cx, bytes, &region(dims, starts, source.dims()), source);
    }
    with_word!(source.dtype, T => {
        tiles::write::<T>(cx, source.storage(), &source.layout, cast_slice_mut(bytes), dims, starts)
    })
}

/// Writes `source` over the view `target` of `bytes`.
pub fn write_view(
    cx: &Context,
    bytes: &mut [u8],
    target: &Layout,
    source: &CpuTensor,
) -> Result<()> {
    let target = target.merged();
    let (from, len) = (source.layout.merged(), target.numel());
    with_word!(source.dtype, T => {
        let (words, storage) = (cast_slice_mut::<u8, T>(bytes), source.storage::<T>());
        for start in (0..len).step_by(SLICE) {
            cx.stop.check()?;
            target.runs(start, SLICE.min(len - start), |done, run| match run.stride {
                1 => read_words(storage, &from, start + done, &mut words[run.offset..][..run.len]),
                stride => {
                    for i in 0..run.len {
                        words[run.offset + i * stride] = storage[from.offset_of(start + done + i)];
                    }
                }
            });
        }
    });
    Ok(())
}

pub fn strided_assign(
    cx: &Context,
    x: &mut CpuTensor,
    source: &CpuTensor,
    strides: &[usize],
    offset: usize,
) -> Result<CpuTensor> {
    // Nothing bounds the strides of an empty view.
    if source.layout.numel() > 0 {
        let target = Layout::packed(x.dims()).as_strided(source.dims(), strides, offset);
        write_view(cx, make_exclusive(cx, x)?, &target, source)?;
    }
    Ok(x.clone())
}

pub fn slice_assign(
    cx: &Context,
    x: &mut CpuTensor,
    source: &CpuTensor,
    starts: &[usize],
) -> Result<CpuTensor> {
    let layout = x.layout;
    write_at(cx, make_exclusive(cx, x)?, layout.dims(), starts, source)?;
    Ok(x.clone())
}

pub fn assign_at(
    cx: &Context,
    x: &mut CpuTensor,
    source: &CpuTensor,
    at: &CpuTensor,
    dim: usize,
) -> Result<CpuTensor> {
    let (start, len, size) = (index::position(at)?, source.dims()[dim], x.dims()[dim]);
    if start > size - len {
        return Err(Error::invalid(format!(
            "{len} elements at position {start} do not fit dimension {dim}, of size {size}"
        )));
    }
    let starts: Dims = (0..x.dims().len()).map(|d| if d == dim { start } else { 0 }).collect();
    slice_assign(cx, x, source, &starts)
}

/// The result is channels-last if some part is.
pub fn concat(cx: &Context, parts: &[CpuTensor], dim: usize, out: &Meta) -> Result<CpuTensor> {
    if !parts.iter().any(CpuTensor::is_channels_last) {
        return join(cx, parts, dim, &out.shape, out.dtype);
    }
    let last = out.shape.len() - 1;
    let parts = Vec::from_iter(parts.iter().map(CpuTensor::channels_to_last));
    let moved = Layout::packed(&out.shape).move_dim(1, last);
    let dim = match dim {
        0 => 0,
        1 => last,
        _ => dim - 1,
    };
    Ok(join(cx, &parts, dim, moved.dims(), out.dtype)?.channels_to_second())
}

/// A row-major tensor of `dims` that holds `parts` one after another along `dim`.
fn join(
    cx: &Context,
    parts: &[CpuTensor],
    dim: usize,
    dims: &[usize],
    dtype: DType,
) -> Result<CpuTensor> {
    let mut buffer = cx.buffer(dims.iter().product(), dtype)?;
    let mut starts = [0; MAX_RANK];
    for part in parts {
        write_at(cx, buffer.bytes_mut(), dims, &starts, part)?;
        starts[dim] += part.dims()[dim];
    }
    Ok(CpuTensor::new(buffer, dims, dtype))
}
