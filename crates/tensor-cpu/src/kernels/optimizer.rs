//! Optimizer steps: one pass over a weight and its state, in place.

use bytemuck::cast_slice_mut;
use parking_lot::Mutex;
use tensor_ir::{AdamParams, Result, Run, SgdParams};

use super::copy;
use crate::compute_type;
use crate::context::{BLOCK, Context};
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The elements of one task.
const SHARE: usize = 16 * BLOCK;

/// Calls `update` with each block of `targets`, and with that of the gradient.
fn step<C: Real, const N: usize>(
    cx: &Context,
    mut targets: [&mut CpuTensor; N],
    gradient: &CpuTensor,
    update: impl Fn([&mut [C]; N], &[C]) + Sync,
) -> Result<[CpuTensor; N]> {
    let (dtype, len) = (gradient.dtype, gradient.layout.numel());
    let gradient = gradient.reader();
    let mut shares = Vec::with_capacity(N);
    for target in &mut targets {
        shares.push(copy::make_exclusive(cx, target)?.chunks_mut(SHARE * dtype.size()));
    }
    let next = Mutex::new((0, shares));
    cx.tasks(len.div_ceil(SHARE), len.saturating_mul(2 * N), &|_| {
        let (first, mut share) = {
            let (taken, shares) = &mut *next.lock();
            let share: [_; N] = std::array::from_fn(|i| shares[i].next().unwrap_or_default());
            (std::mem::replace(taken, *taken + SHARE), share)
        };
        let mut spare = Vec::new();
        let mut converted = [const { Vec::new() }; N];
        for start in (0..SHARE.min(len - first)).step_by(BLOCK) {
            let count = BLOCK.min(len - first - start);
            let gradient = gradient.slice(first + start, count, &mut spare);
            let bytes = start * dtype.size()..(start + count) * dtype.size();
            let blocks = share.each_mut().map(|it| &mut it[bytes.clone()]);
            if dtype == C::DTYPE {
                update(blocks.map(cast_slice_mut), gradient);
                continue;
            }
            for (values, block) in converted.iter_mut().zip(&blocks) {
                values.resize(count, C::ZERO);
                compute_type::load(dtype, block, Run { offset: 0, stride: 1, len: count }, values);
            }
            update(converted.each_mut().map(Vec::as_mut_slice), gradient);
            for (values, block) in converted.iter().zip(blocks) {
                compute_type::store(values, dtype, block);
            }
        }
        Ok(())
    })?;
    drop(next);
    Ok(targets.map(|target| target.clone()))
}

/// The gradient with `decay` of the weight in it. Without decay, an infinite weight leaves it be.
#[inline(always)]
fn decayed<C: Real>(gradient: C, weight: C, decay: C) -> C {
    if decay == C::ZERO { gradient } else { gradient + weight * decay }
}

pub fn sgd<C: Real>(
    cx: &Context,
    params: &SgdParams,
    weight: &mut CpuTensor,
    gradient: &CpuTensor,
) -> Result<[CpuTensor; 1]> {
    let [rate, decay] = [params.rate, params.weight_decay].map(C::from_f64);
    step::<C, 1>(cx, [weight], gradient, |[weights], gradients| {
        cx.isa.vectorize(
            #[inline(always)]
            move || {
                for (weight, &gradient) in weights.iter_mut().zip(gradients) {
                    *weight = *weight - decayed(gradient, *weight, decay) * rate;
                }
            },
        );
    })
}

pub fn sgd_with_momentum<C: Real>(
    cx: &Context,
    params: &SgdParams,
    targets: [&mut CpuTensor; 2],
    gradient: &CpuTensor,
) -> Result<[CpuTensor; 2]> {
    let [rate, decay] = [params.rate, params.weight_decay].map(C::from_f64);
    let [momentum, gain] = [params.momentum, 1.0 - params.dampening].map(C::from_f64);
    let nesterov = params.nesterov;
    step::<C, 2>(cx, targets, gradient, |[weights, velocities], gradients| {
        cx.isa.vectorize(
            #[inline(always)]
            move || {
                for ((weight, velocity), &g) in weights.iter_mut().zip(velocities).zip(gradients) {
                    let g = decayed(g, *weight, decay);
                    *velocity = *velocity * momentum + g * gain;
                    let direction = if nesterov { g + *velocity * momentum } else { *velocity };
                    *weight = *weight - direction * rate;
                }
            },
        );
    })
}

pub fn adam<C: Real>(
    cx: &Context,
    params: &AdamParams,
    targets: [&mut CpuTensor; 3],
    gradient: &CpuTensor,
) -> Result<[CpuTensor; 3]> {
    let [beta1, beta2] = [params.beta1, params.beta2].map(C::from_f64);
    let [gain1, gain2] = params.gains().map(C::from_f64);
    let [kept, decay] = params.decay().map(C::from_f64);
    let [rate, eps] = params.corrected().map(C::from_f64);
    step::<C, 3>(cx, targets, gradient, |[weights, firsts, seconds], gradients| {
        cx.isa.vectorize(
            #[inline(always)]
            move || {
                let moments = firsts.iter_mut().zip(seconds);
                let all = weights.iter_mut().zip(moments).zip(gradients);
                for ((weight, (first, second)), &g) in all {
                    let g = decayed(g, *weight, decay);
                    *first = *first * beta1 + g * gain1;
                    *second = *second * beta2 + g * g * gain2;
                    *weight = *weight * kept - rate / (second.sqrt() + eps) * *first;
                }
            },
        );
    })
}
