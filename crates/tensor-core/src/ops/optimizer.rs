//! Optimizer steps. They are never recorded.

use tensor_ir::{AdamParams, Meta, Op, SgdParams};

use super::Decomposed;
use crate::{DType, Result, Tensor, no_grad};

impl Tensor {
    /// A step of SGD on this weight and its velocity, in place. Without a velocity, `momentum`,
    /// `dampening` and `nesterov` have no effect.
    #[doc(hidden)]
    pub fn sgd_step_(
        &mut self,
        velocity: Option<&mut Self>,
        gradient: &Self,
        params: SgdParams,
    ) -> Result<()> {
        let op = Op::SgdStep { params };
        match velocity {
            Some(velocity) => step(op, [self, velocity], gradient, |[weight, velocity]| {
                sgd(&params, weight, Some(velocity), gradient)
            }),
            None => step(op, [self], gradient, |[weight]| sgd(&params, weight, None, gradient)),
        }
    }

    /// A step of Adam or AdamW on this weight and its two moments, in place.
    #[doc(hidden)]
    pub fn adam_step_(
        &mut self,
        [first, second]: [&mut Self; 2],
        gradient: &Self,
        params: AdamParams,
    ) -> Result<()> {
        let op = Op::AdamStep { params };
        step(op, [self, first, second], gradient, |targets| adam(&params, targets, gradient))
    }
}

/// Queues `op` on `targets`, or `decomposed` if the device has no kernel for it. Unlike the op's
/// decomposition, that owns them, so they keep their buffers and their ids.
fn step<const N: usize>(
    op: Op,
    targets: [&mut Tensor; N],
    gradient: &Tensor,
    decomposed: impl FnOnce([&mut Tensor; N]) -> Result<()>,
) -> Result<()> {
    let rest: Vec<_> = targets[1..].iter().map(|it| &**it).chain([gradient]).collect();
    // Half precision is rounded once, so it cannot be changed a little at a time.
    let is_wide = matches!(gradient.dtype(), DType::F32 | DType::F64);
    if is_wide && targets[0].is_decomposed(&op, &rest)? {
        return no_grad(|| decomposed(targets));
    }
    let client = targets[0].0.client().clone();
    client.update(op, targets.map(|it| &mut it.0), &[&gradient.0], super::decompose)
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    if !matches!(op, Op::SgdStep { .. } | Op::AdamStep { .. }) {
        return Ok(None);
    }
    let mut all = inputs.iter().cloned().map(Tensor::upcast).collect::<Result<Vec<_>>>()?;
    match (op, &mut all[..]) {
        (Op::SgdStep { params }, [weight, velocity @ .., gradient]) => {
            sgd(params, weight, velocity.first_mut(), gradient)?;
        }
        (Op::AdamStep { params }, [weight, first, second, gradient]) => {
            adam(params, [weight, first, second], gradient)?;
        }
        _ => return Ok(None),
    }
    all.pop();
    Ok(Some(all))
}

/// `gradient` with `decay` of `weight` in it.
fn decayed(gradient: &Tensor, weight: &Tensor, decay: f64) -> Result<Tensor> {
    if decay == 0.0 { Ok(gradient.clone()) } else { gradient + weight.mul(decay) }
}

/// Keeps `kept` of `average`, and adds `gain` of `x`.
fn accumulate(average: &mut Tensor, kept: f64, x: &Tensor, gain: f64) -> Result<()> {
    average.mul_(kept)?;
    if gain == 1.0 { average.add_(x) } else { average.add_(&x.mul(gain)?) }
}

fn sgd(
    params: &SgdParams,
    weight: &mut Tensor,
    velocity: Option<&mut Tensor>,
    gradient: &Tensor,
) -> Result<()> {
    let mut direction = decayed(gradient, weight, params.weight_decay)?;
    if let Some(velocity) = velocity {
        accumulate(velocity, params.momentum, &direction, 1.0 - params.dampening)?;
        if params.nesterov {
            direction.add_(&velocity.mul(params.momentum)?)?;
        } else {
            direction = velocity.clone();
        }
    }
    direction.mul_(params.rate)?;
    weight.sub_(&direction)
}

fn adam(
    params: &AdamParams,
    [weight, first, second]: [&mut Tensor; 3],
    gradient: &Tensor,
) -> Result<()> {
    let [kept, decay] = params.decay();
    let gradient = decayed(gradient, weight, decay)?;
    if kept != 1.0 {
        weight.mul_(kept)?;
    }
    let [gain1, gain2] = params.gains();
    accumulate(first, params.beta1, &gradient, gain1)?;
    accumulate(second, params.beta2, &gradient.square()?, gain2)?;

    let [rate, eps] = params.corrected();
    let mut divisor = second.sqrt()?;
    divisor.add_(eps)?;
    let mut change = (rate / divisor)?;
    change.mul_(&*first)?;
    weight.sub_(&change)
}
