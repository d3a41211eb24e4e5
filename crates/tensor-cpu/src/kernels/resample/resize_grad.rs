//! The gradient of a resize: the transposes of its passes, in reverse.
//!
//! Each element gathers its own terms, in the order of the outputs. So no two threads add to one
//! place, and the result does not depend on how many there are.

use tensor_ir::{DType, Interpolation, Meta, ResizeAxis, ResizeParams, Result};

use super::resize::{axis_taps, in_passes, pass_output};
use super::runs;
use crate::context::{Context, SLICE};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The most terms that are added in the compute type, before their sum goes into an `f64` total.
const SHORT_SUM: usize = 32;

pub fn resize2d_grad<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    params: &ResizeParams,
    out: &Meta,
) -> Result<CpuTensor> {
    in_passes::<C>(cx, gradient, params.axes(&out.shape).rev(), |gradient, dim, axis| {
        let len = out.shape[axis.dim];
        let taps = match params.mode {
            Interpolation::Nearest | Interpolation::NearestExact => {
                TransposedTaps::new::<C, 1>(cx, axis, len)
            }
            Interpolation::Linear => TransposedTaps::new::<C, 2>(cx, axis, len),
            Interpolation::Cubic => TransposedTaps::new::<C, 4>(cx, axis, len),
        }?;
        gather::<C>(cx, gradient, dim, len, &taps)
    })
}

/// For each input along one dimension, the outputs that take it and with what weights: a sparse
/// matrix in CSR form.
struct TransposedTaps {
    /// Where each input's terms begin, and then where the last one's end.
    starts: CpuTensor,
    outputs: CpuTensor,
    weights: CpuTensor,
}

impl TransposedTaps {
    /// A counting sort of the forward pass's taps, by the input that they read.
    fn new<C: Real, const N: usize>(cx: &Context, axis: ResizeAxis, len: usize) -> Result<Self> {
        let taps = axis_taps::<C, N>(cx, axis, len)?;
        let tap_places = taps.places.elements::<i64>();
        let tap_weights = taps.weights.elements::<C>();
        let count = tap_places.len();

        let mut starts_buffer = cx.buffer(len + 1, DType::I64)?;
        let starts: &mut [i64] = starts_buffer.as_mut();
        cx.slices(starts, |_, slice| slice.fill(0))?;
        for slice in tap_places.chunks(SLICE) {
            cx.stop.check()?;
            for place in slice {
                starts[*place as usize] += 1;
            }
        }
        let mut total = 0;
        cx.slices(starts, |_, slice| {
            for start in slice {
                total += *start;
                *start = total;
            }
        })?;

        // Each input's terms are placed from their end, which leaves its entry at their start.
        let mut outputs_buffer = cx.buffer(count, DType::I64)?;
        let mut weights_buffer = cx.buffer(count, C::DTYPE)?;
        let outputs: &mut [i64] = outputs_buffer.as_mut();
        let weights: &mut [C] = weights_buffer.as_mut();
        for (tap, place) in tap_places.iter().enumerate().rev() {
            if tap.is_multiple_of(SLICE) {
                cx.stop.check()?;
            }
            let start = &mut starts[*place as usize];
            *start -= 1;
            outputs[*start as usize] = (tap / N) as i64;
            weights[*start as usize] = tap_weights[tap];
        }
        Ok(Self {
            starts: CpuTensor::new(starts_buffer, &[len + 1], DType::I64),
            outputs: CpuTensor::new(outputs_buffer, &[count], DType::I64),
            weights: CpuTensor::new(weights_buffer, &[count], C::DTYPE),
        })
    }
}

/// One pass, which takes dimension `dim` of `gradient` back to `len`.
fn gather<C: Real>(
    cx: &Context,
    gradient: &CpuTensor,
    dim: usize,
    len: usize,
    taps: &TransposedTaps,
) -> Result<CpuTensor> {
    let size = gradient.dims()[dim];
    let inner: usize = gradient.dims()[dim + 1..].iter().product();
    let source = gradient.elements::<C>();
    let starts = taps.starts.elements::<i64>();
    let all =
        Terms { outputs: taps.outputs.elements::<i64>(), weights: taps.weights.elements::<C>() };
    let work = 2 * all.outputs.len().div_ceil(len);
    pass_output::<C>(cx, gradient, dim, len, work, |start, share| {
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (outer, first, part) in runs(start, share, len * inner) {
                    let plane = &source[outer * size * inner..][..size * inner];
                    if inner == 1 {
                        for (input, value) in (first..).zip(part) {
                            *value = all.of_input(starts, input).sum::<1>(cx, plane, 1)?[0];
                        }
                        continue;
                    }
                    for (input, column, run) in runs(first, part, inner) {
                        let terms = all.of_input(starts, input);
                        let lines = &plane[column..];
                        match run.len() {
                            32.. => terms.fill::<32>(cx, lines, inner, run)?,
                            8..32 => terms.fill::<8>(cx, lines, inner, run)?,
                            _ => terms.fill::<1>(cx, lines, inner, run)?,
                        }
                    }
                }
                Ok(())
            },
        )
    })
}

/// Outputs of the forward pass, each with the weight of its gradient in a sum.
#[derive(Clone, Copy)]
struct Terms<'a, C> {
    outputs: &'a [i64],
    weights: &'a [C],
}

impl<C: Real> Terms<'_, C> {
    #[inline(always)]
    fn of_input(self, starts: &[i64], input: usize) -> Self {
        let (start, end) = (starts[input] as usize, starts[input + 1] as usize);
        Self { outputs: &self.outputs[start..end], weights: &self.weights[start..end] }
    }

    /// Fills `out`, which has at least `LANES` elements, with the sums of `lines`.
    #[inline(always)]
    fn fill<const LANES: usize>(
        self,
        cx: &Context,
        lines: &[C],
        stride: usize,
        out: &mut [C],
    ) -> Result<()> {
        for vector in 0..out.len().div_ceil(LANES) {
            // The last vector overlaps the one before, which is cheaper than a scalar tail.
            let column = (vector * LANES).min(out.len() - LANES);
            let sums = self.sum::<LANES>(cx, &lines[column..], stride)?;
            out[column..][..LANES].copy_from_slice(&sums);
        }
        Ok(())
    }

    /// The sums of the first `LANES` columns of `lines`, in which outputs lie `stride` apart.
    #[inline(always)]
    fn sum<const LANES: usize>(
        self,
        cx: &Context,
        lines: &[C],
        stride: usize,
    ) -> Result<[C; LANES]> {
        if self.outputs.len() <= SHORT_SUM {
            return Ok(self.short_sum::<LANES>(lines, stride));
        }
        let mut totals = [0f64; LANES];
        for (outputs, weights) in self.outputs.chunks(SHORT_SUM).zip(self.weights.chunks(SHORT_SUM))
        {
            cx.stop.check()?;
            let sums = Terms { outputs, weights }.short_sum::<LANES>(lines, stride);
            for (total, sum) in totals.iter_mut().zip(&sums) {
                *total += sum.into_f64();
            }
        }
        Ok(totals.map(C::from_f64))
    }

    #[inline(always)]
    fn short_sum<const LANES: usize>(self, lines: &[C], stride: usize) -> [C; LANES] {
        let mut sums = [C::ZERO; LANES];
        for (output, weight) in self.outputs.iter().zip(self.weights) {
            let line = &lines[*output as usize * stride..][..LANES];
            for (sum, value) in sums.iter_mut().zip(line) {
                *sum = *sum + *weight * *value;
            }
        }
        sums
    }
}
