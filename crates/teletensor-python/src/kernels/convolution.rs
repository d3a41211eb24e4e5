//! Convolutions and their gradients. Results are contiguous, whatever the input's memory format.

use teletensor::{ConvOptions, Tensor};
use tensor_ir::{ConvParams, Dims, Op};

use super::{Table, gradients, output, outputs, take};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};

pub const KERNELS: Table = &[
    ("convolution _convolution convolution_overrideable", forward),
    ("convolution_backward", backward),
];

/// `stride, padding, dilation, transposed, output_padding, groups`.
type Settings = [Argument; 6];

fn options<const N: usize>(settings: &Settings) -> Outcome<ConvOptions<N>> {
    let [stride, padding, dilation, _, _, groups] = settings;
    let options = ConvOptions::default().stride(stride.array()?).padding(padding.array()?);
    Ok(options.dilation(dilation.array()?).groups(groups.size()?))
}

fn convolve(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    settings: &Settings,
) -> Outcome<Tensor> {
    let [.., is_transposed, extra, _] = settings;
    require(x.dtype() == weight.dtype() && bias.is_none_or(|bias| bias.dtype() == x.dtype()))?;
    Ok(match (x.rank(), is_transposed.flag()?) {
        (3, false) => x.conv1d(weight, bias, options(settings)?)?,
        (4, false) => x.conv2d(weight, bias, options(settings)?)?,
        (5, false) => x.conv3d(weight, bias, options(settings)?)?.contiguous()?,
        (3, true) => x.conv_transpose1d(weight, bias, options(settings)?, extra.array()?)?,
        (4, true) => x.conv_transpose2d(weight, bias, options(settings)?, extra.array()?)?,
        (5, true) => x.conv_transpose3d(weight, bias, options(settings)?, extra.array()?)?,
        _ => return Err(DECLINED),
    })
}

fn forward(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, weight, bias] = take(arguments)?;
    let bias = bias.optional(Argument::tensor)?;
    let y = convolve(&x.tensor()?, &weight.tensor()?, bias.as_ref(), take(&arguments[3..])?)?;
    output(x.view()?, y)
}

fn backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [gradient, x, weight, .., wanted] = take::<11>(arguments)?;
    let settings: &Settings = take(&arguments[4..])?;
    let [wants_x, wants_weight, wants_bias] = wanted.mask()?;
    let g = gradient.tensor()?;
    let inputs = [x.tensor()?, weight.tensor()?];
    let [of_x, of_weight] = if g.rank() < 5 && !settings[3].flag()? {
        planar_gradients(&inputs, [wants_x, wants_weight], &g, settings)?
    } else {
        gradients(inputs, [wants_x, wants_weight], &g, |[x, w]| convolve(x, w, None, settings))?
    };
    let others: Dims = (0..g.rank()).filter(|dim| *dim != 1).collect();
    let of_bias = wants_bias.then(|| g.sum_dim(&others[..], false)).transpose()?;
    outputs(x.view()?, [of_x, of_weight, of_bias])
}

/// By the gradient ops. One dimension is the width of a plane with one row.
fn planar_gradients(
    [x, weight]: &[Tensor; 2],
    [wants_x, wants_weight]: [bool; 2],
    gradient: &Tensor,
    [stride, padding, dilation, _, _, groups]: &Settings,
) -> Outcome<[Option<Tensor>; 2]> {
    require(x.rank() >= 3 && weight.rank() == x.rank() && gradient.rank() == x.rank())?;
    let is_row = x.rank() == 3;
    let plane = |it: &Tensor| if is_row { it.unsqueeze(2) } else { Ok(it.clone()) };
    let restored = |it: Tensor| if is_row { it.squeeze(2) } else { Ok(it) };
    let pair = |sizes: &Argument, height| {
        if is_row { sizes.array().map(|[width]| [height, width]) } else { sizes.array() }
    };
    let params = ConvParams {
        stride: pair(stride, 1)?,
        padding: pair(padding, 0)?,
        dilation: pair(dilation, 1)?,
        groups: groups.size()?,
        precision: x.device().matmul_precision(),
    };
    let [x, weight, gradient] = [plane(x)?, plane(weight)?, plane(gradient)?];
    let size = [x.shape()[2], x.shape()[3]];
    let kernel = [weight.shape()[2], weight.shape()[3]];
    let of_x = || restored(gradient.apply(Op::ConvTranspose2d { params, size }, &[&weight])?);
    let of_weight = || restored(x.apply(Op::Conv2dWeightGrad { params, kernel }, &[&gradient])?);
    Ok([wants_x.then(of_x).transpose()?, wants_weight.then(of_weight).transpose()?])
}
