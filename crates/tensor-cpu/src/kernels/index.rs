//! Ops whose indices live in tensors. Each index is checked before it is used.

use bytemuck::cast_slice_mut;
use tensor_ir::{DType, Error, Layout, Meta, Result, ScatterOp};

use super::{copy, elementwise};
use crate::compute_type::{ComputeType, with_compute_type, with_word};
use crate::context::{BLOCK, Context};
use crate::tensor::CpuTensor;

/// Where more terms than this may meet in one element, floats are added as `f64`.
const MAX_F32_TERMS: usize = 1 << 16;

fn sum_dtype(x: &CpuTensor, terms: usize) -> DType {
    if x.dtype.is_float() && terms > MAX_F32_TERMS { DType::F64 } else { x.dtype }
}

#[inline]
fn checked(index: i64, dim: usize, size: usize) -> Result<usize> {
    usize::try_from(index).ok().filter(|at| *at < size).ok_or_else(|| {
        Error::invalid(format!("index {index} is out of range for dimension {dim}, of size {size}"))
    })
}

/// The one number that `at` holds, which must not be negative.
pub fn position(at: &CpuTensor) -> Result<usize> {
    let mut value = [0i64];
    at.reader().read(0, &mut value);
    usize::try_from(value[0])
        .map_err(|_| Error::invalid(format!("position {} is out of range", value[0])))
}

/// For the places `start..start + len` of `index`, calls `visit(done, offset)` with the offset in
/// `target`'s buffer that the index there names along `dim`.
fn visit_targets(
    target: &Layout,
    index: &CpuTensor,
    dim: usize,
    (start, len): (usize, usize),
    mut visit: impl FnMut(usize, usize),
) -> Result<()> {
    let (size, stride) = (target.dims()[dim], target.strides()[dim]);
    let axes = index.dims().iter().zip(target.strides()).enumerate();
    let bases =
        Layout::of(target.offset, axes.map(|(d, (n, s))| (*n, if d == dim { 0 } else { *s })))
            .merged();
    let (index, mut spare) = (index.reader(), Vec::new());
    for first in (0..len).step_by(BLOCK) {
        let count = BLOCK.min(len - first);
        let indices = index.slice::<i64>(start + first, count, &mut spare);
        indices.iter().try_for_each(|&at| checked(at, dim, size).map(drop))?;
        bases.runs(start + first, count, |done, run| {
            for (i, &at) in indices[done..done + run.len].iter().enumerate() {
                visit(first + done + i, run.offset + i * run.stride + at as usize * stride);
            }
        });
    }
    Ok(())
}

pub fn gather(
    cx: &Context,
    x: &CpuTensor,
    index: &CpuTensor,
    dim: usize,
    out: &Meta,
) -> Result<CpuTensor> {
    let mut buffer = cx.buffer(out.shape.numel(), out.dtype)?;
    with_word!(x.dtype, T => cx.share::<T>(buffer.as_mut(), 1, 8, &|start, share| {
        let source = x.storage::<T>();
        visit_targets(&x.layout, index, dim, (start, share.len()), |i, offset| share[i] = source[offset])
    }))?;
    Ok(CpuTensor::new(buffer, &out.shape, out.dtype))
}

pub fn scatter(
    cx: &Context,
    op: ScatterOp,
    x: &mut CpuTensor,
    index: &CpuTensor,
    source: &CpuTensor,
    dim: usize,
) -> Result<CpuTensor> {
    let dtype = if op == ScatterOp::Add { sum_dtype(x, index.dims()[dim]) } else { x.dtype };
    with_compute_type!(dtype, C => match op {
        ScatterOp::Set => scatter_with(cx, x, index, source, dim, |_, new: C| new),
        ScatterOp::Add => scatter_with(cx, x, index, source, dim, C::plus),
        ScatterOp::Mul => scatter_with(cx, x, index, source, dim, C::times),
        ScatterOp::Max => scatter_with(cx, x, index, source, dim, C::larger),
        ScatterOp::Min => scatter_with(cx, x, index, source, dim, C::smaller),
    })
}

/// One thread joins, in index order, so the result is the same each time.
fn scatter_with<C: ComputeType>(
    cx: &Context,
    x: &mut CpuTensor,
    index: &CpuTensor,
    source: &CpuTensor,
    dim: usize,
    join: impl Fn(C, C) -> C,
) -> Result<CpuTensor> {
    *x = elementwise::cast(cx, x, C::DTYPE)?;
    let target = Layout::packed(x.dims());
    let elements = cast_slice_mut::<u8, C>(copy::make_exclusive(cx, x)?);
    let (total, source, mut spare) = (index.layout.numel(), source.reader(), Vec::new());
    for start in (0..total).step_by(BLOCK) {
        cx.stop.check()?;
        let values = source.slice::<C>(start, BLOCK.min(total - start), &mut spare);
        visit_targets(&target, index, dim, (start, values.len()), |i, offset| {
            elements[offset] = join(elements[offset], values[i]);
        })?;
    }
    Ok(x.clone())
}

pub fn select(
    cx: &Context,
    x: &CpuTensor,
    index: &CpuTensor,
    dim: usize,
    out: &Meta,
) -> Result<CpuTensor> {
    let mut buffer = cx.buffer(out.shape.numel(), out.dtype)?;
    let index = copy::contiguous(cx, &elementwise::cast(cx, index, DType::I64)?)?;
    let indices = &index.storage::<i64>()[index.layout.offset..][..index.layout.numel()];
    let (size, stride) = (x.dims()[dim], x.layout.strides()[dim]);
    let (outer, inner) = (x.layout.only(0..dim), x.layout.only(dim + 1..x.dims().len()).merged());
    let width = inner.numel();
    with_word!(x.dtype, T => cx.share::<T>(buffer.as_mut(), width, width + 16, &|first, share| {
        let mut inner = inner;
        for (row, to) in (first..).zip(share.chunks_mut(width)) {
            let at = checked(indices[row % indices.len()], dim, size)?;
            inner.offset = outer.offset_of(row / indices.len()) + at * stride;
            cx.slices(to, |start, to| copy::read_words(x.storage(), &inner, start, to))?;
        }
        Ok(())
    }))?;
    Ok(CpuTensor::new(buffer, &out.shape, out.dtype))
}

pub fn add(
    cx: &Context,
    x: &mut CpuTensor,
    index: &CpuTensor,
    source: &CpuTensor,
    dim: usize,
) -> Result<CpuTensor> {
    let count = index.layout.numel();
    if count == 0 {
        return Ok(x.clone());
    }
    let index = copy::contiguous(cx, &elementwise::cast(cx, index, DType::I64)?)?;
    let indices = &index.storage::<i64>()[index.layout.offset..][..count];
    with_compute_type!(sum_dtype(x, count), C => add_slices::<C>(cx, x, indices, source, dim))
}

/// One thread adds along `dim`, in index order, so the result is the same each time.
fn add_slices<C: ComputeType>(
    cx: &Context,
    x: &mut CpuTensor,
    indices: &[i64],
    source: &CpuTensor,
    dim: usize,
) -> Result<CpuTensor> {
    *x = elementwise::cast(cx, x, C::DTYPE)?;
    let size = x.dims()[dim];
    let width: usize = x.dims()[dim + 1..].iter().product();
    let (source, len) = (source.reader(), indices.len() * width);
    let elements = cast_slice_mut::<u8, C>(copy::make_exclusive(cx, x)?);
    cx.share(elements, size * width, 2 * len, &|first, planes| {
        let mut spare = Vec::new();
        for (number, plane) in (first..).zip(planes.chunks_mut(size * width)) {
            let (mut row, mut column) = (0, 0);
            for start in (0..len).step_by(BLOCK) {
                cx.stop.check()?;
                let count = BLOCK.min(len - start);
                let mut values = source.slice::<C>(number * len + start, count, &mut spare);
                while !values.is_empty() {
                    let run;
                    (run, values) = values.split_at(values.len().min(width - column));
                    let sums = &mut plane[checked(indices[row], dim, size)? * width + column..];
                    sums.iter_mut().zip(run).for_each(|(sum, value)| *sum = sum.plus(*value));
                    column += run.len();
                    if column == width {
                        (row, column) = (row + 1, 0);
                    }
                }
            }
        }
        Ok(())
    })?;
    Ok(x.clone())
}
