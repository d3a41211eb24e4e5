//! Losses.

use tensor_core::{DType, Error, Result, Tensor};

/// The mean cross-entropy of `logits`, `[..., classes]`, for the integer `targets`, `[...]`.
/// Targets that are `ignore_index` count for nothing, and if all are, the loss is NaN.
///
/// The softmax, its logarithm and the choice of the target have one gradient. So only one tensor
/// of the logits' size is kept, and the gradient is computed in it.
pub fn cross_entropy(
    logits: &Tensor,
    targets: &Tensor,
    ignore_index: Option<i64>,
) -> Result<Tensor> {
    if logits.shape().split_last().map(|(_, rows)| rows) != Some(targets.shape())
        || targets.dtype().is_float()
    {
        return Err(Error::invalid(format!(
            "cross_entropy: the targets {targets:?} are not one integer for each row of {logits:?}"
        )));
    }
    let dtype = logits.dtype();
    let targets = targets.to_dtype(DType::I64)?.unsqueeze(-1)?;
    let ignored = ignore_index.map_or_else(
        || Tensor::zeros(targets.shape(), DType::Bool, &targets.device()),
        |index| targets.eq(index),
    )?;
    let targets = targets.masked_fill(&ignored, 0)?;
    let log_probabilities = logits.detach().log_softmax(-1)?;
    let chosen = log_probabilities.gather(-1, &targets)?.masked_fill(&ignored, 0)?.upcast()?;
    let count = ignored.logical_not()?.to_dtype(chosen.dtype())?.sum()?;
    let loss = chosen.sum()?.div(&count)?.neg()?.to_dtype(dtype)?;

    let backward = move |gradients: Vec<Tensor>| {
        let share = gradients[0].clone().upcast()?.div(&count)?.to_dtype(dtype)?;
        let scale = share.masked_fill(&ignored, 0)?;
        let mut gradient = { log_probabilities }.exp()?;
        gradient.mul_(&scale)?;
        gradient.scatter_add_(-1, &targets, &scale.neg()?)?;
        Ok(vec![Some(gradient)])
    };
    Ok(Tensor::with_gradient(vec![loss], &[logits], backward).swap_remove(0))
}

/// The mean of the squared differences of two tensors of one shape.
pub fn mse_loss(x: &Tensor, target: &Tensor) -> Result<Tensor> {
    if x.shape() != target.shape() {
        return Err(Error::invalid(format!("mse_loss: {x:?} and {target:?} differ in shape")));
    }
    if x.dtype() != target.dtype() {
        return Err(Error::invalid(format!("mse_loss: {x:?} and {target:?} differ in dtype")));
    }
    x.clone().upcast()?.sub(&target.clone().upcast()?)?.square()?.mean()?.to_dtype(x.dtype())
}
