//! Batch norm's sums and gradient for pixels whose channels lie side by side.

use tensor_ir::{Layout, Meta, Result, Run};

use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context};
use crate::kernels::copy;
use crate::kernels::norm::both_rows;
use crate::kernels::reduce::columns::{Terms, block, column_sums};
use crate::kernels::reduce::lanes::{MIN_LANES, each_lane, from_lanes, lanes};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// Whether `x` is channels-last or `[rows, channels]`, with enough channels to fill a vector.
pub fn suits(x: &CpuTensor) -> bool {
    x.dims()[1] >= MIN_LANES && x.layout.move_dim(1, x.dims().len() - 1).is_contiguous()
}

/// The sums of each channel's deviations from its first value, and of their squares. From zero,
/// a large mean would cancel the digits of the variance.
struct Deviations<'a, C>(&'a [C]);

impl<C: Real> Terms<2> for Deviations<'_, C> {
    /// The rows are read twice, to sum around their own mean. Only `f64` moves that to the origin.
    #[inline(always)]
    fn sums<const N: usize>(&self, run: Run, column: usize) -> [[f64; N]; 2] {
        let mut sums = [C::ZERO; N];
        for row in 0..run.len {
            let values = block::<C, N>(self.0, run, row);
            each_lane::<N>(|i| sums[i] = sums[i] + values[i]);
        }
        let count = run.len as f64;
        let per_row = C::from_f64(count).recip();
        let mean: [C; N] = from_lanes(|i| sums[i] * per_row);
        let mut residues = [C::ZERO; N];
        let mut squares = [C::ZERO; N];
        for row in 0..run.len {
            let values = lanes::<C, N>(self.0, run.offset + row * run.stride);
            each_lane::<N>(|i| {
                let deviation = values[i] - mean[i];
                residues[i] = residues[i] + deviation;
                squares[i] = squares[i] + deviation * deviation;
            });
        }
        let origin = lanes::<C, N>(self.0, column);
        let shift: [f64; N] = from_lanes(|i| mean[i].into_f64() - origin[i].into_f64());
        let totals: [f64; N] = from_lanes(|i| count * shift[i] + residues[i].into_f64());
        let moved = |i: usize| shift[i] * (totals[i] + residues[i].into_f64());
        [totals, from_lanes(|i| squares[i].into_f64() + moved(i))]
    }
}

pub fn statistics<C: Real>(cx: &Context, x: &CpuTensor) -> Result<[CpuTensor; 2]> {
    let channels = x.dims()[1];
    let rows = x.layout.numel() / channels;
    let x = copy::channels_last(cx, x, C::DTYPE)?;
    let values = x.elements::<C>();
    let sums = column_sums(cx, &Layout::packed(&[rows, channels]), &Deviations(values))?;
    let (totals, squares) = sums.elements::<f64>().split_at(channels);
    let per_row = 1.0 / rows as f64;
    let vector = |value: &(dyn Fn(usize) -> f64 + Sync)| {
        cx.rows::<C>(&[channels], 1, 4, &|first, share| {
            (first..).zip(share).for_each(|(channel, to)| *to = C::from_f64(value(channel)));
            Ok(())
        })
    };
    Ok([
        vector(&|c| values[c].into_f64() + totals[c] * per_row)?,
        vector(&|c| ((squares[c] - totals[c] * per_row * totals[c]) * per_row).larger(0.0))?,
    ])
}

/// The sums of the output's gradient times the input's deviations, and of that gradient alone.
struct Gradients<'a, C> {
    values: &'a [C],
    given: &'a [C],
    mean: &'a [C],
}

impl<C: Real> Terms<2> for Gradients<'_, C> {
    #[inline(always)]
    fn sums<const N: usize>(&self, run: Run, column: usize) -> [[f64; N]; 2] {
        let mean = lanes::<C, N>(self.mean, column);
        let mut of_weight = [C::ZERO; N];
        let mut of_bias = [C::ZERO; N];
        for row in 0..run.len {
            let values = block::<C, N>(self.values, run, row);
            let given = block::<C, N>(self.given, run, row);
            each_lane::<N>(|i| {
                of_weight[i] = of_weight[i] + (values[i] - mean[i]) * given[i];
                of_bias[i] = of_bias[i] + given[i];
            });
        }
        [from_lanes(|i| of_weight[i].into_f64()), from_lanes(|i| of_bias[i].into_f64())]
    }
}

pub fn gradients<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    [weight, mean, scale]: [&[C]; 3],
    gradient: &mut CpuTensor,
    training: bool,
) -> Result<[CpuTensor; 3]> {
    let channels = weight.len();
    let rows = x.layout.numel() / channels;
    let x = copy::channels_last(cx, x, C::DTYPE)?;
    let values = x.elements::<C>();
    // The old handle would keep the buffer from being exclusive.
    *gradient = copy::channels_last(cx, gradient, C::DTYPE)?;

    let terms = Gradients { values, given: gradient.elements(), mean };
    let sums = column_sums(cx, &Layout::packed(&[rows, channels]), &terms)?;
    let sums = sums.elements::<f64>();
    let sums = cx.rows::<f64>(&[2, channels], 1, 1, &|first, share| {
        for (place, to) in (first..).zip(share) {
            *to = sums[place] * scale.get(place).map_or(1.0, |scale| scale.into_f64());
        }
        Ok(())
    })?;
    let (of_weight, of_bias) = sums.elements::<f64>().split_at(channels);

    // With each vector repeated for a block's length, a block is one loop wherever its pixels end.
    let len = (channels + BLOCK.min(values.len())).next_multiple_of(16);
    let per_row = 1.0 / rows as f64;
    let vectors = cx.rows::<C>(&[4, len], 4 * len, len, &|_, vectors| {
        for c in 0..channels {
            cx.stop.check()?;
            vectors[c] = scale[c] * weight[c];
            vectors[len + c] = C::from_f64(of_bias[c] * per_row);
            vectors[2 * len + c] = C::from_f64(of_weight[c] * per_row) * scale[c];
            vectors[3 * len + c] = mean[c];
        }
        for vector in vectors.chunks_mut(len) {
            for start in (channels..len).step_by(channels) {
                vector.copy_within(..channels.min(len - start), start);
            }
        }
        Ok(())
    })?;
    let vectors = vectors.elements::<C>();
    let inputs = |start: usize| {
        let vector = |index: usize| &vectors[index * len + start % channels..];
        [&values[start..], vector(0), vector(1), vector(2), vector(3)]
    };
    let made = if let Some(bytes) = gradient.exclusive() {
        cx.blocks::<C>(bytes, C::DTYPE, true, 2, &|start, block, _| {
            of_input(cx, block.iter_mut().map(|g| (*g, g)), inputs(start), training);
            Ok(())
        })?;
        gradient.clone()
    } else {
        let given = gradient.elements::<C>();
        cx.generate::<C>(&Meta::new(x.dims(), C::DTYPE)?, 2, &|start, block, _| {
            of_input(cx, given[start..].iter().copied().zip(block), inputs(start), training);
            Ok(())
        })?
    };
    let [of_weight, of_bias] = both_rows(&sums);
    Ok([made.channels_to_second(), of_weight, of_bias])
}

/// Each of `places` has the output's gradient, and where the input's goes.
fn of_input<'a, C: Real>(
    cx: &Context,
    places: impl Iterator<Item = (C, &'a mut C)>,
    [values, factor, shift, slope, mean]: [&[C]; 5],
    training: bool,
) {
    cx.isa.vectorize(
        #[inline(always)]
        move || {
            let places = places.zip(factor);
            if training {
                let inputs = values.iter().zip(mean).zip(shift.iter().zip(slope));
                for (((g, to), factor), ((v, mean), (shift, slope))) in places.zip(inputs) {
                    *to = (g - *shift - (*v - *mean) * *slope) * *factor;
                }
            } else {
                for ((g, to), factor) in places {
                    *to = g * *factor;
                }
            }
        },
    );
}
