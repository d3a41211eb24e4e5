//! Each convolution as a matmul with the patches of an image.

use tensor_ir::{ConvParams, Meta, Op};

use crate::ops::Decomposed;
use crate::ops::patches::{Patches, last_two};
use crate::{Result, Tensor};

/// From an op's first two inputs and its output's shape, the output's elements.
type Form = fn(&ConvParams, &Tensor, &Tensor, &[usize]) -> Result<Tensor>;

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    let (params, form): (_, Form) = match op {
        Op::Conv2d { params } => (params, conv2d),
        Op::ConvTranspose2d { params, .. } => (params, conv_transpose2d),
        Op::Conv2dWeightGrad { params, .. } => (params, weight_grad),
        _ => return Ok(None),
    };
    let a = inputs[0].clone().upcast()?;
    let b = inputs[1].clone().upcast()?;
    let mut y = if a.numel() == 0 || b.numel() == 0 {
        Tensor::zeros(&*out.shape, a.dtype(), &a.device())?
    } else {
        form(params, &a, &b, &out.shape)?.reshape(&*out.shape)?
    };
    if let Some(bias) = inputs.get(2) {
        y.add_(&bias.clone().upcast()?.reshape([bias.numel(), 1, 1])?)?;
    }
    Ok(Some(vec![y]))
}

fn matmul(params: &ConvParams, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    a.apply(Op::Matmul { precision: params.precision }, &[b])
}

/// A weight as `[groups, filters, channels * taps]`, by the sizes of one group.
fn filters(params: &ConvParams, weight: &Tensor) -> Result<Tensor> {
    let all = weight.shape()[0];
    weight.reshape([params.groups, all / params.groups, weight.numel() / all])
}

/// Images as `[batch, groups, channels, places]`.
fn grouped(params: &ConvParams, x: &Tensor) -> Result<Tensor> {
    let shape = x.shape();
    x.reshape([shape[0], params.groups, shape[1] / params.groups, shape[2] * shape[3]])
}

/// The patches of `x` as `[batch, groups, channels * taps, places]`.
fn im2col(params: &ConvParams, x: &Tensor, weight_shape: &[usize]) -> Result<Tensor> {
    let patches = Patches::new(params, last_two(x.shape(), 1), last_two(weight_shape, 1), x)?;
    let rows = weight_shape[1..].iter().product();
    let shape = [x.shape()[0], params.groups, rows, patches.places()];
    patches.gather(&x.flatten(2, 3)?, 2)?.reshape(shape)
}

fn conv2d(params: &ConvParams, x: &Tensor, weight: &Tensor, _: &[usize]) -> Result<Tensor> {
    matmul(params, &filters(params, weight)?, &im2col(params, x, weight.shape())?)
}

fn conv_transpose2d(
    params: &ConvParams,
    x: &Tensor,
    weight: &Tensor,
    out: &[usize],
) -> Result<Tensor> {
    let patches = Patches::new(params, last_two(out, 1), last_two(weight.shape(), 1), x)?;
    let columns = matmul(params, &filters(params, weight)?.t()?, &grouped(params, x)?)?;
    patches.scatter(&columns.reshape([out[0], out[1], patches.taps(), patches.places()])?, 2)
}

fn weight_grad(
    params: &ConvParams,
    x: &Tensor,
    gradient: &Tensor,
    out: &[usize],
) -> Result<Tensor> {
    let columns = im2col(params, x, out)?;
    let gradient = grouped(params, gradient)?;
    // A matmul for each image has more to do in parallel, while its results are no larger than
    // the patches.
    if gradient.size(2)? <= gradient.size(3)? {
        return matmul(params, &gradient, &columns.t()?)?.sum_dim(0, false);
    }
    let side_by_side = |images: &Tensor| images.permute([1, 2, 0, 3])?.flatten(2, 3);
    matmul(params, &side_by_side(&gradient)?, &side_by_side(&columns)?.t()?)
}
