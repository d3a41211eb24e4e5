//! Max and average pooling.

use std::ops::Range;

use tensor_ir::{Meta, PoolOp, Result, Window};

use crate::context::{Context, SLICE};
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
    // Windows may overlap, so a plane can be read many times over.
    let read = |axis: usize| {
        let span = window.map_or(from[axis].div_ceil(to[axis]), |window| window.kernel[axis]);
        to[axis].saturating_mul(span.min(from[axis]))
    };
    let work = read(0).saturating_mul(read(1)).max(plane_len).saturating_mul(4);
    cx.rows::<C>(&out.shape, to[0] * to[1], work, &|first, planes| {
        let mut plane = cx.buffer(plane_len, C::DTYPE)?;
        let plane = plane.as_mut::<C>();
        for (number, results) in (first..).zip(planes.chunks_mut(to[0] * to[1])) {
            cx.slices(plane, |start, part| source.read(number * plane_len + start, part))?;
            for (i, result) in results.iter_mut().enumerate() {
                let (rows, columns) = (span(0, i / to[1]), span(1, i % to[1]));
                let area = window.map_or(rows.len() * columns.len(), |w| w.kernel[0] * w.kernel[1]);
                let (mut largest, mut sum) = (C::LEAST, 0.0);
                for row in rows {
                    for values in plane[row * from[1]..][columns.clone()].chunks(SLICE) {
                        cx.stop.check()?;
                        let values = values.iter().copied();
                        match op {
                            PoolOp::Max => largest = values.fold(largest, C::larger),
                            _ => sum += values.map(C::into_f64).sum::<f64>(),
                        }
                    }
                }
                *result = if op == PoolOp::Max { largest } else { C::from_f64(sum / area as f64) };
            }
        }
        Ok(())
    })
}
