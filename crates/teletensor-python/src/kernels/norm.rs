//! Layer, RMS, group and batch norm, with their gradients.
//!
//! PyTorch's backward ops take the forward op's statistics, and ours take its `eps`. So the
//! statistics are computed only if something reads them, and carry the `eps` with them.

use teletensor::{DType, Result, Tensor};
use tensor_ir::{Dims, NormOp, Op};

use super::{Table, output, outputs, take};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::promotion::widened;
use crate::view::{View, row_major};

pub const KERNELS: Table = &[
    ("native_layer_norm", layer_norm),
    ("native_layer_norm_backward", layer_norm_backward),
    ("_fused_rms_norm", rms_norm),
    ("_fused_rms_norm_backward", rms_norm_backward),
    ("native_group_norm", group_norm),
    ("native_group_norm_backward", group_norm_backward),
    ("native_batch_norm _native_batch_norm_legit", batch_norm),
    ("native_batch_norm_backward", batch_norm_backward),
];

/// A weight or a bias of `dims` in one dimension, or else `missing` for each feature.
fn parameter(given: &Argument, dims: &[usize], missing: i64, x: &View) -> Outcome<Tensor> {
    let len = dims.iter().product();
    match given.optional(Argument::view)? {
        Some(view) => require(view.dims() == dims).and_then(|()| Ok(view.reshaped(&[len])?)),
        None => Ok(Tensor::full([len], missing, x.dtype, x.device())?),
    }
}

/// `x` with the dimensions of `normalized` as its last one.
fn features_last(x: &View, normalized: &[usize]) -> Outcome<Tensor> {
    require(!normalized.is_empty() && x.dims().ends_with(normalized))?;
    let mut dims = Dims::from_slice(&x.dims()[..x.rank() - normalized.len()]);
    dims.push(normalized.iter().product());
    Ok(x.reshaped(&dims)?)
}

fn shaped(like: &View, dims: &[usize], value: Tensor) -> Outcome<Argument> {
    View::holding(like.session(), value, row_major(dims)).map(Argument::Tensor)
}

/// The mean and the reciprocal deviation of `value`, cut into as many rows as `dims` has elements.
fn statistics(
    x: &View,
    value: &Tensor,
    dims: &[usize],
    eps: f64,
    op: NormOp,
) -> Outcome<[Argument; 2]> {
    let count: usize = dims.iter().product();
    let shape = [count, value.numel().checked_div(count).unwrap_or(0)];
    let deferred = |compute: fn(Tensor, f64) -> Result<Tensor>| {
        let value = value.clone();
        x.deferred(dims, widened(x.dtype), move || compute(value.reshape(shape)?.upcast()?, eps))
    };
    let mean = deferred(|rows, _| rows.mean_dim(1, false))?;
    let scale = deferred(match op {
        NormOp::Layer => |rows, eps| rows.var_dim(1, 0, false)?.add(eps)?.rsqrt(),
        NormOp::Rms => |rows, eps| rows.square()?.mean_dim(1, false)?.add(eps)?.rsqrt(),
    })?;
    scale.storage.norm_eps.get_or_init(|| eps);
    Ok([mean, scale].map(Argument::Tensor))
}

fn eps_of(scale: &Argument) -> Outcome<f64> {
    scale.view()?.storage.norm_eps.get().copied().ok_or(DECLINED)
}

/// The result, the mean and the reciprocal deviation.
fn row_norm(
    op: NormOp,
    [x, normalized, weight]: &[Argument; 3],
    bias: &Argument,
    eps: f64,
) -> Outcome<[Argument; 3]> {
    let x = x.view()?;
    let normalized = normalized.sizes()?;
    let value = features_last(x, &normalized)?;
    let weight = parameter(weight, &normalized, 1, x)?;
    let bias = bias.optional(|bias| parameter(bias, &normalized, 0, x))?;
    let y =
        value.apply(Op::Norm { op, eps }, &Vec::from_iter([&weight].into_iter().chain(&bias)))?;
    let mut dims = Dims::from_slice(x.dims());
    dims[x.rank() - normalized.len()..].fill(1);
    let [mean, scale] = statistics(x, &value, &dims, eps, op)?;
    Ok([shaped(x, x.dims(), y)?, mean, scale])
}

fn layer_norm(arguments: &[Argument]) -> Outcome<Argument> {
    let [.., bias, eps] = take::<5>(arguments)?;
    Ok(Argument::List(row_norm(NormOp::Layer, take(arguments)?, bias, eps.float()?)?.into()))
}

fn rms_norm(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, .., eps] = take::<4>(arguments)?;
    let usual = if x.view()?.dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let eps = eps.optional(Argument::float)?.unwrap_or(usual);
    let [y, _, scale] = row_norm(NormOp::Rms, take(arguments)?, &Argument::None, eps)?;
    Ok(Argument::List(vec![y, scale]))
}

/// The `wanted` of `found`, as gradients of `x` and of parameters of `dims`.
fn wanted_gradients(
    x: &View,
    dims: &[usize],
    found: Vec<Tensor>,
    wanted: &[bool],
) -> Outcome<Argument> {
    let each = found.into_iter().zip([x.dims(), dims, dims]).zip(wanted);
    let each = each.map(
        |((value, dims), wanted)| if *wanted { shaped(x, dims, value) } else { Ok(Argument::None) },
    );
    each.collect::<Outcome<_>>().map(Argument::List)
}

fn row_norm_backward(
    op: NormOp,
    [gradient, x, normalized]: &[Argument; 3],
    scale: &Argument,
    weight: &Argument,
    wanted: &[bool],
) -> Outcome<Argument> {
    let x = x.view()?;
    let normalized = normalized.sizes()?;
    let op = Op::NormGrad { op, eps: eps_of(scale)? };
    let rest =
        [&parameter(weight, &normalized, 1, x)?, &features_last(gradient.view()?, &normalized)?];
    wanted_gradients(x, &normalized, features_last(x, &normalized)?.apply_many(op, &rest)?, wanted)
}

fn layer_norm_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [.., scale, weight, _, wanted] = take::<8>(arguments)?;
    row_norm_backward(NormOp::Layer, take(arguments)?, scale, weight, &wanted.mask::<3>()?)
}

fn rms_norm_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [.., scale, weight, wanted] = take::<6>(arguments)?;
    row_norm_backward(NormOp::Rms, take(arguments)?, scale, weight, &wanted.mask::<2>()?)
}

fn group_norm(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, weight, bias, batch, channels, _, groups, eps] = take(arguments)?;
    let x = x.view()?;
    let channels = [channels.size()?];
    let groups = groups.size()?;
    let eps = eps.float()?;
    let value = x.tensor()?;
    let rest = [&parameter(weight, &channels, 1, x)?, &parameter(bias, &channels, 0, x)?];
    let y = output(x, value.apply(Op::GroupNorm { groups, eps }, &rest)?)?;
    let [mean, scale] = statistics(x, &value, &[batch.size()?, groups], eps, NormOp::Layer)?;
    Ok(Argument::List(vec![y, mean, scale]))
}

fn group_norm_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, _, scale, weight, _, channels, _, groups, wanted] = take(arguments)?;
    let x = x.view()?;
    let channels = [channels.size()?];
    let op = Op::GroupNormGrad { groups: groups.size()?, eps: eps_of(scale)? };
    let rest = [&parameter(weight, &channels, 1, x)?, &gradient.tensor()?];
    wanted_gradients(x, &channels, x.tensor()?.apply_many(op, &rest)?, &wanted.mask::<3>()?)
}

fn batch_norm(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, weight, bias, running_mean, running_var, is_training, momentum, eps] = take(arguments)?;
    let x = x.view()?;
    let channels = x.dims().get(1..2).ok_or(DECLINED)?;
    let eps = eps.float()?;
    let weight = parameter(weight, channels, 1, x)?;
    let bias = parameter(bias, channels, 0, x)?;
    if !is_training.flag()? {
        let rest = [&weight, &bias, &running_mean.tensor()?, &running_var.tensor()?];
        let y = output(x, x.tensor()?.apply(Op::BatchNorm { eps }, &rest)?)?;
        let none =
            || View::empty(x.session(), widened(x.dtype), row_major(&[0])).map(Argument::Tensor);
        return Ok(Argument::List(vec![y, none()?, none()?]));
    }
    let (y, mean, variance) = x.tensor()?.batch_norm_train(Some(&weight), Some(&bias), eps)?;
    let momentum = momentum.float()?;
    let count = (x.numel() / channels[0].max(1)) as f64;
    let mut updates = Vec::new();
    for (running, new, gain) in
        [(running_mean, &mean, 1.0), (running_var, &variance, count / (count - 1.0))]
    {
        if let Some(running) = running.optional(Argument::view)? {
            require(running.dims() == channels)?;
            let kept = running.tensor()?.to_dtype(new.dtype())?.mul(1.0 - momentum)?;
            updates.push((running, kept.add(&new.mul(momentum * gain)?)?.to_dtype(running.dtype)?));
        }
    }
    let results = outputs(x, [y, mean, variance.add(eps)?.rsqrt()?])?;
    updates.into_iter().try_for_each(|(running, value)| running.write(value))?;
    Ok(results)
}

fn batch_norm_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, weight, running_mean, running_var, mean, scale, training, eps, wanted] =
        take(arguments)?;
    let x = x.view()?;
    let channels = x.dims().get(1..2).ok_or(DECLINED)?;
    let training = training.flag()?;
    let (mean, variance, eps) = if training {
        // This variance has its `eps` in it.
        (mean.tensor()?, scale.tensor()?.square()?.reciprocal()?, 0.0)
    } else {
        (running_mean.tensor()?, running_var.tensor()?, eps.float()?)
    };
    let rest = [&parameter(weight, channels, 1, x)?, &mean, &variance, &gradient.tensor()?];
    let found = x.tensor()?.apply_many(Op::BatchNormGrad { eps, training }, &rest)?;
    wanted_gradients(x, channels, found, &wanted.mask::<3>()?)
}
