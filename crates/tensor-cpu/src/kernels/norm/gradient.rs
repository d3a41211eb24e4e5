//! The gradients of layer, RMS and group norm.

use parking_lot::Mutex;
use tensor_ir::{DType, Meta, ReduceOp, Result};

use super::{Rows, both_rows, empty_grad, sum_pairs};
use crate::context::{Context, SLICE};
use crate::kernels::rowwise::sum;
use crate::kernels::{copy, reduce};
use crate::math::Real;
use crate::tensor::CpuTensor;

impl Rows {
    /// Replaces each element of `row` with `map` of it and of its own among `parameters`.
    #[inline(always)]
    fn update<C: Real>(
        &self,
        cx: &Context,
        row: &mut [C],
        parameters: &[C],
        map: impl Fn(C, C) -> C,
    ) -> Result<()> {
        if self.span == 1 {
            return update_pairs(cx, row, parameters, map);
        }
        for (values, &parameter) in row.chunks_mut(self.span).zip(parameters) {
            for part in values.chunks_mut(SLICE) {
                cx.stop.check()?;
                for value in part {
                    *value = map(*value, parameter);
                }
            }
        }
        Ok(())
    }
}

/// Replaces each of `values` with `map` of it and of the same place of `others`.
#[inline(always)]
fn update_pairs<C: Real>(
    cx: &Context,
    values: &mut [C],
    others: &[C],
    map: impl Fn(C, C) -> C,
) -> Result<()> {
    for (index, part) in values.chunks_mut(SLICE).enumerate() {
        cx.stop.check()?;
        for (value, other) in part.iter_mut().zip(&others[index * SLICE..]) {
            *value = map(*value, *other);
        }
    }
    Ok(())
}

/// Each task has some rows, and sums of its own for the gradients of the weight and the bias.
pub fn norm_grad<C: Real>(
    cx: &Context,
    rows: Rows,
    x: &CpuTensor,
    weight: &CpuTensor,
    gradient: &CpuTensor,
) -> Result<[CpuTensor; 3]> {
    /// The number of tasks does not follow that of the threads, so neither does the rounding.
    const MAX_TASKS: usize = 64;
    const TASK_ELEMENTS: usize = 16 << 10;

    let numel = x.layout.numel();
    if numel == 0 {
        return empty_grad(cx, x, weight);
    }
    let mut of_input = cx.buffer(numel, C::DTYPE)?;
    let weight = copy::widened::<C>(cx, weight)?;
    let weight = weight.elements::<C>();
    let channels = weight.len();
    let len = rows.len();
    // With eight elements for each parameter, the sums of several tasks take less than the input.
    let share =
        numel.div_ceil(MAX_TASKS).max(TASK_ELEMENTS).max(8 * channels).next_multiple_of(len);
    let tasks = numel.div_ceil(share);
    let mut sums = cx.buffer(tasks * 2 * channels, DType::F64)?;
    let shares = of_input.as_mut::<C>().chunks_mut(share);
    let shares = Mutex::new(shares.zip(sums.as_mut::<f64>().chunks_mut(2 * channels)).enumerate());
    let x = copy::channels_first(cx, x)?;
    let x_reader = x.reader();
    let gradient = copy::channels_first(cx, gradient)?;
    let gradient = gradient.reader();
    cx.tasks(tasks, 8 * numel, &|_| {
        let Some((index, (results, sums))) = shares.lock().next() else { return Ok(()) };
        cx.slices(sums, |_, part| part.fill(0.0))?;
        let (of_weight, of_bias) = sums.split_at_mut(channels);
        let mut given = cx.buffer(len, C::DTYPE)?;
        let given = given.as_mut::<C>();
        for (number, row) in (index * share / len..).zip(results.chunks_mut(len)) {
            cx.slices(row, |start, part| x_reader.read(number * len + start, part))?;
            cx.slices(given, |start, part| gradient.read(number * len + start, part))?;
            let channel = rows.first_channel(number);
            let sums = [&mut of_weight[channel..], &mut of_bias[channel..]];
            cx.isa.vectorize(
                #[inline(always)]
                || row_grad(cx, &rows, row, given, &weight[channel..], sums),
            )?;
        }
        Ok(())
    })?;
    let sums = CpuTensor::new(sums, &[tasks, 2 * channels], DType::F64);
    let totals = Meta::new(&[2, channels], DType::F64)?;
    let [of_weight, of_bias] =
        both_rows(&reduce::reduce::<f64>(cx, ReduceOp::Sum, &sums, 1, &totals)?);
    Ok([CpuTensor::new(of_input, x.dims(), C::DTYPE), of_weight, of_bias])
}

/// Replaces `row` of the input with its gradient, and adds to those of the weight and the bias.
/// `given` is the output's gradient, and is overwritten.
#[inline(always)]
fn row_grad<C: Real>(
    cx: &Context,
    rows: &Rows,
    row: &mut [C],
    given: &mut [C],
    weight: &[C],
    [of_weight, of_bias]: [&mut [f64]; 2],
) -> Result<()> {
    let (mean, scale) = rows.statistics(cx, row)?;
    update_pairs(cx, row, given, move |v, _| (v - mean) * scale)?;
    if rows.span == 1 {
        for (index, (row, given)) in row.chunks(SLICE).zip(given.chunks(SLICE)).enumerate() {
            cx.stop.check()?;
            let sums = of_weight[index * SLICE..].iter_mut().zip(&mut of_bias[index * SLICE..]);
            for ((of_weight, of_bias), (v, g)) in sums.zip(row.iter().zip(given)) {
                *of_weight += (*v * *g).into_f64();
                *of_bias += g.into_f64();
            }
        }
    } else {
        for (i, (row, given)) in row.chunks(rows.span).zip(given.chunks(rows.span)).enumerate() {
            of_weight[i] += sum_pairs(cx, row, given, |v, g| v * g)?;
            of_bias[i] += sum(cx, given, |g| g)?.into_f64();
        }
    }
    rows.update(cx, given, weight, |g, w| g * w)?;
    let len = C::from_f64(row.len() as f64);
    let slope = C::from_f64(sum_pairs(cx, row, given, |v, g| v * g)?) / len;
    let shift = if rows.is_centered { sum(cx, given, |g| g)? / len } else { C::ZERO };
    update_pairs(cx, row, given, move |v, g| (g - shift - v * slope) * scale)
}
