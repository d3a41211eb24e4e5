//! The matmul indexed by expert. Rows are grouped, so that each expert's weights are read once.

use tensor_ir::{Layout, Meta, Precision, RangeSubject, Result, Shape};

use super::program::Epilogue;
use super::{cache, matmul, sort};
use crate::context::Context;
use crate::math::Real;
use crate::tensor::CpuTensor;

pub fn matmul<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    weights: &CpuTensor,
    index: &CpuTensor,
    precision: Precision,
    out: &Meta,
) -> Result<CpuTensor> {
    let (k, n) = (weights.dims()[1], weights.dims()[2]);
    let index = cache::checked(cx, index, RangeSubject::Index, weights.dims()[0])?;
    if k == 0 {
        return cx.zeros(out);
    }
    let experts = index.storage::<i64>();
    let flat = index.view(Layout::packed(&[experts.len()]));
    let order = sort::order::<i64>(cx, &flat, 0, false, experts.len())?;
    let expert_of = |row: &i64| experts[*row as usize] as usize;
    let x = x.broadcast(&Shape::new(&[out.shape[0], out.shape[1], k])?);

    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let results = buffer.as_mut::<C>();
    for group in order.storage::<i64>().chunk_by(|a, b| expert_of(a) == expert_of(b)) {
        let rows = cx.rows::<C>(&[group.len(), k], k, k, &|first, rows| {
            for (values, &row) in rows.chunks_mut(k).zip(&group[first..]) {
                cx.slices(values, |start, part| x.read(row as usize * k + start, part))?;
            }
            Ok(())
        })?;
        let matrix = weights.view(weights.layout.slice(0, expert_of(&group[0]), 1, 1).only(1..3));
        let meta = Meta::new(&[group.len(), n], C::DTYPE)?;
        let made = matmul::matmul(cx, [&rows, &matrix], precision, &meta, Epilogue::NONE)?;
        for (values, &row) in made.storage::<C>().chunks(n).zip(group) {
            cx.slices(&mut results[row as usize * n..][..n], |start, part| {
                part.copy_from_slice(&values[start..][..part.len()]);
            })?;
        }
    }
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE))
}
