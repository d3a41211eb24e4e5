//! Batch norm and its gradients: sums over each channel, and then a pass over the elements.

mod channels_last;

use std::ops::Range;

use tensor_ir::{Meta, Result};

use super::{both_rows, empty_grad, sum_pairs};
use crate::context::Context;
use crate::kernels::copy;
use crate::math::Real;
use crate::tensor::{CpuTensor, MAX_SPARE, Reader};

/// Reads `[batch, channels, ...]` one channel after another.
fn by_channel(x: &CpuTensor) -> Reader<'_> {
    x.reader_of(&x.layout.move_dim(1, 0))
}

/// How many elements each channel has.
fn channel_len(x: &CpuTensor) -> usize {
    x.layout.numel() / x.dims()[1]
}

/// `[2, channels]` of `f64`: two numbers that `sums` finds for each channel of `x`. Its buffer
/// holds them as pairs.
fn channel_sums(
    cx: &Context,
    x: &CpuTensor,
    sums: &(dyn Fn(usize) -> Result<[f64; 2]> + Sync),
) -> Result<CpuTensor> {
    let pairs = cx.rows::<f64>(&[x.dims()[1], 2], 2, 4 * channel_len(x), &|first, pairs| {
        for (channel, pair) in (first..).zip(pairs.as_chunks_mut().0) {
            *pair = sums(channel)?;
        }
        Ok(())
    })?;
    Ok(pairs.view(pairs.layout.permute([1, 0])))
}

/// The first place and the length of each block of one channel, as [`by_channel`] reads it.
fn blocks(channel: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(MAX_SPARE).map(move |at| (channel * len + at, MAX_SPARE.min(len - at)))
}

/// The channel and the range of each run within `len` elements of `x` from place `start`.
#[inline(always)]
fn runs(x: &CpuTensor, start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    let channels = x.dims()[1];
    let span: usize = x.dims()[2..].iter().product();
    let mut channel = start / span % channels;
    let mut run = 0..len.min(span - start % span);
    std::iter::from_fn(move || {
        let current = (channel, run.clone());
        channel = if channel + 1 == channels { 0 } else { channel + 1 };
        run = run.end..len.min(run.end + span);
        (!current.1.is_empty()).then_some(current)
    })
}

/// The reciprocal of each channel's standard deviation.
fn scales<C: Real>(cx: &Context, variance: &CpuTensor, eps: f64) -> Result<CpuTensor> {
    let source = variance.reader();
    cx.generate::<C>(&Meta::new(variance.dims(), C::DTYPE)?, 4, &|start, block, _| {
        source.read(start, block);
        block.iter_mut().for_each(|value| *value = (*value + C::from_f64(eps)).sqrt().recip());
        Ok(())
    })
}

/// The packed vector that [`batch_norm`] multiplies each channel's deviations by.
pub fn factors<C: Real>(
    cx: &Context,
    weight: &CpuTensor,
    variance: &CpuTensor,
    eps: f64,
) -> Result<CpuTensor> {
    let [weights, variances] = [weight, variance].map(CpuTensor::reader);
    cx.generate::<C>(&Meta::new(weight.dims(), C::DTYPE)?, 4, &|start, block, spare| {
        variances.read(start, block);
        let weights = weights.slice(start, block.len(), spare);
        for (value, weight) in block.iter_mut().zip(weights) {
            *value = (*value + C::from_f64(eps)).sqrt().recip() * *weight;
        }
        Ok(())
    })
}

pub fn batch_norm<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    [weight, bias, mean, variance]: [&CpuTensor; 4],
    eps: f64,
) -> Result<CpuTensor> {
    let vectors = [
        factors::<C>(cx, weight, variance, eps)?,
        copy::widened::<C>(cx, bias)?,
        copy::widened::<C>(cx, mean)?,
    ];
    let [factor, bias, mean] = vectors.each_ref().map(CpuTensor::elements::<C>);
    let source = x.reader();
    cx.generate::<C>(&Meta::new(x.dims(), x.dtype)?, 2, &|start, block, _| {
        source.read(start, block);
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (channel, run) in runs(x, start, block.len()) {
                    let factor = factor[channel];
                    let mean = mean[channel];
                    let bias = bias[channel];
                    for value in &mut block[run] {
                        *value = (*value - mean) * factor + bias;
                    }
                }
            },
        );
        Ok(())
    })
}

pub fn batch_norm_train<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: &CpuTensor,
    eps: f64,
) -> Result<[CpuTensor; 3]> {
    // An expanded input whose output cannot fit is refused before its sums, and not hours later.
    cx.buffer(x.layout.numel(), x.dtype)?;
    let [mean, variance] = batch_statistics::<C>(cx, x)?;
    Ok([batch_norm::<C>(cx, x, [weight, bias, &mean, &variance], eps)?, mean, variance])
}

/// Each channel's mean and biased variance, as packed vectors of the compute type.
pub fn batch_statistics<C: Real>(cx: &Context, x: &CpuTensor) -> Result<[CpuTensor; 2]> {
    if channels_last::suits(x) {
        return channels_last::statistics::<C>(cx, x);
    }
    let x = &copy::channels_first(cx, x)?;
    let source = by_channel(x);
    let len = channel_len(x);
    let statistics = channel_sums(cx, x, &|channel| {
        let mut spare = Vec::new();
        cx.isa.vectorize(
            #[inline(always)]
            || {
                let mut total = 0.0;
                for (start, count) in blocks(channel, len) {
                    let values = source.slice::<C>(start, count, &mut spare);
                    total += sum_pairs(cx, values, values, |v, _| v)?;
                }
                let mean = C::from_f64(total / len as f64);
                let mut squares = 0.0;
                for (start, count) in blocks(channel, len) {
                    let values = source.slice::<C>(start, count, &mut spare);
                    squares += sum_pairs(cx, values, values, move |v, _| (v - mean) * (v - mean))?;
                }
                Ok([mean.into_f64(), squares / len as f64])
            },
        )
    })?;
    let [mean, variance] = both_rows(&statistics);
    Ok([copy::widened::<C>(cx, &mean)?, copy::widened::<C>(cx, &variance)?])
}

/// The input's gradient may take over `gradient`'s buffer.
pub fn batch_norm_grad<C: Real>(
    cx: &Context,
    x: &CpuTensor,
    [weight, mean, variance]: [&CpuTensor; 3],
    gradient: &mut CpuTensor,
    eps: f64,
    training: bool,
) -> Result<[CpuTensor; 3]> {
    if x.layout.numel() == 0 {
        return empty_grad(cx, x, weight);
    }
    let vectors = [
        copy::widened::<C>(cx, weight)?,
        copy::widened::<C>(cx, mean)?,
        scales::<C>(cx, variance, eps)?,
    ];
    let [weight, mean, scale] = vectors.each_ref().map(CpuTensor::elements::<C>);
    if channels_last::suits(x) || channels_last::suits(gradient) {
        return channels_last::gradients(cx, x, [weight, mean, scale], gradient, training);
    }
    let mut of_input = cx.buffer(x.layout.numel(), x.dtype)?;
    let x = &copy::channels_first(cx, x)?;
    let gradient = &copy::channels_first(cx, gradient)?;
    let len = channel_len(x);

    let [source, given] = [x, gradient].map(by_channel);
    let sums = channel_sums(cx, x, &|channel| {
        let [mut spare_values, mut spare_given] = [Vec::new(), Vec::new()];
        let mean = mean[channel];
        let mut of_weight = 0.0;
        let mut of_bias = 0.0;
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (start, count) in blocks(channel, len) {
                    let values = source.slice::<C>(start, count, &mut spare_values);
                    let given = given.slice::<C>(start, count, &mut spare_given);
                    of_weight += sum_pairs(cx, values, given, move |v, g| (v - mean) * g)?;
                    of_bias += sum_pairs(cx, given, given, |g, _| g)?;
                }
                Ok([of_weight * scale[channel].into_f64(), of_bias])
            },
        )
    })?;

    let pairs = sums.storage::<f64>().as_chunks::<2>().0;
    let [source, given] = [x, gradient].map(CpuTensor::reader);
    let per_element = 1.0 / len as f64;
    cx.blocks::<C>(of_input.bytes_mut(), x.dtype, false, 4, &|start, block, spare| {
        given.read(start, block);
        let values = if training { source.slice(start, block.len(), spare) } else { &[] };
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (channel, run) in runs(x, start, block.len()) {
                    let factor = scale[channel] * weight[channel];
                    if !training {
                        block[run].iter_mut().for_each(|g| *g = *g * factor);
                        continue;
                    }
                    let [slope, shift] = pairs[channel].map(|sum| C::from_f64(sum * per_element));
                    let slope = slope * scale[channel];
                    let mean = mean[channel];
                    for (g, v) in block[run.clone()].iter_mut().zip(&values[run]) {
                        *g = (*g - shift - (*v - mean) * slope) * factor;
                    }
                }
            },
        );
        Ok(())
    })?;
    let [of_weight, of_bias] = both_rows(&sums);
    Ok([CpuTensor::new(of_input, x.dims(), x.dtype), of_weight, of_bias])
}
