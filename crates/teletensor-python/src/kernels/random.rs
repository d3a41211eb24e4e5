//! Random numbers from the session's own sequence.

use teletensor::{DType, Tensor};

use super::creation::options;
use super::{Table, output, outputs, take};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::promotion::widened;
use crate::view::{View, row_major};

pub const KERNELS: Table = &[
    ("uniform_", uniform),
    ("normal_", normal),
    ("bernoulli_.float", |a| {
        let x = a[0].view()?;
        output(x, happens(x, a[1].float()?)?.to_dtype(x.dtype)?)
    }),
    ("bernoulli_.Tensor", |a| {
        let x = a[0].view()?;
        output(x, a[1].tensor()?.expand(x.dims())?.bernoulli()?.to_dtype(x.dtype)?)
    }),
    ("random_", |a| integers(&a[0], 0, None)),
    ("random_.to", |a| integers(&a[0], 0, Some(a[1].int()?))),
    ("random_.from", |a| integers(&a[0], a[1].int()?, a[2].optional(Argument::int)?)),
    ("randperm", randperm),
    ("multinomial", multinomial),
    ("native_dropout", dropout),
    ("native_dropout_backward", |a| {
        let gradient = a[0].view()?;
        output(gradient, kept(gradient, &a[1].tensor()?, a[2].float()?)?)
    }),
];

fn uniform(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, low, high] = take(arguments)?;
    let x = x.view()?;
    let low = low.float()?;
    let high = high.float()?;
    require(low <= high && (high - low).is_finite())?;
    let unit = Tensor::rand(x.dims(), x.dtype, x.device())?;
    if (low, high) == (0.0, 1.0) {
        return output(x, unit);
    }
    let drawn = unit.upcast()?.mul(high - low)?.add(low)?.to_dtype(x.dtype)?;
    // Rounding may reach the end, which is excluded.
    output(x, drawn.masked_fill(&drawn.ge(&Tensor::full([], high, x.dtype, x.device())?)?, low)?)
}

fn normal(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, mean, std] = take(arguments)?;
    let x = x.view()?;
    let mean = mean.float()?;
    let std = std.float()?;
    require(std >= 0.0)?;
    let mut drawn = Tensor::randn(x.dims(), widened(x.dtype), x.device())?;
    if (mean, std) != (0.0, 1.0) {
        drawn = drawn.mul(std)?.add(mean)?;
    }
    output(x, drawn.to_dtype(x.dtype)?)
}

fn happens(x: &View, chance: f64) -> Outcome<Tensor> {
    require((0.0..=1.0).contains(&chance))?;
    Ok(Tensor::rand(x.dims(), DType::F32, x.device())?.lt(chance)?)
}

fn integers(x: &Argument, low: i64, high: Option<i64>) -> Outcome<Argument> {
    let x = x.view()?;
    let all = match x.dtype {
        DType::Bool => 2,
        DType::F64 => 1 << 53,
        DType::F32 => 1 << 24,
        DType::F16 => 1 << 11,
        DType::BF16 | DType::U8 => 1 << 8,
        DType::U32 => 1 << 32,
        DType::I64 => i64::MAX,
        signed => 1 << (8 * signed.size() - 1),
    };
    output(x, Tensor::randint(low, high.unwrap_or(all), x.dims(), x.dtype, x.device())?)
}

fn randperm(arguments: &[Argument]) -> Outcome<Argument> {
    let len = arguments[0].size()?;
    let (session, dtype) = options(&arguments[1..])?;
    let dtype = dtype.unwrap_or(DType::I64);
    require(matches!(dtype, DType::I64 | DType::F64) || len <= 128)?;
    let value = Tensor::randperm(len, &session.device)?.to_dtype(dtype)?;
    View::holding(&session, value, row_major(&[len])).map(Argument::Tensor)
}

fn multinomial(arguments: &[Argument]) -> Outcome<Argument> {
    let [weights, count, replacement] = take(arguments)?;
    let weights = weights.view()?;
    require(weights.rank() <= 2 && count.size()? > 0)?;
    let mut chances = weights.tensor()?;
    if count.size()? > 1 && !replacement.flag()? {
        // Once a row's positive weights are used up, PyTorch goes on with those that are zero.
        let chances_wide = chances.upcast()?;
        let is_left = chances_wide.eq(0)?.logical_and(&chances_wide.max_dim(-1, true)?.gt(0)?)?;
        chances = chances_wide.masked_fill(&is_left, f32::MIN_POSITIVE)?;
    }
    output(weights, chances.multinomial(count.size()?, replacement.flag()?)?)
}

fn dropout(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, chance, is_training] = take(arguments)?;
    let x = x.view()?;
    let dropped = match is_training.optional(Argument::flag)? {
        Some(false) => 0.0,
        _ => chance.float()?,
    };
    let mask = happens(x, 1.0 - dropped)?;
    let scale = if dropped == 1.0 { 0.0 } else { 1.0 / (1.0 - dropped) };
    outputs(x, [kept(x, &mask, scale)?, mask])
}

fn kept(x: &View, mask: &Tensor, scale: f64) -> Outcome<Tensor> {
    if !x.dtype.is_float() {
        return Err(DECLINED);
    }
    Ok(x.tensor()?.mul(&mask.to_dtype(x.dtype)?)?.mul(scale)?)
}
