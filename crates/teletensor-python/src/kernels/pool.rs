//! Pools and their gradients.

use teletensor::{DType, PoolOptions, Tensor};
use tensor_ir::{Dims, Op, Window};

use super::{Table, output, outputs, take, transposed};
use crate::argument::Argument;
use crate::error::{Outcome, require};
use crate::view::View;

#[rustfmt::skip]
pub const KERNELS: Table = &[
    ("max_pool2d_with_indices", max_pool2d),
    ("max_pool2d_with_indices_backward", max_pool2d_backward),
    ("max_pool3d_with_indices", |a| both(&a[0], input(&a[0], 3)?.max_pool3d_with_indices(max_options(&a[1..])?)?)),
    ("max_pool3d_with_indices_backward", |a| scattered(&a[0], &a[1], &a[7], 3)),
    ("adaptive_max_pool2d", |a| both(&a[0], input(&a[0], 2)?.adaptive_max_pool2d_with_indices(a[1].array()?)?)),
    ("adaptive_max_pool3d", |a| both(&a[0], input(&a[0], 3)?.adaptive_max_pool3d_with_indices(a[1].array()?)?)),
    ("adaptive_max_pool2d_backward", |a| scattered(&a[0], &a[1], &a[2], 2)),
    ("adaptive_max_pool3d_backward", |a| scattered(&a[0], &a[1], &a[2], 3)),
    ("avg_pool2d", |a| output(a[0].view()?, average(&input(&a[0], 2)?, &a[1..], Tensor::avg_pool2d)?)),
    ("avg_pool3d", |a| output(a[0].view()?, average(&input(&a[0], 3)?, &a[1..], Tensor::avg_pool3d)?)),
    ("avg_pool2d_backward", avg_pool2d_backward),
    ("avg_pool3d_backward", |a| transposed(a[0].view()?, a[1].view()?.dims(), |x| average(x, &a[2..], Tensor::avg_pool3d))),
    ("_adaptive_avg_pool2d", |a| output(a[0].view()?, input(&a[0], 2)?.adaptive_avg_pool2d(a[1].array()?)?)),
    ("_adaptive_avg_pool3d", |a| output(a[0].view()?, input(&a[0], 3)?.adaptive_avg_pool3d(a[1].array()?)?)),
    ("_adaptive_avg_pool2d_backward", adaptive_avg_pool2d_backward),
    ("_adaptive_avg_pool3d_backward", adaptive_avg_pool3d_backward),
];

/// Channels of `dims` dimensions, with or without a batch.
fn input(x: &Argument, dims: usize) -> Outcome<Tensor> {
    let sizes = x.view()?.dims();
    require((dims + 1..=dims + 2).contains(&sizes.len()))?;
    require(!sizes[sizes.len() - dims - 1..].contains(&0))?;
    x.tensor()
}

fn last<const N: usize>(x: &View) -> Outcome<[usize; N]> {
    x.dims().last_chunk().copied().ok_or(crate::error::DECLINED)
}

fn both(x: &Argument, (values, indices): (Tensor, Tensor)) -> Outcome<Argument> {
    outputs(x.view()?, [values, indices])
}

/// The kernel, the stride and the padding. Without a stride, the kernel moves by its size.
fn geometry<const N: usize>(arguments: &[Argument]) -> Outcome<[[usize; N]; 3]> {
    let [kernel, stride, padding] = take(arguments)?;
    let stride = if stride.ints()?.is_empty() { kernel } else { stride };
    Ok([kernel.array()?, stride.array()?, padding.array()?])
}

fn options<const N: usize>(arguments: &[Argument]) -> Outcome<PoolOptions<N>> {
    let [kernel, stride, padding] = geometry(arguments)?;
    Ok(PoolOptions::new(kernel).stride(stride).padding(padding))
}

fn max_options<const N: usize>(arguments: &[Argument]) -> Outcome<PoolOptions<N>> {
    Ok(options(arguments)?.dilation(arguments[3].array()?).ceil_mode(arguments[4].flag()?))
}

/// PyTorch always asks for the indices, and only a backward pass uses them.
fn max_pool2d(arguments: &[Argument]) -> Outcome<Argument> {
    let x = input(&arguments[0], 2)?;
    let view = arguments[0].view()?;
    let options = max_options(&arguments[1..])?;
    if crate::torch::is_grad_enabled() {
        return both(&arguments[0], x.max_pool2d_with_indices(options)?);
    }
    let values = x.max_pool2d(options)?;
    let indices = move || Ok(x.max_pool2d_with_indices(options)?.1);
    let indices = view.deferred(values.shape(), DType::I64, indices)?;
    Ok(Argument::List(vec![output(view, values)?, Argument::Tensor(indices)]))
}

fn max_pool2d_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, _, _, _, dilation, ceil_mode, indices] = take(arguments)?;
    let [kernel, stride, padding] = geometry(&arguments[2..])?;
    let dilation = dilation.array()?;
    let ceil_mode = ceil_mode.flag()?;
    let window =
        Window::Sliding { kernel, stride, padding, dilation, ceil_mode, count_padding: true };
    let op = Op::MaxPool2dGrad { window, size: last(x.view()?)? };
    output(x.view()?, gradient.tensor()?.apply(op, &[&indices.tensor()?])?)
}

/// The gradient of a maximum over the last `dims` dimensions.
fn scattered(
    gradient: &Argument,
    x: &Argument,
    indices: &Argument,
    dims: usize,
) -> Outcome<Argument> {
    let x = x.view()?;
    require(x.rank() > dims)?;
    let first = x.rank() - dims;
    let flat = |it: Tensor| it.flatten(first, -1);
    let zeros = flat(Tensor::zeros(x.dims(), x.dtype, x.device())?)?;
    let sums = zeros.scatter_add(-1, &flat(indices.tensor()?)?, &flat(gradient.tensor()?)?)?;
    output(x, sums.reshape(x.dims())?)
}

fn average<const N: usize>(
    x: &Tensor,
    arguments: &[Argument],
    pool: fn(&Tensor, PoolOptions<N>) -> teletensor::Result<Tensor>,
) -> Outcome<Tensor> {
    let [.., ceil_mode, count_padding, divisor] = take::<6>(arguments)?;
    let options = options(arguments)?.ceil_mode(ceil_mode.flag()?);
    let Some(divisor) = divisor.optional(Argument::int)? else {
        return Ok(pool(x, options.count_include_pad(count_padding.flag()?))?);
    };
    require(divisor != 0)?;
    // An average times the number of its elements is their sum.
    let mut sums = pool(&x.clone().upcast()?, options.count_include_pad(false))?;
    let [kernel, stride, padding] = geometry::<N>(arguments)?;
    for axis in 0..N {
        let dim = x.rank() - N + axis;
        let places = Tensor::arange(0, sums.shape()[dim], 1, sums.dtype(), &x.device())?;
        let starts = places.mul(stride[axis])?.sub(padding[axis])?;
        let counts = starts.add(kernel[axis])?.minimum(x.shape()[dim])?.sub(&starts.maximum(0)?)?;
        let mut shape = Dims::from_elem(1, N - axis);
        shape[0] = counts.numel();
        sums = sums.mul(&counts.reshape(&shape[..])?)?;
    }
    Ok(sums.div(divisor)?.to_dtype(x.dtype())?)
}

fn spread(gradient: &Argument, x: &View, window: Window) -> Outcome<Argument> {
    output(x, gradient.tensor()?.apply(Op::AvgPool2dGrad { window, size: last(x)? }, &[])?)
}

fn avg_pool2d_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, .., ceil_mode, count_padding, divisor] = take::<8>(arguments)?;
    if divisor.int().is_ok() {
        let forward = |x: &Tensor| average(x, &arguments[2..], Tensor::avg_pool2d);
        return transposed(gradient.view()?, x.view()?.dims(), forward);
    }
    let [kernel, stride, padding] = geometry(&arguments[2..])?;
    let ceil_mode = ceil_mode.flag()?;
    let count_padding = count_padding.flag()?;
    let window =
        Window::Sliding { kernel, stride, padding, dilation: [1; 2], ceil_mode, count_padding };
    spread(gradient, x.view()?, window)
}

fn adaptive_avg_pool2d_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x] = take(arguments)?;
    spread(gradient, x.view()?, Window::Adaptive { size: last(gradient.view()?)? })
}

fn adaptive_avg_pool3d_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x] = take(arguments)?;
    let size = last(gradient.view()?)?;
    transposed(gradient.view()?, x.view()?.dims(), |x| Ok(x.adaptive_avg_pool3d(size)?))
}
