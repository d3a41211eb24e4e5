//! The op table: every op with its wire tag, its name, the dtypes that it takes and its rule.

mod custom;
mod fields;
mod members;
mod params;
mod resize;
#[cfg(test)]
mod snapshots;
mod spec;
mod steps;
mod table;
mod window;

pub use self::custom::CustomCall;
use self::fields::Field;
pub use self::fields::FieldSource;
pub use self::members::*;
pub use self::params::*;
pub use self::resize::ResizeAxis;
pub use self::spec::OpSpec;
use self::table::op_table;
pub use self::window::{Taps, Window};
use crate::infer::{
    self, IntoOutputs, Outputs, attention, fits, indexing, layers, math, retyped, size_of, windows,
};
use crate::{DType, DTypeSet, Dims, Error, Meta, Quantization, Result, Scalar};

op_table! {
    core {
        /// `[]`: every element is `value`.
        Full { dims: Dims, dtype: DType, value: Scalar } = 1, "full", ALL,
            [] => fits(*value, *dtype).and(Meta::new(dims, *dtype));
        /// `[]`: element `i` is `start + i * step`.
        Arange { len: usize, dtype: DType, start: Scalar, step: Scalar } = 2, "arange", NUMBER,
            [] => math::arange(*len, *dtype, *start, *step).and(Meta::new(&[*len], *dtype));
        /// `[]`: element `i` is made from the Threefry-2x32-20 block of key `seed` and counter
        /// `counter + i`, so every backend draws the same numbers.
        Random { op: RandomOp, dims: Dims, dtype: DType, seed: u64, counter: u64 } = 32, op, "",
            [] => Meta::new(dims, *dtype);

        /// `[x]`: converts each element to `dtype`.
        Cast { dtype: DType } = 3, "cast", ALL,
            [x] => Ok(retyped(x, *dtype));
        /// `[x]`: the same bytes as `dtype`. If its size differs, so does the last dimension.
        Bitcast { dtype: DType } = 27, "bitcast", NUMBER,
            [x] => math::bitcast(x, *dtype);
        /// `[x]`: a function of each element.
        Unary { op: UnaryOp } = 33, op, "",
            [x] => Ok(**x);
        /// `[a, b]`, broadcast.
        Binary { op: BinaryOp } = 34, op, "",
            [a, b] => math::binary(a, b);
        /// `[a, b]`, broadcast, to `bool`.
        Compare { op: CompareOp } = 36, op, "",
            [a, b] => math::binary(a, b).map(|out| retyped(&out, DType::Bool));
        /// `[if_true, if_false, condition]`, all broadcast.
        Where = 5, "where", ALL,
            [a, b, condition] => math::select(a, b, condition);
        /// `[x]`: the same numbers as `i64`. One outside `start..end` is an error, with
        /// [`RangeSubject::error_message`] as its text.
        InRange { subject: RangeSubject, start: i64, end: i64 } = 28, "in_range", INDEX,
            [x] => Ok(retyped(x, DType::I64));

        /// `[x]`: folds each dimension `i` whose bit `1 << i` is set in `dims`.
        Reduce { op: ReduceOp, dims: u8, keepdim: bool } = 38, op, "",
            [x] => math::reduce(x, *op, *dims, *keepdim);
        /// `[x]`: running sums along `dim`; `i64` for integers and `bool`.
        Cumsum { dim: usize } = 6, "cumsum", ALL,
            [x] => size_of(x, *dim).map(|_| retyped(x, math::sum_dtype(x.dtype)));
        /// `[x]` to `[values, i64 indices]`: the first `k` of a stable sort, with NaN largest.
        Sort { dim: usize, descending: bool, k: usize } = 7, "sort", ALL,
            [x] => math::sort(x, *dim, *k);
        /// `[a, b]`, both of rank 2 or more, with the leading dimensions broadcast. `b` may be
        /// `f16` or `bf16` where `a` is `f32`. Half precision is summed as `f32`.
        Matmul { precision: Precision } = 8, "matmul", NUMBER,
            [a, b] => math::matmul(a, b);

        /// `[x]`: the same elements in another shape.
        Reshape { dims: Dims } = 9, "reshape", ALL,
            [x] => indexing::reshape(x, dims);
        /// `[x]`, of rank 1: the output's element `i` is `x[offset + i · strides]`.
        AsStrided { dims: Dims, strides: Dims, offset: usize } = 29, "as_strided", ALL,
            [x] => indexing::as_strided(x, dims, strides, *offset);
        /// `[x, source]`: `x`, of rank 1, with `source` written where `AsStrided` would read it.
        /// Each stride must step over all that the smaller ones reach.
        StridedAssign { strides: Dims, offset: usize } = 30, "strided_assign", ALL,
            [x, source] => indexing::strided_assign(x, source, strides, *offset);
        /// `[x, index]`: the elements of `x` that `index` names along `dim`, in `index`'s shape.
        Gather { dim: usize } = 17, "gather", ALL,
            [x, index] => indexing::gather(x, index, *dim);
        /// `[x, index, source]`: `x` with `source` joined in where `Gather` would read it.
        Scatter { op: ScatterOp, dim: usize } = 18, op, "",
            [x, index, source] => indexing::scatter(x, index, source, *dim);
    }
    others {
        /// `[x]`, no output: does nothing, so that its last use frees `x`. No backend sees it.
        Drop = 0, "drop", ALL,
            [_] => Ok(Outputs::new());
        /// `[...]`: an op that the server has registered by name. No backend sees it.
        Custom { call: Box<CustomCall> } = 23, "custom", ALL,
            inputs => infer::custom(call, inputs);

        /// `[x]`: `x op scalar`, or `scalar op x` if `reversed`.
        BinaryScalar { op: BinaryOp, scalar: Scalar, reversed: bool } = 35, op, "_scalar",
            [x] => fits(*scalar, x.dtype).map(|()| **x);
        /// `[x]`: `x op scalar`, to `bool`.
        CompareScalar { op: CompareOp, scalar: Scalar } = 37, op, "_scalar",
            [x] => math::compare_scalar(x, *scalar);
        /// `[x]`: a function of each element.
        Math { op: MathOp } = 43, op, "",
            [x] => Ok(**x);
        /// `[y, x]`, broadcast: the angle of the point `(x, y)`.
        Atan2 = 31, "atan2", FLOAT,
            [y, x] => math::binary(y, x);
        /// `[a, b]`, broadcast: `log(e^a + e^b)`.
        LogAddExp = 66, "logaddexp", FLOAT,
            [a, b] => math::binary(a, b);
        /// `[x]`: the `i64` index of the first extreme, or of the first NaN, along `dim`.
        ArgReduce { op: ArgReduceOp, dim: usize, keepdim: bool } = 39, op, "",
            [x] => math::arg_reduce(x, *dim, *keepdim);
        /// `[x]`: along `dim`.
        Softmax { op: SoftmaxOp, dim: usize } = 40, op, "",
            [x] => size_of(x, *dim).map(|_| **x);
        /// `[x]`, as `[..., length, 2]` of real and imaginary parts: the discrete Fourier
        /// transform, or its `inverse`, neither scaled.
        Fft { inverse: bool } = 44, "fft", FLOAT,
            [x] => math::fft(x);

        /// `[x]`: the same values, packed in a buffer that holds nothing else.
        Contiguous = 4, "contiguous", ALL,
            [x] => Ok(**x);
        /// `[x]`: dimension `i` of the output is dimension `order[i]` of `x`.
        Permute { order: Dims } = 10, "permute", ALL,
            [x] => indexing::permute(x, order);
        /// `[x]`: broadcasts to `dims`.
        Expand { dims: Dims } = 11, "expand", ALL,
            [x] => indexing::expand(x, dims);
        /// `[x]`: `len` elements along `dim`, from `start`, `step` apart.
        Slice { dim: usize, start: usize, len: usize, step: usize } = 12, "slice", ALL,
            [x] => indexing::slice(x, *dim, *start, *len, *step);
        /// `[x, source]`: `x` with `source` written at `starts`.
        SliceAssign { starts: Dims } = 13, "slice_assign", ALL,
            [x, source] => indexing::slice_assign(x, source, starts);
        /// `[x, source, position]`: `x` with `source` written at `position` along `dim`.
        SliceAssignAt { dim: usize } = 14, "slice_assign_at", ALL,
            [x, source, at] => indexing::assign_at(x, source, at, *dim);
        /// `[x, ...]`: joined along `dim`.
        Concat { dim: usize } = 15, "concat", ALL,
            [first, rest @ ..] => indexing::concat(first, rest, *dim);
        /// `[x]`: each dimension grown at both ends with `value`.
        Pad { before: Dims, after: Dims, value: Scalar } = 16, "pad", ALL,
            [x] => fits(*value, x.dtype).and(indexing::pad(x, before, after));

        /// `[x, index]`: whole slices of `x`; the dimensions of `index` take the place of `dim`.
        IndexSelect { dim: usize } = 19, "index_select", ALL,
            [x, index] => indexing::index_select(x, index, *dim);
        /// `[x, index, source]`: `x` with `source` added where `IndexSelect` would read it. It is
        /// an embedding's gradient.
        IndexAdd { dim: usize } = 45, "index_add", NUMBER,
            [x, index, source] => indexing::index_add(x, index, source, *dim);
        /// `[x]` to `[count, rank]` of `i64`: the coordinates of the first `count` true elements,
        /// and then rows of -1.
        Nonzero { count: usize } = 46, "nonzero", BOOL,
            [x] => indexing::nonzero(x, *count);
        /// `[sorted, values]` to `i64`: how many of a sorted row are below each value, or not above
        /// it if `right`. One row serves all values; else the leading dimensions agree.
        SearchSorted { right: bool } = 47, "searchsorted", NUMBER,
            [sorted, values] => indexing::search_sorted(sorted, values);

        /// `[x, weight, optional bias]`: over the last dimension. In every norm, either `x` or its
        /// parameters may be half precision where the other is `f32`.
        Norm { op: NormOp, eps: f64 } = 41, op, "",
            all @ ([_, _] | [_, _, _]) => layers::norm(all[0], &all[1..], *eps);
        /// `[x, weight, gradient]` to the gradients of `[x, weight, bias]`.
        NormGrad { op: NormOp, eps: f64 } = 48, op, "_grad",
            [x, weight, g] => layers::norm(x, &[weight], *eps).and(layers::norm_grad(x, weight, g));
        /// `[x, weight, bias]`: over each group of channels of each item of `[batch, channels, ...]`.
        GroupNorm { groups: usize, eps: f64 } = 49, "group_norm", FLOAT,
            [x, weight, bias] => layers::group_norm(x, &[weight, bias], *groups, *eps);
        /// `[x, weight, gradient]` to the gradients of `[x, weight, bias]`.
        GroupNormGrad { groups: usize, eps: f64 } = 50, "group_norm_grad", FLOAT,
            [x, weight, g] =>
                layers::group_norm(x, &[weight], *groups, *eps).and(layers::norm_grad(x, weight, g));
        /// `[x, weight, bias, mean, variance]`: each channel of `[batch, channels, ...]`.
        BatchNorm { eps: f64 } = 51, "batch_norm", FLOAT,
            [x, weight, bias, mean, var] => layers::batch_norm(x, &[weight, bias, mean, var], *eps);
        /// `[x, weight, bias]` to `[y, mean, biased variance]`: the same by `x`'s own statistics,
        /// which are at least `f32`.
        BatchNormTrain { eps: f64 } = 52, "batch_norm_train", FLOAT,
            [x, weight, bias] => layers::batch_norm_train(x, &[weight, bias], *eps);
        /// `[x, weight, mean, variance, gradient]` to the gradients of `[x, weight, bias]`. If
        /// `training`, the statistics are `x`'s own.
        BatchNormGrad { eps: f64, training: bool } = 53, "batch_norm_grad", FLOAT,
            [x, weight, mean, var, g] =>
                layers::batch_norm(x, &[weight, mean, var], *eps).and(layers::norm_grad(x, weight, g));

        /// `[x, weight, optional bias]`, as `[batch, in, h, w]`, `[out, in / groups, h, w]`, `[out]`.
        /// Weight and bias may be half precision where `x` is `f32`.
        Conv2d { params: ConvParams } = 22, "conv2d", FLOAT,
            all @ ([_, _] | [_, _, _]) => windows::conv2d(params, all[0], all[1], all.get(2));
        /// `[x, weight, optional bias]`: the gradient of a convolution's input of `size`, where
        /// `x` is that of its output.
        ConvTranspose2d { params: ConvParams, size: [usize; 2] } = 54, "conv_transpose2d", FLOAT,
            all @ ([_, _] | [_, _, _]) =>
                windows::conv_transpose2d(params, *size, all[0], all[1], all.get(2));
        /// `[x, gradient]`: the gradient of a convolution's weight, in `x`'s dtype.
        Conv2dWeightGrad { params: ConvParams, kernel: [usize; 2] } = 55, "conv2d_weight_grad", FLOAT,
            [x, gradient] => windows::conv2d_weight_grad(params, *kernel, x, gradient);
        /// `[x]`: a window over the last two dimensions. In a maximum, NaN wins.
        Pool2d { op: PoolOp, window: Window } = 42, op, "",
            [x] => windows::pool2d(*op, window, x);
        /// `[x]` to `[values, i64 indices]`: a maximum, and the place in its plane of the first
        /// that has it, or of the last NaN.
        MaxPool2dIndices { window: Window } = 56, "max_pool2d_with_indices", FLOAT,
            [x] => windows::max_pool2d_indices(window, x);
        /// `[gradient, indices]`: the gradient of that op's input of `size`.
        MaxPool2dGrad { window: Window, size: [usize; 2] } = 57, "max_pool2d_grad", FLOAT,
            [gradient, indices] => windows::max_pool2d_grad(window, *size, gradient, indices);
        /// `[gradient]`: the gradient of an average pool's input of `size`.
        AvgPool2dGrad { window: Window, size: [usize; 2] } = 58, "avg_pool2d_grad", FLOAT,
            [gradient] => windows::pool2d_grad(PoolOp::Avg, window, *size, gradient);
        /// `[x]`: the last two dimensions at another size.
        Resize2d { params: ResizeParams } = 59, "resize2d", FLOAT,
            [x] => windows::resize2d(params, x);
        /// `[gradient]`: the gradient of that op's input of `size`.
        Resize2dGrad { params: ResizeParams, size: [usize; 2] } = 68, "resize2d_grad", FLOAT,
            [gradient] => windows::resize2d_grad(params, *size, gradient);
        /// `[x, grid]`: `[batch, channels, h, w]` at the places `(x, y)`, from -1 to 1, that
        /// `[batch, height, width, 2]` gives.
        GridSample2d { mode: Interpolation, padding: GridPadding, align_corners: bool }
            = 60, "grid_sample", FLOAT,
            [x, grid] => windows::grid_sample2d(x, grid);

        /// `[x, cos, sin]`: rotates pairs along the last dimension, neighbours if `interleaved`
        /// and else one from each half. `cos` and `sin` broadcast to `x` with that dimension halved.
        Rope { interleaved: bool } = 20, "rope", FLOAT,
            [x, cos, sin] => layers::rope(x, cos, sin);
        /// `[q, k, v, ...]`, as `[batch, heads, length, size]`. `k` and `v` may be half precision
        /// where `q` is `f32`. A query that sees no key gives zeros.
        Attention { params: AttentionParams } = 21, "attention", FLOAT,
            [q, k, v, rest @ ..] => attention::attention(params, [q, k, v], rest);
        /// `[q, k, v, gradient, ...]` to the gradients of `[q, k, v]`.
        AttentionGrad { params: AttentionParams } = 61, "attention_grad", FLOAT,
            [q, k, v, g, rest @ ..] => attention::attention_grad(params, [q, k, v], g, rest);
        /// `[cache, source, position, optional block table]`: `cache`, laid out as attention's keys,
        /// with each sequence of `source` written from its position. `source` may be `f32` where
        /// `cache` is half precision. Where two sequences write one place, the later stays.
        CacheWrite = 62, "cache_write", FLOAT,
            all @ ([_, _, _] | [_, _, _, _]) =>
                attention::cache_write(all[0], all[1], all[2], all.get(3).copied());

        /// `[x, weight, bias]`, as `[..., in]`, `[out, in]` and `[out]`: `x · weightᵀ + bias`. Weight
        /// and bias may be half precision where `x` is `f32`.
        Linear { precision: Precision } = 67, "linear", FLOAT,
            [x, weight, bias] => math::linear(x, weight, bias);
        /// `[x, weights, index]`, as `[tokens, slots or 1, in]`, `[experts, in, out]` and
        /// `[tokens, slots]`: each row times the matrix that its index names.
        ExpertMatmul { precision: Precision } = 63, "expert_matmul", FLOAT,
            [x, weights, index] => math::expert_matmul(x, weights, index);
        /// `[x]`: its rows as `u8` blocks.
        Quantize { format: Quantization } = 24, ["quantize_", format], F32,
            [x] => format.blocks_of(&x.shape);
        /// `[blocks]`: their `f32` values.
        Dequantize { format: Quantization } = 25, ["dequantize_", format], U8,
            [blocks] => format.values_of(&blocks.shape);
        /// `[a, blocks]`: each row of `a` times each row of a matrix of blocks. `a` may be rounded to
        /// blocks of eight bits first.
        QuantizedMatmul { format: Quantization } = 26, ["matmul_", format], F32,
            [a, blocks] => math::quantized_matmul(a, blocks, *format);
        /// `[x, blocks, index]`: as `ExpertMatmul`, with the blocks of `[experts, out, in]`. `x` may
        /// be rounded to blocks of eight bits first.
        QuantizedExpertMatmul { format: Quantization } = 69, ["expert_matmul_", format], F32,
            [x, blocks, index] => math::quantized_expert_matmul(x, blocks, index, *format);

        /// `[weight, optional velocity, gradient]` to all but the last, after the step.
        SgdStep { params: SgdParams } = 64, "sgd_step", FLOAT,
            all @ ([_, _] | [_, _, _]) =>
                layers::optimizer_step(&all[..all.len() - 1], all[all.len() - 1]);
        /// `[weight, first moment, second moment, gradient]` to all but the last, after the step.
        AdamStep { params: AdamParams } = 65, "adam_step", FLOAT,
            [weight, first, second, g] => layers::adam_step(params, &[weight, first, second], g);
    }
}
