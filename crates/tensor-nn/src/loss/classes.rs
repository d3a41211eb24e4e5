//! Losses for a choice among classes, which are the last dimension.

use tensor_core::{DType, Error, Result, Tensor};

use super::Reduction;

/// Unlike PyTorch's, it takes the classes last, and ignores no target by default.
///
/// It is the mean cross-entropy of `logits`, `[..., classes]`, for the integer `targets`, `[...]`.
/// Targets that are `ignore_index` count for nothing, and if all are, the loss is NaN.
///
/// Its gradient is fused, so it keeps only one tensor of the logits' size.
pub fn cross_entropy(
    logits: &Tensor,
    targets: &Tensor,
    ignore_index: Option<i64>,
) -> Result<Tensor> {
    let dtype = logits.dtype();
    let (targets, ignored) = class_indices("cross_entropy", logits, targets, ignore_index)?;
    let log_probabilities = logits.detach().log_softmax(-1)?;
    let chosen = log_probabilities.gather(-1, &targets)?.masked_fill(&ignored, 0)?.upcast()?;
    let count = ignored.logical_not()?.to_dtype(chosen.dtype())?.sum()?;
    let loss = chosen.sum()?.div(&count)?.neg()?.to_dtype(dtype)?;

    let backward = move |gradients: Vec<Tensor>| {
        let per_row = gradients[0].clone().upcast()?.div(&count)?.to_dtype(dtype)?;
        let scale = per_row.masked_fill(&ignored, 0)?;
        // The block drops the handle, so that the gradient is computed in its buffer.
        let mut gradient = { log_probabilities }.exp()?;
        gradient.mul_(&scale)?;
        gradient.scatter_add_(-1, &targets, &scale.neg()?)?;
        Ok(vec![Some(gradient)])
    };
    Ok(Tensor::with_gradient(vec![loss], &[logits], backward).swap_remove(0))
}

/// The options of [`cross_entropy_with`] and [`nll_loss`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CrossEntropyOptions<'a> {
    ignore_index: Option<i64>,
    label_smoothing: f64,
    weight: Option<&'a Tensor>,
    reduction: Reduction,
}

impl<'a> CrossEntropyOptions<'a> {
    /// Unlike PyTorch's, it is none by default, and not -100. Such targets count for nothing.
    pub fn ignore_index(self, index: i64) -> Self {
        Self { ignore_index: Some(index), ..self }
    }

    /// The part of each target, from 0 to 1, that is spread evenly over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// A weight for each class. A mean over integer targets divides by the sum of their weights.
    pub fn weight(self, weight: &'a Tensor) -> Self {
        Self { weight: Some(weight), ..self }
    }

    /// The default is the mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

/// [`cross_entropy`] with label smoothing, class weights or another reduction. `targets` may also be
/// probabilities, in the shape of `logits`.
pub fn cross_entropy_with(
    logits: &Tensor,
    targets: &Tensor,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    let log_probabilities = logits.clone().upcast()?.log_softmax(-1)?;
    negative_log_likelihood("cross_entropy", &log_probabilities, targets, options)?
        .to_dtype(logits.dtype())
}

/// Unlike PyTorch's, it takes the classes last. It is [`cross_entropy_with`] after the `log_softmax`.
pub fn nll_loss(
    log_probabilities: &Tensor,
    targets: &Tensor,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    negative_log_likelihood("nll_loss", &log_probabilities.clone().upcast()?, targets, options)?
        .to_dtype(log_probabilities.dtype())
}

fn negative_log_likelihood(
    name: &str,
    log_probabilities: &Tensor,
    targets: &Tensor,
    options: CrossEntropyOptions,
) -> Result<Tensor> {
    let CrossEntropyOptions { ignore_index, label_smoothing, weight, reduction } = options;
    let invalid = |why: String| Err(Error::invalid(format!("{name}: {why}")));
    let classes = log_probabilities.size(-1)?;
    if !(0.0..=1.0).contains(&label_smoothing) {
        return invalid(format!("the label smoothing {label_smoothing} is not from 0 to 1"));
    }
    let weight = match weight {
        Some(weight) if weight.shape() != [classes] => {
            return invalid(format!("the weight {weight:?} is not [{classes}]"));
        }
        Some(weight) => weight.clone().upcast()?,
        None => Tensor::ones([classes], log_probabilities.dtype(), &log_probabilities.device())?,
    };
    let class_losses = log_probabilities.mul(&weight.neg()?)?;
    let smoothed = |losses: Tensor| {
        // Without smoothing, a class whose logit is masked to -inf must not make the loss NaN.
        if label_smoothing == 0.0 {
            return Ok(losses);
        }
        let uniform = class_losses.mean_dim(-1, true)?;
        losses.mul(1.0 - label_smoothing)?.add(&uniform.mul(label_smoothing)?)
    };

    if targets.dtype().is_float() && targets.shape() == log_probabilities.shape() {
        if ignore_index.is_some() {
            return invalid("targets that are probabilities take no ignore_index".to_owned());
        }
        let losses = class_losses.mul(&targets.clone().upcast()?)?.sum_dim(-1, true)?;
        return reduction.apply(smoothed(losses)?.squeeze(-1)?);
    }
    let (targets, ignored) = class_indices(name, log_probabilities, targets, ignore_index)?;
    let losses = smoothed(class_losses.gather(-1, &targets)?)?.masked_fill(&ignored, 0)?;
    if reduction == Reduction::Mean {
        let total_weight = weight.index_select(0, &targets)?.masked_fill(&ignored, 0)?.sum()?;
        return losses.sum()?.div(&total_weight);
    }
    reduction.apply(losses.squeeze(-1)?)
}

/// The targets as `[..., 1]` with 0 for those that are ignored, and where those are.
fn class_indices(
    name: &str,
    logits: &Tensor,
    targets: &Tensor,
    ignore_index: Option<i64>,
) -> Result<(Tensor, Tensor)> {
    let rows = logits.shape().split_last().map(|(_, rows)| rows);
    if rows != Some(targets.shape()) || targets.dtype().is_float() {
        return Err(Error::invalid(format!(
            "{name}: the targets {targets:?} are not one integer for each row of {logits:?}"
        )));
    }
    let targets = targets.to_dtype(DType::I64)?.unsqueeze(-1)?;
    let ignored = match ignore_index {
        Some(index) => targets.eq(index)?,
        None => Tensor::zeros(targets.shape(), DType::Bool, &targets.device())?,
    };
    Ok((targets.masked_fill(&ignored, 0)?, ignored))
}
