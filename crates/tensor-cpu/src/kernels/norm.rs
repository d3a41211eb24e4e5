//! Layer, RMS and group norm. Each normalises rows that lie one after another.

mod batch;
mod gradient;

use tensor_ir::{Meta, NormOp, Result};

pub use self::batch::{batch_norm, batch_norm_grad, batch_norm_train, batch_statistics, factors};
pub use self::gradient::norm_grad;
use super::copy;
use super::rowwise::sum;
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

    /// Fills `out` with `map` of each element of `row`, and of its own `weight` and `bias`.
    #[inline(always)]
    fn write<C: Real>(
        &self,
        cx: &Context,
        out: &mut [C],
        [row, weight, bias]: [&[C]; 3],
        map: impl Fn(C, C, C) -> C,
    ) -> Result<()> {
        if self.span == 1 {
            for start in (0..out.len()).step_by(SLICE) {
                cx.stop.check()?;
                let parameters = weight[start..].iter().zip(&bias[start..]);
                let values = &row[start..row.len().min(start + SLICE)];
                for ((to, v), (w, b)) in out[start..].iter_mut().zip(values).zip(parameters) {
                    *to = map(*v, *w, *b);
                }
            }
            return Ok(());
        }
        let spans = out.chunks_mut(self.span).zip(row.chunks(self.span));
        for ((out, values), (&w, &b)) in spans.zip(weight.iter().zip(bias)) {
            for (out, values) in out.chunks_mut(SLICE).zip(values.chunks(SLICE)) {
                cx.stop.check()?;
                for (to, v) in out.iter_mut().zip(values) {
                    *to = map(*v, w, b);
                }
            }
        }
        Ok(())
    }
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
    let weight = copy::widened::<C>(cx, weight)?;
    let weight = weight.elements::<C>();
    let bias = bias.map(|bias| copy::widened::<C>(cx, bias)).transpose()?;
    let bias = bias.as_ref().map(CpuTensor::elements::<C>);
    let x = copy::channels_first(cx, x)?;
    let is_direct = x.dtype == C::DTYPE && x.layout.is_contiguous();
    let source = x.reader();
    let len = rows.len();
    cx.rows::<C>(x.dims(), len, 3 * len, &|first, share| {
        let mut spare = if is_direct { None } else { Some(cx.buffer(len, C::DTYPE)?) };
        for (number, out) in (first..).zip(share.chunks_mut(len)) {
            let row: &[C] = match &mut spare {
                None => &x.storage()[x.layout.offset + number * len..][..len],
                Some(spare) => {
                    let row = spare.as_mut::<C>();
                    cx.slices(row, |start, part| source.read(number * len + start, part))?;
                    row
                }
            };
            let channel = rows.first_channel(number);
            let inputs = [row, &weight[channel..], &bias.unwrap_or(weight)[channel..]];
            cx.isa.vectorize(
                #[inline(always)]
                || {
                    let (mean, scale) = rows.statistics(cx, row)?;
                    match bias {
                        Some(_) => {
                            rows.write(cx, out, inputs, |v, w, b| (v - mean) * scale * w + b)
                        }
                        None => rows.write(cx, out, inputs, |v, w, _| (v - mean) * scale * w),
                    }
                },
            )?;
        }
        Ok(())
    })
}
