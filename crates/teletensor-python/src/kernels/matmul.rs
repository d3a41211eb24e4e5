//! Matmuls, and linear layers with their gradients.

use teletensor::Tensor;
use tensor_ir::Dims;

use super::{Table, output, outputs, take};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::view::View;

pub const KERNELS: Table = &[
    ("mm", |a| output(a[0].view()?, matmul(&a[0], &a[1], [2, 2])?)),
    ("bmm", |a| output(a[0].view()?, matmul(&a[0], &a[1], [3, 3])?)),
    ("mv", |a| output(a[0].view()?, matmul(&a[0], &a[1], [2, 1])?)),
    ("dot vdot", |a| output(a[0].view()?, matmul(&a[0], &a[1], [1, 1])?)),
    ("addmm addmm_", |a| add_matmul(a, [2, 2])),
    ("baddbmm baddbmm_", |a| add_matmul(a, [3, 3])),
    ("addmv addmv_", |a| add_matmul(a, [2, 1])),
    ("linear", linear),
    ("linear_backward", linear_backward),
];

fn matmul(a: &Argument, b: &Argument, ranks: [usize; 2]) -> Outcome<Tensor> {
    let a = a.view()?;
    let b = b.view()?;
    require([a.rank(), b.rank()] == ranks && a.dtype == b.dtype)?;
    require(a.rank() < 3 || a.dims()[0] == b.dims()[0])?;
    if b.rank() > 1 {
        return Ok(a.tensor()?.matmul(&b.tensor()?)?);
    }
    let product = rows(a)?.matmul(&b.reshaped(&[b.numel(), 1])?)?;
    Ok(product.reshape(&a.dims()[..a.rank() - 1])?)
}

/// Whether [`Tensor::linear`] takes it as the bias for `x`, where a row of the result has `outputs`.
fn is_bias(bias: &View, x: &View, outputs: &[usize]) -> bool {
    bias.dtype == x.dtype && x.dtype.is_float() && bias.rank() == 1 && bias.dims() == outputs
}

/// `beta * x + alpha * (a @ b)`.
fn add_matmul(arguments: &[Argument], ranks: [usize; 2]) -> Outcome<Argument> {
    let [x, a, b, beta, alpha] = take(arguments)?;
    let (x, left, right) = (x.view()?, a.view()?, b.view()?);
    let are_matrices = [ranks, [left.rank(), right.rank()]] == [[2; 2]; 2];
    if are_matrices
        && left.dtype == right.dtype
        && is_bias(x, left, &right.dims()[1..])
        && [beta.float()?, alpha.float()?] == [1.0; 2]
    {
        return output(x, left.tensor()?.linear(&right.tensor()?.t()?, &x.tensor()?)?);
    }
    let scaled = |value: Tensor, factor: &Argument| -> Outcome<Tensor> {
        Ok(if factor.float()? == 1.0 { value } else { value.mul(factor.element(x.dtype)?)? })
    };
    let product = scaled(matmul(a, b, ranks)?, alpha)?;
    let fits = *tensor_ir::Shape::new(x.dims())?.broadcast(product.shape())? == *product.shape();
    require(fits && x.dtype == product.dtype())?;
    // With a factor of zero, not even a NaN of `x` counts.
    if beta.float()? == 0.0 {
        return output(x, product);
    }
    output(x, product.add(&scaled(x.tensor()?, beta)?)?)
}

/// The tensor as a matrix with its last dimension.
fn rows(x: &View) -> Outcome<Tensor> {
    let (width, leading) = x.dims().split_last().ok_or(DECLINED)?;
    Ok(x.reshaped(&[leading.iter().product(), *width])?)
}

/// As [`rows`], where a weight of one dimension is one output that has no dimension.
fn output_rows(x: &View, weight: &Tensor, y: &View) -> Outcome<Tensor> {
    Ok(y.reshaped(&[x.dims().iter().rev().skip(1).product(), weight.shape()[0]])?)
}

fn linear(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, weight, bias] = take(arguments)?;
    let x = x.view()?;
    let weight = weight.view()?;
    require(x.dtype == weight.dtype && matches!(weight.rank(), 1 | 2))?;
    let (matrix, outputs) = (rows(x)?, &weight.dims()[..weight.rank() - 1]);
    let mut dims = Dims::from_slice(&x.dims()[..x.rank() - 1]);
    dims.extend_from_slice(outputs);
    let y = match bias.optional(Argument::view)? {
        Some(bias) if is_bias(bias, x, outputs) => {
            matrix.linear(&weight.tensor()?, &bias.tensor()?)?
        }
        Some(bias) => {
            let product = matrix.matmul(&rows(weight)?.t()?)?.reshape(&dims[..])?;
            let y = product.add(&bias.tensor()?)?;
            require(y.numel() == product.numel())?;
            y
        }
        None => matrix.matmul(&rows(weight)?.t()?)?,
    };
    let layout = crate::view::row_major(&dims);
    View::holding(x.session(), y, layout).map(Argument::Tensor)
}

fn linear_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, gradient, weight, wanted] = take(arguments)?;
    let x = x.view()?;
    let weight = weight.view()?;
    let matrix = rows(weight)?;
    let gradient = output_rows(x, &matrix, gradient.view()?)?;
    let [wants_x, wants_weight, wants_bias] = wanted.mask()?;
    let mut found = [None, None, None];
    if wants_x {
        found[0] = Some(gradient.matmul(&matrix)?.reshape(x.dims())?);
    }
    if wants_weight {
        found[1] = Some(gradient.t()?.matmul(&rows(x)?)?.reshape(weight.dims())?);
    }
    if wants_bias {
        found[2] = Some(gradient.sum_dim(0, false)?);
    }
    outputs(x, found)
}
