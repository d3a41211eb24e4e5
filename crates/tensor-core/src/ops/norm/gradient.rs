//! The norms' backward passes.

use tensor_ir::Op;

use super::decompose::Norm;
use crate::autodiff::Backward;
use crate::{Result, Tensor};

pub fn gradient(
    op: &Op,
    inputs: &[&Tensor],
    _: &Tensor,
    others: &[Tensor],
) -> Result<Option<Backward>> {
    let backward_op = match *op {
        Op::Norm { op, eps } => Op::NormGrad { op, eps },
        Op::GroupNorm { groups, eps } => Op::GroupNormGrad { groups, eps },
        Op::BatchNorm { eps } => Op::BatchNormGrad { eps, training: false },
        Op::BatchNormTrain { eps } => Op::BatchNormGrad { eps, training: true },
        _ => return Ok(None),
    };
    let needed: Vec<_> = inputs.iter().map(|input| input.requires_grad()).collect();
    // A batch norm's statistics are its last inputs or its other outputs.
    let statistics = inputs.iter().skip(3).copied().chain(others);
    let mut kept: Vec<_> =
        inputs[..2].iter().copied().chain(statistics).map(Tensor::detach).collect();
    Ok(Some(Box::new(move |mut given| {
        let Some(gradient) = given.pop().flatten() else {
            return Ok(needed.iter().map(|_| None).collect());
        };
        // The bias's gradient gets the weight's dtype, which may be the narrower.
        kept[1] = kept[1].clone().upcast()?;
        kept.push(gradient);
        let needs = |place: usize| needed.get(place) == Some(&true);
        let wanted = [needs(0), needs(1) || needs(4), needs(2) || needs(3)];
        let mut gradients = Vec::from(run(&backward_op, &kept, wanted)?);
        gradients.resize(needed.len(), None);
        if let Op::BatchNormGrad { eps, .. } = backward_op
            && (needs(3) || needs(4))
        {
            // The mean acts as a bias does, and the variance as a weight does.
            let variance = kept[3].clone().upcast()?.add(eps)?;
            if let Some(of_bias) = &gradients[2] {
                gradients[3] = Some(of_bias.mul(&kept[1])?.mul(&variance.rsqrt()?)?.neg()?);
            }
            if let Some(of_weight) = &gradients[1] {
                gradients[4] = Some(of_weight.mul(&kept[1])?.div(&variance)?.mul(-0.5)?);
            }
        }
        Ok(gradients.into())
    })))
}

/// The outputs of a gradient op. Without a kernel, those that are not `wanted` would each cost
/// passes over the input, and are left out.
fn run(op: &Op, inputs: &[Tensor], wanted: [bool; 3]) -> Result<[Option<Tensor>; 3]> {
    let x = &inputs[0];
    if !x.0.client().channel().info()?.capabilities().runs(op.spec(), x.dtype())
        && let Some(norm) = Norm::of(op, x.shape())
    {
        return norm.gradients(inputs, wanted);
    }
    Ok(x.apply_n(op.clone(), &Vec::from_iter(&inputs[1..]))?.map(Some))
}
