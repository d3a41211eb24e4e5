//! Losses and their gradients.

use teletensor::{DType, Tensor};
use tensor_ir::Dims;

use super::{Table, output, outputs, take};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::promotion::{result_type, widened};
use crate::view::View;

pub const KERNELS: Table = &[
    ("nll_loss_forward nll_loss2d_forward", nll_loss),
    ("nll_loss_backward nll_loss2d_backward", nll_loss_backward),
    ("mse_loss", mse_loss),
    ("mse_loss_backward", mse_loss_backward),
];

const EACH: i64 = 0;
const MEAN: i64 = 1;
const SUM: i64 = 2;

/// The targets of a negative log-likelihood, with a dimension of size 1 where the classes are.
struct Targets {
    dim: usize,
    is_ignored: Tensor,
    classes: Tensor,
    /// Zero where a target is ignored.
    weights: Tensor,
}

impl Targets {
    fn new(x: &View, [target, weight, _, ignored]: &[Argument; 4]) -> Outcome<Self> {
        let target = target.view()?;
        require(
            x.rank() > 0 && x.dtype.is_float() && matches!(target.dtype, DType::I64 | DType::U8),
        )?;
        let dim = usize::from(x.rank() > 1);
        let mut dims = Dims::from_slice(x.dims());
        let count = dims.remove(dim);
        require(target.dims() == &dims[..] || (x.rank() == 1 && target.dims() == [1]))?;
        dims.insert(dim, 1);
        let classes = target.reshaped(&dims)?.to_dtype(DType::I64)?;
        let is_ignored = classes.eq(ignored.int()?)?;
        let classes = classes.masked_fill(&is_ignored, 0)?;
        let weights = match weight.optional(Argument::tensor)? {
            Some(weight) => {
                require(weight.shape() == [count] && weight.dtype() == x.dtype)?;
                weight.upcast()?.index_select(0, &classes)?.masked_fill(&is_ignored, 0)?
            }
            None => is_ignored.logical_not()?.to_dtype(widened(x.dtype))?,
        };
        Ok(Self { dim, is_ignored, classes, weights })
    }
}

fn nll_loss(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, _, _, reduction] = take(arguments)?;
    let x = x.view()?;
    let Targets { dim, is_ignored, classes, weights } = Targets::new(x, take(&arguments[1..])?)?;
    let picked = x.tensor()?.gather(dim, &classes)?.upcast()?;
    let losses = picked.neg()?.mul(&weights)?.masked_fill(&is_ignored, 0)?;
    let total = weights.sum()?;
    let (loss, total) = match reduction.int()? {
        EACH if x.rank() > 1 => (losses.squeeze(dim)?, total.zeros_like()?),
        EACH | SUM => (losses.sum()?, total),
        MEAN => (losses.sum()?.div(&total)?, total),
        _ => return Err(DECLINED),
    };
    outputs(x, [loss.to_dtype(x.dtype)?, total.to_dtype(x.dtype)?])
}

fn nll_loss_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, _, _, reduction] = take(arguments)?;
    let x = x.view()?;
    let Targets { dim, is_ignored, classes, weights } = Targets::new(x, take(&arguments[2..])?)?;
    let gradient = gradient.tensor()?.upcast()?;
    let gradient = match reduction.int()? {
        EACH => gradient.reshape(classes.shape())?,
        // The forward op's total may have overflowed in half precision.
        MEAN => gradient.div(&weights.sum()?)?,
        _ => gradient,
    };
    let slopes = weights.mul(&gradient.neg()?)?.masked_fill(&is_ignored, 0)?.to_dtype(x.dtype)?;
    let mut found = Tensor::zeros(x.dims(), x.dtype, x.device())?;
    found.scatter_(dim, &classes, &slopes)?;
    output(x, found)
}

/// The error, in a dtype that is wide enough to sum, and the result's dtype.
fn error(x: &Argument, target: &Argument) -> Outcome<(Tensor, DType)> {
    let dtype = result_type(&[x, target])?;
    require(dtype.is_float())?;
    let wide = widened(dtype);
    Ok((x.tensor()?.to_dtype(wide)?.sub(&target.tensor()?.to_dtype(wide)?)?, dtype))
}

fn mse_loss(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, target, reduction] = take(arguments)?;
    let (error, dtype) = error(x, target)?;
    let squares = error.square()?;
    let loss = match reduction.int()? {
        EACH => squares,
        MEAN => squares.mean()?,
        SUM => squares.sum()?,
        _ => return Err(DECLINED),
    };
    output(x.view()?, loss.to_dtype(dtype)?)
}

fn mse_loss_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, target, reduction] = take(arguments)?;
    let (error, dtype) = error(x, target)?;
    let count = if reduction.int()? == MEAN { error.numel() } else { 1 };
    let scale = gradient.tensor()?.to_dtype(error.dtype())?.mul(2.0 / count as f64)?;
    output(x.view()?, error.mul(&scale)?.to_dtype(dtype)?)
}
