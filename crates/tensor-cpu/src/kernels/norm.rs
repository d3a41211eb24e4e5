//! Layer, RMS and group norm, and their gradients. Each normalises rows that lie one after another.

mod batch;

use parking_lot::Mutex;
use tensor_ir::{DType, Meta, NormOp, ReduceOp, Result};

pub use self::batch::{batch_norm, batch_norm_grad, batch_norm_train};
use super::rowwise::sum;
use super::{copy, elementwise, reduce};
use crate::context::{Context, SLICE};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// How a norm cuts its input into rows.
#[derive(Clone, Copy)]
pub struct Rows {
    /// After this many rows, the parameters start again.
    groups: usize,
    /// How many parameters a row has.
    channels: usize,
    /// How many elements share one.
    span: usize,
    /// Whether the mean is subtracted.
    is_centered: bool,
    eps: f64,
}

impl Rows {
    pub fn of_last_dim(op: NormOp, x: &[usize], eps: f64) -> Self {
        let is_centered = match op {
            NormOp::Layer => true,
            NormOp::Rms => false,
        };
        Self { groups: 1, channels: x[x.len() - 1], span: 1, is_centered, eps }
    }

    pub fn of_groups(groups: usize, x: &[usize], eps: f64) -> Self {
        let span = x[2..].iter().product();
        Self { groups, channels: x[1] / groups, span, is_centered: true, eps }
    }

    fn len(&self) -> usize {
        self.channels * self.span
    }

    /// The first parameter of row `number`.
    #[inline(always)]
    fn first_channel(&self, number: usize) -> usize {
        if self.groups == 1 { 0 } else { number % self.groups * self.channels }
    }

    /// The mean of `row`, and the reciprocal of its standard deviation.
    #[inline(always)]
    fn statistics<C: Real>(&self, cx: &Context, row: &[C]) -> Result<(C, C)> {
        let len = C::from_f64(row.len() as f64);
        let mean = if self.is_centered { sum(cx, row, |v| v)? / len } else { C::ZERO };
        let variance = sum(cx, row, move |v| (v - mean) * (v - mean))? / len;
        Ok((mean, (variance + C::from_f64(self.eps)).sqrt().recip()))
    }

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

/// The sum of `map` over the pairs of `a` and `b`, in short runs that vectorise.
#[inline(always)]
fn sum_pairs<C: Real>(cx: &Context, a: &[C], b: &[C], map: impl Fn(C, C) -> C) -> Result<f64> {
    const WIDTH: usize = 16;
    const TERMS: usize = 16;
    let (a_blocks, a_rest) = a.as_chunks::<WIDTH>();
    let (b_blocks, b_rest) = b.as_chunks::<WIDTH>();
    let mut totals = [0.0; WIDTH];
    for (a, b) in a_blocks.chunks(TERMS).zip(b_blocks.chunks(TERMS)) {
        cx.stop.check()?;
        let mut lanes = [C::ZERO; WIDTH];
        for (a, b) in a.iter().zip(b) {
            for i in 0..WIDTH {
                lanes[i] = lanes[i] + map(a[i], b[i]);
            }
        }
        for i in 0..WIDTH {
            totals[i] += lanes[i].into_f64();
        }
    }
    for (total, (a, b)) in totals.iter_mut().zip(a_rest.iter().zip(b_rest)) {
        *total += map(*a, *b).into_f64();
    }
    Ok(totals.iter().sum())
}

/// A vector of parameters in the compute type, side by side.
fn widened<C: Real>(cx: &Context, vector: &CpuTensor) -> Result<CpuTensor> {
    copy::contiguous(cx, &elementwise::cast(cx, vector, C::DTYPE)?)
}

/// The elements of what [`widened`] gave.
fn elements<C: Real>(vector: &CpuTensor) -> &[C] {
    &vector.storage()[vector.layout.offset..][..vector.dims()[0]]
}

/// The gradients of a norm whose input is empty.
fn empty_grad(cx: &Context, x: &CpuTensor, weight: &CpuTensor) -> Result<[CpuTensor; 3]> {
    let zeros = || cx.zeros(&Meta::new(weight.dims(), weight.dtype)?);
    Ok([cx.zeros(&Meta::new(x.dims(), x.dtype)?)?, zeros()?, zeros()?])
}

/// The two rows of `sums`, each as a vector.
fn both_rows(sums: &CpuTensor) -> [CpuTensor; 2] {
    [0, 1].map(|row| sums.view(sums.layout.slice(0, row, 1, 1).only(1..2)))
}

pub fn norm<C: Real>(
    cx: &Context,
    rows: Rows,
    x: &CpuTensor,
    weight: &CpuTensor,
    bias: Option<&CpuTensor>,
) -> Result<CpuTensor> {
    let weight = widened::<C>(cx, weight)?;
    let weight = elements::<C>(&weight);
    let bias = bias.map(|bias| widened::<C>(cx, bias)).transpose()?;
    let bias = bias.as_ref().map(elements::<C>);
    let source = x.reader();
    let len = rows.len();
    cx.rows::<C>(x.dims(), len, 3 * len, &|first, share| {
        for (number, row) in (first..).zip(share.chunks_mut(len)) {
            cx.slices(row, |start, part| source.read(number * len + start, part))?;
            let channel = rows.first_channel(number);
            cx.isa.vectorize(
                #[inline(always)]
                || {
                    let (mean, scale) = rows.statistics(cx, row)?;
                    rows.update(cx, row, &weight[channel..], move |v, w| (v - mean) * scale * w)?;
                    match bias {
                        Some(bias) => rows.update(cx, row, &bias[channel..], |v, bias| v + bias),
                        None => Ok(()),
                    }
                },
            )?;
        }
        Ok(())
    })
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
    let weight = widened::<C>(cx, weight)?;
    let weight = elements::<C>(&weight);
    let channels = weight.len();
    let len = rows.len();
    // With eight elements for each parameter, the sums of several tasks take less than the input.
    let share =
        numel.div_ceil(MAX_TASKS).max(TASK_ELEMENTS).max(8 * channels).next_multiple_of(len);
    let tasks = numel.div_ceil(share);
    let mut sums = cx.buffer(tasks * 2 * channels, DType::F64)?;
    let shares = of_input.as_mut::<C>().chunks_mut(share);
    let shares = Mutex::new(shares.zip(sums.as_mut::<f64>().chunks_mut(2 * channels)).enumerate());
    let x_reader = x.reader();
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
