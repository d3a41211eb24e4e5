//! Max and average pooling.

use std::ops::Range;

use tensor_ir::{Meta, PoolOp, Result, Window};

use crate::context::Context;
use crate::maths::Real;
use crate::tensor::CpuTensor;

/// Pools the last two dimensions by a sliding `window`, or adaptively if there is none.
pub fn pool2d<C: Real>(
    cx: &Context,
    op: PoolOp,
    x: &CpuTensor,
    window: Option<&Window>,
    out: &Meta,
) -> Result<CpuTensor> {
    let last_two = |dims: &[usize]| [dims[dims.len() - 2], dims[dims.len() - 1]];
    let (from, to) = (last_two(x.dims()), last_two(&out.shape));
    let span = |axis: usize, i: usize| -> Range<usize> {
        let Some(Window { kernel, stride, padding }) = window else {
            let edge = |i: usize| (i as u128 * from[axis] as u128, to[axis] as u128);
            let ((start, parts), (end, _)) = (edge(i), edge(i + 1));
            return (start / parts) as usize..end.div_ceil(parts) as usize;
        };
        let start = i * stride[axis];
        start.saturating_sub(padding[axis])..(start + kernel[axis] - padding[axis]).min(from[axis])
    };
    let (source, plane_len) = (x.reader(), from[0] * from[1]);
    cx.rows::<C>(&out.shape, to[0] * to[1], 4 * plane_len, &|first, planes| {
        let mut plane = cx.buffer(plane_len, C::DTYPE)?;
        let plane = plane.as_mut::<C>();
        for (number, results) in (first..).zip(planes.chunks_mut(to[0] * to[1])) {
            source.read(number * plane_len, plane);
            for (i, result) in results.iter_mut().enumerate() {
                let (rows, columns) = (span(0, i / to[1]), span(1, i % to[1]));
                let area = window.map_or(rows.len() * columns.len(), |w| w.kernel[0] * w.kernel[1]);
                let values = rows.flat_map(|row| &plane[row * from[1]..][columns.clone()]).copied();
                *result = match op {
                    PoolOp::Max => values.fold(C::LEAST, C::larger),
                    _ => C::from_f64(values.map(C::into_f64).sum::<f64>() / area as f64),
                };
            }
        }
        Ok(())
    })
}
