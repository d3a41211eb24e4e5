//! Convolution and its two gradients, each as a matmul: an implicit one of cubek's on tensor cores,
//! or one with the patches unfolded.

mod implicit;
mod unfolded;

use tensor_ir::{ConvParams, Meta, Result};

use super::elementwise;
use crate::context::Context;
use crate::tune::{choose, size_class};
use crate::view::View;

/// The least work that goes to cubek.
const LEAST_IMPLICIT: u64 = 1 << 18;

/// Which of a convolution's three tensors is wanted, with the other two. A `gradient` is its output's.
#[derive(Clone, Copy)]
pub enum Convolution<'a> {
    Forward { x: &'a View, weight: &'a View },
    Data { gradient: &'a View, weight: &'a View },
    Weight { x: &'a View, gradient: &'a View },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Routine {
    /// cubek's, by how its threads load a tile.
    Cyclic,
    Strided,
    Unfolded,
}

const ROUTINES: [Routine; 3] = [Routine::Cyclic, Routine::Strided, Routine::Unfolded];

/// The shapes of the input, the weight and the output.
#[derive(Clone, Copy)]
struct Shapes {
    input: [usize; 4],
    weight: [usize; 4],
    output: [usize; 4],
}

impl Shapes {
    /// In multiply-adds.
    fn work(&self) -> u64 {
        self.output
            .iter()
            .chain(&self.weight[1..])
            .fold(1, |work, size| work.saturating_mul(*size as u64))
    }
}

impl Convolution<'_> {
    fn operands(&self) -> [&View; 2] {
        match *self {
            Self::Forward { x, weight } => [x, weight],
            Self::Data { gradient, weight } => [gradient, weight],
            Self::Weight { x, gradient } => [x, gradient],
        }
    }

    fn shapes(&self, wanted: &Meta) -> Shapes {
        let [input, weight, output] = match self {
            Self::Forward { x, weight } => [x.dims(), weight.dims(), &wanted.shape],
            Self::Data { gradient, weight } => [&wanted.shape, weight.dims(), gradient.dims()],
            Self::Weight { x, gradient } => [x.dims(), &wanted.shape, gradient.dims()],
        }
        .map(|dims| [0, 1, 2, 3].map(|dim| dims[dim]));
        Shapes { input, weight, output }
    }

    /// What cubek's kernel and the choice of a routine depend on.
    fn class(&self, params: &ConvParams, wanted: &Meta) -> String {
        let Shapes { weight, output, .. } = self.shapes(wanted);
        let name = match self {
            Self::Forward { .. } => "conv",
            Self::Data { .. } => "conv data gradient",
            Self::Weight { .. } => "conv weight gradient",
        };
        let sizes =
            [output[0] * output[2] * output[3], weight[0], weight[1]].map(size_class).join(" ");
        let ConvParams { stride, padding, dilation, .. } = params;
        format!(
            "{name} {sizes} of {} {:?} {stride:?} {padding:?} {dilation:?}",
            wanted.dtype,
            &weight[2..]
        )
    }
}

pub fn convolve(
    cx: &mut Context,
    conv: Convolution,
    bias: Option<&View>,
    params: &ConvParams,
    out: &Meta,
) -> Result<View> {
    let shapes = conv.shapes(out);
    let is_implicit = cx.gpu.tunes_widely()
        && shapes.work() >= LEAST_IMPLICIT
        && implicit::suits(&cx.gpu.features, conv, &shapes, params);
    let rivals = &ROUTINES[if is_implicit { 0 } else { 2 }..];
    choose(
        cx,
        || conv.class(params, out),
        rivals,
        &[],
        |cx, routine| run(cx, routine, conv, bias, params, out),
    )
}

fn run(
    cx: &mut Context,
    routine: Routine,
    conv: Convolution,
    bias: Option<&View>,
    params: &ConvParams,
    out: &Meta,
) -> Result<View> {
    let result = match routine {
        _ if conv.operands().iter().any(|operand| operand.numel() == 0) => {
            elementwise::full(cx, 0.into(), out)?
        }
        Routine::Unfolded => return unfolded::convolve(cx, conv, bias, params, out),
        Routine::Cyclic | Routine::Strided => implicit::convolve(cx, routine, conv, params, out)?,
    };
    if let Some(bias) = bias {
        // With the channels last, the bias is broadcast as it is.
        let pixels = result.rows_along(1);
        elementwise::binary_into(cx, tensor_ir::BinaryOp::Add, [&pixels, bias], &pixels)?;
    }
    Ok(result)
}
