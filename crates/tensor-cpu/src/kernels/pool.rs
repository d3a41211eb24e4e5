//! Max and average pooling.

use tensor_ir::{Meta, PoolOp, Result, Window};

use crate::context::{Context, SLICE};
use crate::maths::Real;
use crate::tensor::CpuTensor;

/// Pools the last two dimensions.
pub fn pool2d<C: Real>(
    cx: &Context,
    op: PoolOp,
    x: &CpuTensor,
    window: &Window,
    out: &Meta,
) -> Result<CpuTensor> {
    let last_two = |dims: &[usize]| [dims[dims.len() - 2], dims[dims.len() - 1]];
    let (from, to) = (last_two(x.dims()), last_two(&out.shape));
    let (source, plane_len) = (x.reader(), from[0] * from[1]);
    // Windows may overlap, so a plane can be read many times over.
    let read = |axis: usize| {
        let span = match window {
            Window::Sliding { kernel, .. } => kernel[axis],
            Window::Adaptive { .. } => from[axis].div_ceil(to[axis]),
        };
        to[axis].saturating_mul(span.min(from[axis]))
    };
    let work = read(0).saturating_mul(read(1)).max(plane_len).saturating_mul(4);
    cx.rows::<C>(&out.shape, to[0] * to[1], work, &|first, planes| {
        let mut plane = cx.buffer(plane_len, C::DTYPE)?;
        let plane = plane.as_mut::<C>();
        for (number, results) in (first..).zip(planes.chunks_mut(to[0] * to[1])) {
            cx.slices(plane, |start, part| source.read(number * plane_len + start, part))?;
            for (i, result) in results.iter_mut().enumerate() {
                let rows = window.taps(0, from[0], i / to[1]);
                let columns = window.taps(1, from[1], i % to[1]);
                let area = rows.divisor * columns.divisor;
                let (mut largest, mut sum) = (C::LEAST, 0.0);
                for row in (rows.start..).step_by(rows.step).take(rows.count) {
                    let reach = (columns.count - 1) * columns.step + 1;
                    let line = &plane[row * from[1] + columns.start..][..reach];
                    for values in line.chunks(SLICE * columns.step) {
                        cx.stop.check()?;
                        let values = values.iter().step_by(columns.step).copied();
                        match op {
                            PoolOp::Max => largest = values.fold(largest, C::larger),
                            PoolOp::Avg => sum += values.map(C::into_f64).sum::<f64>(),
                        }
                    }
                }
                *result = if op == PoolOp::Max { largest } else { C::from_f64(sum / area as f64) };
            }
        }
        Ok(())
    })
}
