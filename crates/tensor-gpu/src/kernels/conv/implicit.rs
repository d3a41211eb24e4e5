//! cubek's convolutions on tensor cores, which take their tensors with the channels last.

use cubecl::prelude::*;
use cubek_convolution::components::{ConvolutionOperation, ConvolutionProblem, Dimensionality};
use cubek_convolution::routines::simple::{SimpleSyncCyclicConv, SimpleSyncStridedConv};
use cubek_convolution::{backward_data, forward};
use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::routine::BlueprintStrategy;
use cubek_std::{InputBinding, MatrixLayout};
use tensor_ir::{ConvParams, Meta, Result};

use super::{Convolution, Routine, Shapes};
use crate::context::Context;
use crate::cubek::Call;
use crate::features::{Features, element};
use crate::kernels::copy;
use crate::view::View;

/// One sum of more terms would lose precision, and leave most of the device idle.
const LONGEST_SUM: usize = 1 << 15;
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// The `m`, `n` and `k` of the matmul that gives the output, or else the gradient of the input.
fn sizes(is_forward: bool, shapes: &Shapes) -> [usize; 3] {
    let [filters, channels, height, width] = shapes.weight;
    let (image, made, taken) = if is_forward {
        (shapes.output, filters, channels)
    } else {
        (shapes.input, channels, filters)
    };
    [image[0] * image[2] * image[3], made, taken * height * width]
}

pub(super) fn suits(
    features: &Features,
    conv: Convolution,
    shapes: &Shapes,
    params: &ConvParams,
) -> bool {
    let [first, second] = conv.operands().map(|operand| operand.dtype);
    let Some(tile) = features.tile(first) else { return false };
    let is_right = match conv {
        Convolution::Forward { .. } => true,
        // cubek 0.3 takes no stride here, and may read past filters that do not fill their tile.
        Convolution::Data { .. } => {
            params.stride == [1, 1] && shapes.weight[0].is_multiple_of(tile)
        }
        // And here it writes past the end of a row, if the filters fill their stage.
        Convolution::Weight { .. } => false,
    };
    is_right
        && first == second
        && params.groups == 1
        && sizes(matches!(conv, Convolution::Forward { .. }), shapes)[2] <= LONGEST_SUM
        && shapes.work() / features.tensor_core_gain() <= features.quantum()
}

/// The result keeps its channels last, so the next convolution needs no copy.
pub(super) fn convolve(
    cx: &mut Context,
    routine: Routine,
    conv: Convolution,
    params: &ConvParams,
    out: &Meta,
) -> Result<View> {
    let shapes = conv.shapes(out);
    let [first, second] =
        conv.operands().map(|operand| copy::packed(cx, &operand.permute(CHANNELS_LAST)));
    let (first, second) = (first?, second?);
    let result = cx.allocate(&CHANNELS_LAST.map(|dim| out.shape[dim]), out.dtype)?;
    let dtype = element(out.dtype);
    let globals = MatmulGlobalElems { lhs: dtype, rhs: dtype, out: dtype };
    let types = MatmulElems::from_globals(&globals);

    let is_forward = matches!(conv, Convolution::Forward { .. });
    let [m, n, k] = sizes(is_forward, &shapes);
    let [filters, channels, ..] = shapes.weight;
    let (operation, rhs_layout, padded_channels) = if is_forward {
        (ConvolutionOperation::Forward, MatrixLayout::ColMajor, channels)
    } else {
        (ConvolutionOperation::BackwardData, MatrixLayout::RowMajor, filters)
    };
    let words = |sizes: &[usize]| sizes.iter().map(|size| *size as u32).collect();
    let problem = ConvolutionProblem {
        m,
        n,
        k,
        lhs_strides: first.layout.strides().into(),
        rhs_strides: second.layout.strides().into(),
        lhs_layout: MatrixLayout::RowMajor,
        rhs_layout,
        kernel_size: words(&shapes.weight[2..]),
        stride: words(&params.stride),
        padding: params.padding.map(|size| size as i32).into(),
        dilation: words(&params.dilation),
        batches: shapes.input[0],
        channels,
        out_channels: filters,
        in_shape: shapes.input[2..].into(),
        out_shape: shapes.output[2..].into(),
        padded_channels,
        operation,
        dimensionality: Dimensionality::Dim2,
        global_dtypes: globals,
        address_type: AddressType::U32,
    };
    let [a, b] = [first.binding()?, second.binding()?].map(|it| InputBinding::new(it, dtype));
    let target = result.binding()?;
    let kernel = format!("{routine:?} {}", conv.class(params, out));
    let call = Call { kernel, out: &result, work: shapes.work(), uses_tensor_cores: true };
    cx.call_cubek(call, |client| {
        macro_rules! launch_as {
            ($routine:ty) => {{
                let strategy = &BlueprintStrategy::Inferred(Default::default());
                if is_forward {
                    forward::launch_kernel::<$routine>(
                        client, a, b, None, target, problem, strategy, types,
                    )
                } else {
                    backward_data::launch_kernel::<$routine>(
                        client, a, b, target, problem, strategy, types,
                    )
                }
            }};
        }
        if routine == Routine::Cyclic {
            launch_as!(SimpleSyncCyclicConv)
        } else {
            launch_as!(SimpleSyncStridedConv)
        }
    })?;
    Ok(result.permute([0, 3, 1, 2]))
}
