//! Losses that compare each element with its target.

use tensor_core::{Error, Result, Tensor};

use super::Reduction;

/// Unlike PyTorch's, it does not broadcast, nor does any loss here. It is the mean of the squared
/// differences.
pub fn mse_loss(x: &Tensor, target: &Tensor) -> Result<Tensor> {
    loss("mse_loss", x, target, Reduction::Mean, |x, target| x.sub(target)?.square())
}

/// The absolute differences of two tensors of one shape.
pub fn l1_loss(x: &Tensor, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
    loss("l1_loss", x, target, reduction, |x, target| x.sub(target)?.abs())
}

/// Half the squared difference up to a difference of `delta`, and a straight line from there.
pub fn huber_loss(x: &Tensor, target: &Tensor, delta: f64, reduction: Reduction) -> Result<Tensor> {
    loss("huber_loss", x, target, reduction, |x, target| huber(x, target, delta))
}

/// [`huber_loss`] divided by `beta`, so that its slope is 1. With a `beta` of 0 it is [`l1_loss`].
pub fn smooth_l1_loss(
    x: &Tensor,
    target: &Tensor,
    beta: f64,
    reduction: Reduction,
) -> Result<Tensor> {
    if beta == 0.0 {
        return l1_loss(x, target, reduction);
    }
    loss("smooth_l1_loss", x, target, reduction, |x, target| huber(x, target, beta)?.div(beta))
}

fn huber(x: &Tensor, target: &Tensor, threshold: f64) -> Result<Tensor> {
    if threshold.is_nan() || threshold <= 0.0 {
        return Err(Error::invalid(format!("the threshold {threshold} is not positive")));
    }
    let distance = x.sub(target)?.abs()?;
    let quadratic = distance.minimum(threshold)?;
    distance.sub(&quadratic.mul(0.5)?)?.mul(&quadratic)
}

/// The terms of the Kullback-Leibler divergence, `target * (log(target) - log_probabilities)`.
/// For PyTorch's `batchmean`, divide their sum by the batch size.
pub fn kl_div(log_probabilities: &Tensor, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
    loss("kl_div", log_probabilities, target, reduction, |log_probabilities, target| {
        let is_zero = target.eq(0)?;
        let log_ratio = target.masked_fill(&is_zero, 1)?.log()?.sub(log_probabilities)?;
        log_ratio.masked_fill(&is_zero, 0)?.mul(target)
    })
}

/// The cross-entropy of `probabilities` for a `target` from 0 to 1, times a `weight` that is
/// broadcast. Each logarithm is at least -100, as in PyTorch. A probability outside 0 to 1 gives NaN.
pub fn binary_cross_entropy(
    probabilities: &Tensor,
    target: &Tensor,
    weight: Option<&Tensor>,
    reduction: Reduction,
) -> Result<Tensor> {
    loss("binary_cross_entropy", probabilities, target, reduction, |probabilities, target| {
        let p = probabilities.detach();
        let t = target.detach();
        let log_p = p.log()?.maximum(-100)?;
        let log_not_p = p.neg()?.log1p()?.maximum(-100)?;
        let losses = t.sub(1)?.mul(&log_not_p)?.sub(&t.mul(&log_p)?)?;

        // Through the clamped logarithms, a prediction of exactly 0 or 1 would have a NaN gradient.
        let backward = move |gradients: Vec<Tensor>| {
            let variance = (1.0 - &p)?.mul(&p)?.maximum(1e-12)?;
            let of_probabilities = p.sub(&t)?.div(&variance)?.mul(&gradients[0])?;
            let of_target = log_not_p.sub(&log_p)?.mul(&gradients[0])?;
            Ok(vec![Some(of_probabilities), Some(of_target)])
        };
        let mut losses = Tensor::with_gradient(vec![losses], &[probabilities, target], backward);
        weighted(losses.swap_remove(0), weight)
    })
}

/// [`binary_cross_entropy`] of the sigmoid of `logits`, exact however large they are. `pos_weight`
/// is broadcast too, and scales only the loss of positive targets.
pub fn binary_cross_entropy_with_logits(
    logits: &Tensor,
    target: &Tensor,
    weight: Option<&Tensor>,
    pos_weight: Option<&Tensor>,
    reduction: Reduction,
) -> Result<Tensor> {
    loss("binary_cross_entropy_with_logits", logits, target, reduction, |logits, target| {
        let positive = weighted(target.mul(&logits.log_sigmoid()?)?, pos_weight)?;
        let losses = target.sub(1)?.mul(&logits.neg()?.log_sigmoid()?)?.sub(&positive)?;
        weighted(losses, weight)
    })
}

fn weighted(losses: Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
    match weight {
        // Unlike `mul`'s own broadcast, `expand` refuses a weight that would add elements.
        Some(weight) => losses.mul(&weight.clone().upcast()?.expand(losses.shape())?),
        None => Ok(losses),
    }
}

/// Reduces the `losses` of `x` and `target`. They are never broadcast: a column against a row is a
/// common mistake, and would give a loss that looks right.
fn loss(
    name: &str,
    x: &Tensor,
    target: &Tensor,
    reduction: Reduction,
    losses: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if x.shape() != target.shape() {
        return Err(Error::invalid(format!("{name}: {x:?} and {target:?} differ in shape")));
    }
    if x.dtype() != target.dtype() {
        return Err(Error::invalid(format!("{name}: {x:?} and {target:?} differ in dtype")));
    }
    if !x.dtype().is_float() {
        return Err(Error::invalid(format!("{name}: {x:?} is not of floats; use to_dtype")));
    }
    let losses = losses(&x.clone().upcast()?, &target.clone().upcast()?);
    reduction.apply(losses.map_err(|e| e.context(name))?)?.to_dtype(x.dtype())
}
