//! Hands each op to its kernel. `out` is the first output, and not all of them are empty.

use std::rc::Rc;

use smallvec::{SmallVec, smallvec};
use tensor_compute::kernel_table;
use tensor_ir::{CoreOp, Meta, Op, Quantization, Result};

use crate::context::Context;
use crate::fusion::{self, Inputs, Node};
use crate::kernels::conv::{self, Convolution};
use crate::kernels::matmul::{self, Product};
use crate::kernels::{
    attention, copy, elementwise, index, order, pool, quantized, reduce, rowwise, token_writes,
};
use crate::view::View;

/// The outputs of `op`, which runs now unless later ops may join its kernel.
pub fn run(
    cx: &mut Context,
    op: &Op,
    inputs: Inputs,
    metas: &[Meta],
) -> Result<SmallVec<[Rc<Node>; 2]>> {
    let out = metas[0];
    if metas.iter().all(|meta| meta.shape.contains(&0)) {
        return metas
            .iter()
            .map(|meta| Ok(fusion::stored(*meta, cx.allocate(&meta.shape, meta.dtype)?)))
            .collect();
    } else if matches!(op, Op::Full { value, .. } if value.to_f64().to_bits() == 0)
        && out.bytes() > cx.gpu.features.buffer_limit
    {
        // A loader fills such a weight a slab at a time.
        return Ok(smallvec![fusion::blank(out, cx.allocate_parts(&out.shape, out.dtype)?)]);
    } else if elementwise::is_fusible(op, out.dtype) {
        return Ok(smallvec![cx.defer_op(op, inputs, out)?]);
    }
    let views =
        inputs.iter().map(|input| cx.view_of(input)).collect::<Result<SmallVec<[_; 4]>>>()?;
    // A bias and a residual are likely to follow, and can join its kernel.
    if matmul::is_matmul(op) && matmul::is_thin(&out) {
        return Ok(smallvec![cx.defer_op(op, inputs, out)?]);
    }
    // An input in its last use is now held by its view alone.
    drop(inputs);
    let mut made = SmallVec::<[View; 2]>::new();
    match op.core() {
        Some(core) => run_core(cx, op, core, &views, &mut made, &out)?,
        None => run_other(op, &views, &mut made, cx, &out)?,
    }
    Ok(metas.iter().zip(made).map(|(meta, view)| fusion::stored(*meta, view)).collect())
}

fn run_core(
    cx: &mut Context,
    op: &Op,
    core: CoreOp,
    inputs: &[View],
    outputs: &mut SmallVec<[View; 2]>,
    out: &Meta,
) -> Result<()> {
    let made = match core {
        CoreOp::Full { .. }
        | CoreOp::Arange { .. }
        | CoreOp::Random { .. }
        | CoreOp::Cast { .. }
        | CoreOp::Unary { .. }
        | CoreOp::Binary { .. }
        | CoreOp::Compare { .. }
        | CoreOp::Where => elementwise::unfused(cx, op, inputs, out),
        CoreOp::Bitcast { .. } => copy::bitcast(cx, &inputs[0], out),
        CoreOp::InRange { subject, start, end } => {
            index::in_range(cx, "in_range", &inputs[0], *subject, *start, *end)
        }

        CoreOp::Reduce { op, dims, .. } => reduce::reduce(cx, *op, &inputs[0], *dims, out),
        CoreOp::Cumsum { dim } => reduce::cumsum(cx, &inputs[0].rows_along(*dim), out.dtype)
            .map(|sums| sums.rows_back_to(*dim)),
        CoreOp::Sort { dim, descending, k } => {
            let [values, indices] = order::sort(cx, &inputs[0], *dim, *descending, *k)?;
            outputs.push(values);
            Ok(indices)
        }
        CoreOp::Matmul { .. } => {
            matmul::matmul(cx, Product::of(op, &inputs[0], &inputs[1]), &[], out)
        }

        CoreOp::Reshape { dims } => copy::reshape(cx, &inputs[0], dims),
        CoreOp::AsStrided { dims, strides, offset } => {
            Ok(inputs[0].with(inputs[0].layout.as_strided(dims, strides, *offset)))
        }
        CoreOp::StridedAssign { strides, offset } => {
            copy::strided_assign(cx, &inputs[0], &inputs[1], strides, *offset)
        }
        CoreOp::Gather { dim } => index::gather(cx, &inputs[0], &inputs[1], *dim),
        CoreOp::Scatter { op, dim } => {
            index::scatter(cx, *op, &inputs[0], &inputs[1], &inputs[2], *dim)
        }
    };
    outputs.push(made?);
    Ok(())
}

kernel_table! {
    pub fn has_kernel;
    fn run_other(cx: &mut Context, out: &Meta) for &[View] => View {
        // Element-wise ops and rows.
        op @ (Op::BinaryScalar { .. } | Op::CompareScalar { .. }), inputs =>
            elementwise::unfused(cx, op, inputs, out),
        Op::ArgReduce { op, dim, .. }, [x] => order::arg_reduce(cx, *op, x, *dim, out),
        Op::Softmax { op, dim }, [x] => rowwise::softmax(cx, *op, x, *dim),

        // Views and copies.
        Op::Permute { order }, [x] => Result::<_>::Ok(x.permute(order.iter().copied())),
        Op::Expand { dims }, [x] => Result::<_>::Ok(x.expand(dims)),
        Op::Slice { dim, start, len, step }, [x] =>
            Result::<_>::Ok(x.with(x.layout.slice(*dim, *start, *len, *step))),
        Op::Contiguous, [x] => copy::packed(cx, x),
        Op::SliceAssign { starts }, [x, source] => copy::slice_assign(cx, x, source, starts),
        Op::SliceAssignAt { dim }, [x, source, at] => copy::assign_at(cx, x, source, at, *dim),
        Op::Concat { dim }, parts => copy::concat(cx, parts, *dim, out),
        Op::Pad { before, value, .. }, [x] => copy::pad(cx, x, before, *value, out),
        Op::IndexSelect { dim }, [x, at] => index::select(cx, x, at, *dim),

        // Norms, convolution and pools.
        Op::Norm { op, eps }, [x, weight, bias @ ..] =>
            rowwise::norm(cx, *op, x, weight, bias.first(), *eps),
        Op::Conv2d { params }, [x, weight, bias @ ..] =>
            conv::convolve(cx, Convolution::Forward { x, weight }, bias.first(), params, out),
        Op::ConvTranspose2d { params, .. }, [gradient, weight, bias @ ..] =>
            conv::convolve(cx, Convolution::Data { gradient, weight }, bias.first(), params, out),
        Op::Conv2dWeightGrad { params, .. }, [x, gradient] =>
            conv::convolve(cx, Convolution::Weight { x, gradient }, None, params, out),
        Op::Pool2d { op, window }, [x] => pool::pool2d(cx, *op, x, window, out),

        // Language models.
        Op::Rope { interleaved }, [x, cos, sin] => token_writes::rope(cx, x, cos, sin, *interleaved),
        Op::Attention { params }, [q, k, v, rest @ ..] =>
            attention::attention(cx, [q, k, v], rest, params),
        Op::AttentionGrad { params }, [q, k, v, gradient, rest @ ..] =>
            attention::gradient::gradients(cx, [q, k, v], gradient, rest, params),
        Op::CacheWrite, [cache, source, position, table @ ..] =>
            token_writes::cache_write(cx, cache, source, position, table.first()),
        Op::Quantize { format: format @ (Quantization::Q8_0 | Quantization::Q4_0) }, [x] =>
            quantized::quantize(cx, x, *format, out),
        Op::Dequantize { format }, [blocks] => quantized::dequantize(cx, blocks, *format, out),
        op @ Op::QuantizedMatmul { .. }, [a, blocks] =>
            matmul::matmul(cx, Product::of(op, a, blocks), &[], out),
        Op::QuantizedExpertMatmul { format }, [x, blocks, index] =>
            matmul::experts::multiply(cx, [x, blocks, index], *format, out),
    }
}
