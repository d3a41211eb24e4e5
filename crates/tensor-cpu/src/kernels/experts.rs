//! The matmul indexed by expert. Rows are grouped, so that each expert's weights are read once.

use tensor_ir::{DType, Layout, Meta, Precision, Quantization, RangeSubject, Result, Shape};

use super::program::Epilogue;
use super::{cache, copy, matmul, quantized, sort};
use crate::context::Context;
use crate::math::Real;
use crate::tensor::{CpuTensor, Reader};

/// The rows of the result, in the order of their experts.
struct Grouping {
    index: CpuTensor,
    order: CpuTensor,
}

impl Grouping {
    fn new(cx: &Context, index: &CpuTensor, experts: usize) -> Result<Self> {
        let index = cache::checked(cx, index, RangeSubject::Index, experts)?;
        let len = index.storage::<i64>().len();
        let order = sort::order::<i64>(cx, &index.view(Layout::packed(&[len])), 0, false, len)?;
        Ok(Self { index, order })
    }

    fn rows(&self) -> &[i64] {
        self.order.storage()
    }

    /// Each expert that has rows, and those.
    fn groups(&self) -> impl Iterator<Item = (usize, &[i64])> + Clone {
        let experts = self.index.storage::<i64>();
        let expert_of = move |row: &i64| experts[*row as usize] as usize;
        let groups = self.rows().chunk_by(move |a, b| expert_of(a) == expert_of(b));
        groups.map(move |group| (expert_of(&group[0]), group))
    }
}

/// A matrix of these `rows` of `x`, which have `k` values.
fn gather<C: Real>(cx: &Context, x: &Reader, rows: &[i64], k: usize) -> Result<CpuTensor> {
    cx.rows::<C>(&[rows.len(), k], k, k, &|first, share| {
        for (values, &row) in share.chunks_mut(k).zip(&rows[first..]) {
            cx.slices(values, |start, part| x.read(row as usize * k + start, part))?;
        }
        Ok(())
    })
}

/// Sets these `rows` of `results` to those of `made`.
fn scatter<C: Real>(cx: &Context, made: &[C], rows: &[i64], results: &mut [C]) -> Result<()> {
    let n = made.len() / rows.len();
    for (values, &row) in made.chunks(n).zip(rows) {
        cx.slices(&mut results[row as usize * n..][..n], |start, part| {
            part.copy_from_slice(&values[start..][..part.len()]);
        })?;
    }
    Ok(())
}

pub fn matmul<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    weights: &CpuTensor,
    index: &CpuTensor,
    precision: Precision,
    out: &Meta,
) -> Result<CpuTensor> {
    let (k, n) = (weights.dims()[1], weights.dims()[2]);
    let grouping = Grouping::new(cx, index, weights.dims()[0])?;
    if k == 0 {
        return cx.zeros(out);
    }
    let x = x.broadcast(&Shape::new(&[out.shape[0], out.shape[1], k])?);
    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    for (expert, group) in grouping.groups() {
        let rows = gather::<C>(cx, &x, group, k)?;
        let matrix = weights.view(weights.layout.slice(0, expert, 1, 1).only(1..3));
        let meta = Meta::new(&[group.len(), n], C::DTYPE)?;
        let made = matmul::matmul(cx, [&rows, &matrix], precision, &meta, Epilogue::NONE)?;
        scatter(cx, made.storage::<C>(), group, buffer.as_mut())?;
    }
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE))
}

/// The threads share all experts' products at once, since in decoding each is one small row.
pub fn quantized_matmul(
    cx: &Context,
    x: &CpuTensor,
    blocks: &CpuTensor,
    index: &CpuTensor,
    format: Quantization,
    out: &Meta,
) -> Result<CpuTensor> {
    let (k, n) = (x.dims()[x.dims().len() - 1], blocks.dims()[1]);
    let grouping = Grouping::new(cx, index, blocks.dims()[0])?;
    if k == 0 {
        return cx.zeros(out);
    }
    let x = x.broadcast(&Shape::new(&[out.shape[0], out.shape[1], k])?);
    let rows = gather::<f32>(cx, &x, grouping.rows(), k)?;
    let blocks = copy::contiguous(cx, blocks)?;
    let spans = grouping.groups().map(|(expert, group)| (expert, group.len()));
    let mut made = cx.buffer(out.shape.numel(), DType::F32)?;
    let factors = (rows.elements(), blocks.elements());
    quantized::multiply(cx, format, factors, [n, k], spans, made.as_mut())?;
    let mut buffer = cx.buffer(out.shape.numel(), DType::F32)?;
    scatter::<f32>(cx, made.as_mut(), grouping.rows(), buffer.as_mut())?;
    Ok(CpuTensor::new(buffer, &out.shape, DType::F32))
}
