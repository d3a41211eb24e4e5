//! Moves elements without looking at them.

use std::sync::atomic::Ordering;

use bytemuck::{Pod, cast_slice_mut};
use tensor_ir::{Dims, Error, ErrorKind, Layout, Meta, Result};

use super::index;
use crate::compute_type::{gather_run, with_word};
use crate::context::{Context, SLICE};
use crate::tensor::CpuTensor;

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
    with_word!(x.dtype, T => pack_words::<T>(cx, x.storage(), &x.layout.merged(), buffer.as_mut()))?;
    Ok(CpuTensor::new(buffer, x.dims(), x.dtype))
}

fn pack_words<T: Pod + Send + Sync>(
    cx: &Context,
    source: &[T],
    layout: &Layout,
    out: &mut [T],
) -> Result<()> {
    const BAND: usize = 16;
    let ([.., height, width], [.., 1, stride]) = (layout.dims(), layout.strides()) else {
        return cx.share(out, 1, 1, &|start, share| {
            read_words(source, layout, start, share);
            Ok(())
        });
    };
    // A transposition goes a band of rows at a time, which uses all of each cache line it reads.
    cx.share(out, BAND * width, 2 * BAND * width, &|band, mut share| {
        let mut row = band * BAND;
        while !share.is_empty() {
            let rows = BAND.min(height - row % height).min(share.len() / width);
            let (origin, part);
            (origin, (part, share)) =
                (layout.offset_of(row * width), share.split_at_mut(rows * width));
            for first in (0..*width).step_by(SLICE) {
                cx.stop.check()?;
                for column in first..(first + SLICE).min(*width) {
                    for (i, word) in source[origin + column * stride..][..rows].iter().enumerate() {
                        part[i * width + column] = *word;
                    }
                }
            }
            row += rows;
        }
        Ok(())
    })
}

/// `x` if its elements lie in order, side by side; or else a copy whose do.
pub fn contiguous(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    if x.layout.is_contiguous() { Ok(x.clone()) } else { pack(cx, x) }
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

/// The packed bytes of `x`, to be changed in place. If anything else holds them, `x` becomes a copy.
pub fn make_exclusive<'a>(cx: &Context, x: &'a mut CpuTensor) -> Result<&'a mut [u8]> {
    if x.exclusive().is_none() {
        cx.copies.fetch_add(1, Ordering::Relaxed);
        *x = pack(cx, x)?;
    }
    x.exclusive().ok_or_else(|| Error::new(ErrorKind::Internal, "a new buffer is shared"))
}

/// Writes `source` into the packed tensor of `dims` that `bytes` holds, at `starts`.
fn write_at(
    cx: &Context,
    bytes: &mut [u8],
    dims: &[usize],
    starts: &[usize],
    source: &CpuTensor,
) -> Result<()> {
    let narrowed =
        |layout: Layout, dim: usize| layout.slice(dim, starts[dim], source.dims()[dim], 1);
    write_view(cx, bytes, &(0..dims.len()).fold(Layout::packed(dims), narrowed), source)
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

pub fn concat(cx: &Context, parts: &[CpuTensor], dim: usize, out: &Meta) -> Result<CpuTensor> {
    let mut buffer = cx.buffer(out.shape.numel(), out.dtype)?;
    let mut starts = Dims::from_elem(0, out.shape.len());
    for part in parts {
        write_at(cx, buffer.bytes_mut(), &out.shape, &starts, part)?;
        starts[dim] += part.dims()[dim];
    }
    Ok(CpuTensor::new(buffer, &out.shape, out.dtype))
}
