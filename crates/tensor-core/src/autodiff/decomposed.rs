//! The gradient of an op that has no rule of its own: the backward pass records the op's
//! decomposition, and differentiates that. So the op keeps only its inputs.

use tensor_ir::Op;

use super::graph::{Backward, Gradients};
use super::mode::with_recording;
use crate::{Result, Tensor, ops};

pub fn rule(op: &Op, inputs: &[&Tensor]) -> Backward {
    let op = op.clone();
    let wanted: Vec<_> = inputs.iter().map(|input| input.requires_grad()).collect();
    let kept: Vec<_> = inputs.iter().map(|input| input.detach()).collect();
    Box::new(move |mut given: Gradients| match given.pop().flatten() {
        Some(gradient) => pullback(&op, &kept, &wanted, &gradient),
        None => Ok(kept.iter().map(|_| None).collect()),
    })
}

/// From the `gradient` of `op`'s first output, that of each input which is `wanted`, at least as
/// `f32`.
pub fn pullback(
    op: &Op,
    inputs: &[Tensor],
    wanted: &[bool],
    gradient: &Tensor,
) -> Result<Gradients> {
    let leaf = |(place, input): (usize, &Tensor)| {
        let wide = input.detach().upcast()?;
        if wanted.get(place) == Some(&true) { wide.require_grad() } else { Ok(wide) }
    };
    let leaves = inputs.iter().enumerate().map(leaf).collect::<Result<Vec<_>>>()?;
    let out = with_recording(true, || ops::decomposed(op, &leaves))?.swap_remove(0);
    if out.requires_grad() {
        out.backward_with(&gradient.to_dtype(out.dtype())?)?;
    }
    let gradient_of = |(place, leaf): (usize, &Tensor)| match leaf.take_grad() {
        None if wanted.get(place) == Some(&true) => leaf.zeros_like().map(Some),
        found => Ok(found),
    };
    leaves.iter().enumerate().map(gradient_of).collect()
}
