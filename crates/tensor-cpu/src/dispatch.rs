//! Hands each op to its kernel. `dtype` is that of the first input, and `out` the first output.

use smallvec::SmallVec;
use tensor_compute::{kernel_table, unlisted};
use tensor_ir::{CoreOp, DType, Meta, Op, Result};

use crate::compute_type::{with_compute_type, with_real};
use crate::context::Context;
use crate::kernels::elementwise::Operand;
use crate::kernels::program::Epilogue;
use crate::kernels::{
    attention, cache, conv, copy, create, elementwise, experts, index, matmul, norm, optimizer,
    pool, quantized, reduce, rowwise, sort,
};
use crate::kernels::{fft, resample, search};
use crate::tensor::CpuTensor;

pub type Outputs = SmallVec<[CpuTensor; 3]>;

#[inline]
fn exactly<const N: usize>(inputs: &mut [CpuTensor]) -> &mut [CpuTensor; N] {
    inputs.try_into().expect("`infer` has counted the inputs")
}

#[inline]
pub fn run_core(
    cx: &Context,
    op: CoreOp,
    inputs: &mut [CpuTensor],
    outputs: &mut Outputs,
    dtype: DType,
    out: &Meta,
) -> Result<()> {
    let made = match op {
        CoreOp::Full { value, .. } => create::full(cx, *value, out),
        CoreOp::Arange { start, step, .. } => create::arange(cx, *start, *step, out),
        CoreOp::Random { op, seed, counter, .. } => {
            with_real!(dtype, C => create::random::<C>(cx, *op, *seed, *counter, out))
        }

        CoreOp::Cast { dtype } => elementwise::cast(cx, &inputs[0], *dtype),
        CoreOp::Bitcast { .. } => copy::bitcast(cx, &inputs[0], out),
        CoreOp::Unary { op } => elementwise::unary(cx, *op, &mut inputs[0], out),
        CoreOp::Binary { op } => {
            let [a, b] = exactly(inputs);
            elementwise::binary(cx, *op, a, b, out)
        }
        CoreOp::Compare { op } => {
            let [a, b] = exactly(inputs);
            elementwise::compare(cx, *op, a, Operand::Tensor(b), out)
        }
        CoreOp::Where => {
            let [a, b, condition] = exactly(inputs);
            with_compute_type!(dtype, C => elementwise::select::<C>(cx, a, b, condition, out))
        }
        CoreOp::InRange { subject, start, end } => {
            elementwise::in_range(cx, &mut inputs[0], *subject, *start..*end, out)
        }

        CoreOp::Reduce { op, dims, .. } => {
            with_compute_type!(dtype, C => reduce::reduce::<C>(cx, *op, &inputs[0], *dims, out))
        }
        CoreOp::Cumsum { dim } => {
            with_compute_type!(dtype, C => rowwise::cumsum::<C>(cx, &inputs[0], *dim))
        }
        CoreOp::Sort { dim, descending, k } => {
            let x = &inputs[0];
            let order =
                with_compute_type!(dtype, C => sort::order::<C>(cx, x, *dim, *descending, *k))?;
            outputs.push(index::gather(cx, x, &order, *dim, out)?);
            Ok(order)
        }
        CoreOp::Matmul { precision } => {
            matmul::matmul(cx, [&inputs[0], &inputs[1]], *precision, out, Epilogue::NONE)
        }

        CoreOp::Reshape { dims } => copy::reshape(cx, &inputs[0], dims),
        CoreOp::AsStrided { dims, strides, offset } => {
            Ok(inputs[0].view(inputs[0].layout.as_strided(dims, strides, *offset)))
        }
        CoreOp::StridedAssign { strides, offset } => {
            let [x, source] = exactly(inputs);
            copy::strided_assign(cx, x, source, strides, *offset)
        }
        CoreOp::Gather { dim } => index::gather(cx, &inputs[0], &inputs[1], *dim, out),
        CoreOp::Scatter { op, dim } => {
            let [x, at, source] = exactly(inputs);
            index::scatter(cx, *op, x, at, source, *dim)
        }
    };
    outputs.push(made?);
    Ok(())
}

/// Runs a matmul or a convolution, and `epilogue` on its result.
pub fn run_with_epilogue(
    cx: &Context,
    op: &Op,
    inputs: &[CpuTensor],
    out: &Meta,
    epilogue: Epilogue,
) -> Result<CpuTensor> {
    match (op, inputs) {
        (Op::Matmul { precision }, [a, b]) => matmul::matmul(cx, [a, b], *precision, out, epilogue),
        (Op::Conv2d { params }, [x, weight, bias @ ..]) => with_real!(x.dtype, C =>
            conv::conv2d::<C>(cx, [x, weight], bias.first(), params, out, epilogue)),
        (Op::ConvTranspose2d { params, .. }, [x, weight, bias @ ..]) => with_real!(x.dtype, C =>
            conv::conv_transpose2d::<C>(cx, [x, weight], bias.first(), params, out, epilogue)),
        _ => Err(unlisted(op)),
    }
}

kernel_table! {
    pub fn has_kernel;
    pub fn run_other(cx: &Context, dtype: DType, out: &Meta) for &mut [CpuTensor] => CpuTensor {
        // Element-wise ops and rows.
        Op::BinaryScalar { op, scalar, reversed }, [x] =>
            elementwise::binary_scalar(cx, *op, x, *scalar, *reversed, out),
        Op::CompareScalar { op, scalar }, [x] =>
            elementwise::compare(cx, *op, x, Operand::Scalar(*scalar), out),
        Op::Math { op }, [x] => with_real!(dtype, C => elementwise::math::<C>(cx, *op, x, out)),
        Op::Atan2, [y, x] => with_real!(dtype, C => elementwise::atan2::<C>(cx, y, x, out)),
        Op::ArgReduce { op, dim, .. }, [x] =>
            with_compute_type!(dtype, C => reduce::arg_reduce::<C>(cx, *op, x, *dim, out)),
        Op::Softmax { op, dim }, [x] =>
            with_real!(dtype, C => rowwise::softmax::<C>(cx, *op, x, *dim)),

        // Views and copies.
        Op::Permute { order }, [x] => Ok(x.view(x.layout.permute(order.iter().copied()))),
        Op::Expand { dims }, [x] => Ok(x.view(x.layout.expand(dims))),
        Op::Slice { dim, start, len, step }, [x] =>
            Ok(x.view(x.layout.slice(*dim, *start, *len, *step))),
        Op::Contiguous, [x] => if x.is_packed() { Ok(x.clone()) } else { copy::pack(cx, x) },
        Op::SliceAssign { starts }, [x, source] => copy::slice_assign(cx, x, source, starts),
        Op::SliceAssignAt { dim }, [x, source, at] => copy::assign_at(cx, x, source, at, *dim),
        Op::Concat { dim }, parts => copy::concat(cx, parts, *dim, out),
        Op::Pad { before, value, .. }, [x] =>
            copy::slice_assign(cx, &mut create::full(cx, *value, out)?, x, before),

        // Indexing and resampling.
        Op::IndexSelect { dim }, [x, at] => index::select(cx, x, at, *dim, out),
        Op::IndexAdd { dim }, [x, at, source] => index::add(cx, x, at, source, *dim),
        Op::Nonzero { .. }, [x] => search::nonzero(cx, x, out),
        Op::SearchSorted { right }, [sorted, values] =>
            with_compute_type!(dtype, C => search::search_sorted::<C>(cx, sorted, values, *right, out)),
        Op::Resize2d { params }, [x] => with_real!(dtype, C => resample::resize2d::<C>(cx, x, params)),
        Op::Resize2dGrad { params, .. }, [g] =>
            with_real!(dtype, C => resample::resize2d_grad::<C>(cx, g, params, out)),
        Op::GridSample2d { mode, padding, align_corners }, [x, grid] => with_real!(dtype, C =>
            resample::grid_sample2d::<C>(cx, [x, grid], *mode, *padding, *align_corners, out)),
        Op::Fft { inverse }, [x] => with_real!(dtype, C => fft::fft::<C>(cx, x, *inverse)),

        // Norms, convolution and pools.
        Op::Norm { op, eps }, [x, weight, bias @ ..] => {
            let rows = norm::Rows::of_last_dim(*op, x.dims(), *eps);
            with_real!(dtype, C => norm::norm::<C>(cx, rows, x, weight, bias.first()))
        },
        Op::NormGrad { op, eps }, [x, weight, g] => {
            let rows = norm::Rows::of_last_dim(*op, x.dims(), *eps);
            with_real!(dtype, C => norm::norm_grad::<C>(cx, rows, x, weight, g))
        },
        Op::GroupNorm { groups, eps }, [x, weight, bias] => {
            let rows = norm::Rows::of_groups(*groups, x.dims(), *eps);
            with_real!(dtype, C => norm::norm::<C>(cx, rows, x, weight, Some(bias)))
        },
        Op::GroupNormGrad { groups, eps }, [x, weight, g] => {
            let rows = norm::Rows::of_groups(*groups, x.dims(), *eps);
            with_real!(dtype, C => norm::norm_grad::<C>(cx, rows, x, weight, g))
        },
        Op::BatchNorm { eps }, [x, weight, bias, mean, var] =>
            with_real!(dtype, C => norm::batch_norm::<C>(cx, x, [weight, bias, mean, var], *eps)),
        Op::BatchNormTrain { eps }, [x, weight, bias] =>
            with_real!(dtype, C => norm::batch_norm_train::<C>(cx, x, weight, bias, *eps)),
        Op::BatchNormGrad { eps, training }, [x, weight, mean, var, g] => with_real!(dtype, C =>
            norm::batch_norm_grad::<C>(cx, x, [weight, mean, var], g, *eps, *training)),
        op @ (Op::Conv2d { .. } | Op::ConvTranspose2d { .. }), inputs =>
            run_with_epilogue(cx, op, inputs, out, Epilogue::NONE),
        Op::Conv2dWeightGrad { params, .. }, [x, g] =>
            with_real!(dtype, C => conv::weight_grad::<C>(cx, x, g, params, out)),
        Op::Pool2d { op, window }, [x] =>
            with_real!(dtype, C => pool::pool2d::<C>(cx, *op, x, window, out)),
        Op::MaxPool2dIndices { window }, [x] =>
            with_real!(dtype, C => pool::max_with_indices::<C>(cx, x, window, out)),
        Op::MaxPool2dGrad { .. }, [g, indices] =>
            with_real!(dtype, C => pool::max_grad::<C>(cx, g, indices, out)),
        Op::AvgPool2dGrad { window, .. }, [g] =>
            with_real!(dtype, C => pool::avg_grad::<C>(cx, g, window, out)),

        // Language models and training.
        Op::Rope { interleaved }, [x, cos, sin] =>
            with_real!(dtype, C => rowwise::rope::<C>(cx, x, cos, sin, *interleaved)),
        Op::Attention { params }, [q, k, v, rest @ ..] =>
            attention::attention(cx, [q, k, v], rest, params, out),
        Op::AttentionGrad { params }, [q, k, v, g, rest @ ..] =>
            with_real!(dtype, C => attention::gradients::<C>(cx, [q, k, v], g, rest, params)),
        Op::CacheWrite, [x, source, at, table @ ..] => cache::write(cx, x, source, at, table.first()),
        Op::ExpertMatmul { precision }, [x, weights, index] =>
            with_real!(dtype, C => experts::matmul::<C>(cx, x, weights, index, *precision, out)),
        Op::Quantize { format }, [x] => quantized::quantize(cx, x, *format, out),
        Op::Dequantize { format }, [x] => quantized::dequantize(cx, x, *format, out),
        Op::QuantizedMatmul { format }, [a, blocks] => quantized::matmul(cx, a, blocks, *format, out),
        Op::QuantizedExpertMatmul { format }, [x, blocks, index] =>
            experts::quantized_matmul(cx, x, blocks, index, *format, out),
        Op::SgdStep { params }, [weight, g] =>
            with_real!(dtype, C => optimizer::sgd::<C>(cx, params, weight, g)),
        Op::SgdStep { params }, [weight, velocity, g] =>
            with_real!(dtype, C => optimizer::sgd_with_momentum::<C>(cx, params, [weight, velocity], g)),
        Op::AdamStep { params }, [weight, first, second, g] =>
            with_real!(dtype, C => optimizer::adam::<C>(cx, params, [weight, first, second], g)),
    }
}
