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
    let (targets, counted) =
        (targets.masked_fill(&ignored, 0)?, ignored.logical_not()?.to_dtype(DType::F32)?);
    let shares = counted.div(&counted.sum()?)?.to_dtype(dtype)?;
    let logarithms = logits.detach().log_softmax(-1)?;
    let loss =
        logarithms.gather(-1, &targets)?.masked_fill(&ignored, 0)?.mul(&shares)?.sum()?.neg()?;

    let backward = move |gradients: Vec<Tensor>| {
        let scale = shares.masked_fill(&ignored, 0)?.mul(&gradients[0])?;
        let mut chances = { logarithms }.exp()?;
        chances.mul_(&scale)?;
        chances.scatter_add_(-1, &targets, &scale.neg()?)?;
        Ok(vec![Some(chances)])
    };
    Ok(Tensor::with_gradient(vec![loss], &[logits], backward).swap_remove(0))
}

/// The mean of the squared differences of two tensors of one shape.
pub fn mse_loss(x: &Tensor, target: &Tensor) -> Result<Tensor> {
    if x.shape() != target.shape() {
        return Err(Error::invalid(format!("mse_loss: {x:?} and {target:?} differ in shape")));
    }
    x.sub(target)?.square()?.mean()
}
