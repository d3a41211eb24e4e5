//! The op table: every primitive with its wire tag, its name and the dtypes it takes.

use serde::{Deserialize, Serialize};

use crate::op_table::{members, op_table};
use crate::{DType, DTypeSet, Dims, OpSpec, Quantization, Scalar};

op_table! {
    single {
        /// `[x]`, no output: does nothing, so that its `ReadWrite` use frees `x`.
        Drop = 0, "drop", ALL;
        /// `[]`: every element is `value`.
        Full { dims: Dims, dtype: DType, value: Scalar } = 1, "full", ALL;
        /// `[]`: element `i` is `start + i * step`.
        Arange { len: usize, dtype: DType, start: Scalar, step: Scalar } = 2, "arange", NUMBER;
        /// `[x]`: converts each element to `dtype`.
        Cast { dtype: DType } = 3, "cast", ALL;
        /// `[x]`: the same values, packed in a buffer that holds nothing else.
        Contiguous = 4, "contiguous", ALL;
        /// `[if_true, if_false, condition]`, all broadcast.
        Where = 5, "where", ALL;
        /// `[x]`: running sums along `dim`; `i64` for integers and `bool`.
        Cumsum { dim: usize } = 6, "cumsum", ALL;
        /// `[x]` to `[values, i64 indices]`: the first `k` of a stable sort, with NaN largest.
        Sort { dim: usize, descending: bool, k: usize } = 7, "sort", ALL;
        /// `[a, b]`, both of rank 2 or more, with the leading dimensions broadcast. `b` may be
        /// `f16` or `bf16` where `a` is `f32`. Sums of half-precision products are `f32`.
        Matmul = 8, "matmul", NUMBER;
        /// `[x]`: the same elements in another shape.
        Reshape { dims: Dims } = 9, "reshape", ALL;
        /// `[x]`: dimension `i` of the output is dimension `order[i]` of `x`.
        Permute { order: Dims } = 10, "permute", ALL;
        /// `[x]`: broadcasts to `dims`.
        Expand { dims: Dims } = 11, "expand", ALL;
        /// `[x]`: `len` elements along `dim`, from `start`, `step` apart.
        Slice { dim: usize, start: usize, len: usize, step: usize } = 12, "slice", ALL;
        /// `[x, source]`: `x` with `source` written at `starts`.
        SliceAssign { starts: Dims } = 13, "slice_assign", ALL;
        /// `[x, source, position]`: `x` with `source` written at `position` along `dim`.
        SliceAssignAt { dim: usize } = 14, "slice_assign_at", ALL;
        /// `[x, ...]`: joined along `dim`.
        Concat { dim: usize } = 15, "concat", ALL;
        /// `[x]`: each dimension grown at both ends with `value`.
        Pad { before: Dims, after: Dims, value: Scalar } = 16, "pad", ALL;
        /// `[x, index]`: the elements of `x` that `index` names along `dim`, in `index`'s shape.
        Gather { dim: usize } = 17, "gather", ALL;
        /// `[x, index, source]`: `x` with `source` added where `index` says along `dim`.
        ScatterAdd { dim: usize } = 18, "scatter_add", NUMBER;
        /// `[x, index]`: whole slices of `x`; the dimensions of `index` take the place of `dim`.
        IndexSelect { dim: usize } = 19, "index_select", ALL;
        /// `[x, cos, sin]`: rotates pairs along the last dimension, neighbours if `interleaved`
        /// and else one from each half. `cos` and `sin` broadcast to `x` with that dimension halved.
        Rope { interleaved: bool } = 20, "rope", FLOAT;
        /// `[q, k, v, mask if masked, position if positioned]`, as `[batch, heads, length, size]`.
        /// If `causal`, query `i` sees keys up to `position + i`. A `bool` mask says which keys
        /// take part; a float mask is added to the scores. A query that sees no key gives zeros.
        Attention { scale: f64, causal: bool, masked: bool, positioned: bool } = 21, "attention", FLOAT;
        /// `[x, weight, optional bias]`, as `[batch, in, h, w]`, `[out, in / groups, h, w]`, `[out]`.
        Conv2d { stride: [usize; 2], padding: [usize; 2], dilation: [usize; 2], groups: usize } = 22, "conv2d", FLOAT;
        /// `[...]`: an op that the server has registered by name. No backend sees it.
        Custom { call: Box<CustomCall> } = 23, "custom", ALL;
        /// `[x]`: its rows as `u8` blocks.
        Quantize { format: Quantization } = 24, "quantize", SINGLE;
        /// `[blocks]`: their `f32` values.
        Dequantize { format: Quantization } = 25, "dequantize", BYTE;
        /// `[a, blocks]`: each row of `a` times each row of a matrix of blocks. `a` may be rounded to
        /// blocks of eight bits first.
        QuantizedMatmul { format: Quantization } = 26, "matmul_quantized", SINGLE;
    }
    families {
        /// `[]`: element `i` is made from the Threefry-2x32-20 block of key `seed` and counter
        /// `counter + i`, so every backend draws the same numbers.
        Random { op: RandomOp, dims: Dims, dtype: DType, seed: u64, counter: u64 } = 32, "";
        /// `[x]`: a function of each element.
        Unary { op: UnaryOp } = 33, "";
        /// `[a, b]`, broadcast.
        Binary { op: BinaryOp } = 34, "";
        /// `[x]`: `x op scalar`, or `scalar op x` if `reversed`.
        BinaryScalar { op: BinaryOp, scalar: Scalar, reversed: bool } = 35, "_scalar";
        /// `[a, b]`, broadcast, to `bool`.
        Compare { op: CompareOp } = 36, "";
        /// `[x]`: `x op scalar`, to `bool`.
        CompareScalar { op: CompareOp, scalar: Scalar } = 37, "_scalar";
        /// `[x]`: folds each dimension `i` whose bit `1 << i` is set in `dims`.
        Reduce { op: ReduceOp, dims: u8, keepdim: bool } = 38, "";
        /// `[x]`: the `i64` index of the first extreme, or of the first NaN, along `dim`.
        ArgReduce { op: ArgReduceOp, dim: usize, keepdim: bool } = 39, "";
        /// `[x]`: along `dim`.
        Softmax { op: SoftmaxOp, dim: usize } = 40, "";
        /// `[x, weight, optional bias]`: over the last dimension. Weight and bias may be `f16` or
        /// `bf16` where `x` is `f32`.
        Norm { op: NormOp, eps: f64 } = 41, "";
        /// `[x]`: a sliding window over the last two dimensions. An average counts the padding.
        Pool2d { op: PoolOp, window: Window } = 42, "";
        /// `[x]`: the last two dimensions pooled to `size`.
        AdaptivePool2d { op: PoolOp, size: [usize; 2] } = 43, "_adaptive";
    }
}

members! {
    /// A distribution.
    RandomOp {
        /// Uniform on `[0, 1)`.
        Uniform = 0, "rand", FLOAT;
        /// Standard normal.
        Normal = 1, "randn", FLOAT;
    }

    /// A function of one element.
    UnaryOp {
        Neg = 0, "neg", NUMBER;
        Abs = 1, "abs", NUMBER;
        Sign = 2, "sign", NUMBER;
        Relu = 3, "relu", NUMBER;
        Floor = 4, "floor", FLOAT;
        Ceil = 5, "ceil", FLOAT;
        /// Halves go to the even neighbour.
        Round = 6, "round", FLOAT;
        Reciprocal = 7, "reciprocal", FLOAT;
        Sqrt = 8, "sqrt", FLOAT;
        Rsqrt = 9, "rsqrt", FLOAT;
        Exp = 10, "exp", FLOAT;
        Log = 11, "log", FLOAT;
        Log1p = 12, "log1p", FLOAT;
        Sin = 13, "sin", FLOAT;
        Cos = 14, "cos", FLOAT;
        Tanh = 15, "tanh", FLOAT;
        Erf = 16, "erf", FLOAT;
        Sigmoid = 17, "sigmoid", FLOAT;
        Silu = 18, "silu", FLOAT;
        Gelu = 19, "gelu", FLOAT;
        GeluTanh = 20, "gelu_tanh", FLOAT;
        Not = 21, "logical_not", BOOL;
    }

    /// A function of two elements. Integers wrap on overflow.
    BinaryOp {
        Add = 0, "add", NUMBER;
        Sub = 1, "sub", NUMBER;
        Mul = 2, "mul", NUMBER;
        Div = 3, "div", FLOAT;
        /// Division by zero is an error.
        FloorDivide = 4, "floor_divide", INT;
        /// It has the divisor's sign. Integer division by zero is an error.
        Remainder = 5, "remainder", NUMBER;
        Pow = 6, "pow", NUMBER;
        /// NaN wins.
        Maximum = 7, "maximum", NUMBER;
        /// NaN wins.
        Minimum = 8, "minimum", NUMBER;
        And = 9, "logical_and", BOOL;
        Or = 10, "logical_or", BOOL;
        Xor = 11, "logical_xor", BOOL;
    }

    /// A comparison.
    CompareOp {
        Eq = 0, "eq", ALL;
        Ne = 1, "ne", ALL;
        Lt = 2, "lt", ALL;
        Le = 3, "le", ALL;
        Gt = 4, "gt", ALL;
        Ge = 5, "ge", ALL;
    }

    /// A fold of many elements into one.
    ReduceOp {
        /// `i64` for integers and `bool`.
        Sum = 0, "sum", ALL;
        Mean = 1, "mean", FLOAT;
        /// `i64` for integers and `bool`.
        Prod = 2, "prod", ALL;
        /// NaN wins.
        Max = 3, "max", ALL;
        /// NaN wins.
        Min = 4, "min", ALL;
        Any = 5, "any", BOOL;
        All = 6, "all", BOOL;
    }

    /// Which extreme to find.
    ArgReduceOp {
        Max = 0, "argmax", NUMBER;
        Min = 1, "argmin", NUMBER;
    }

    /// A softmax or its logarithm.
    SoftmaxOp {
        Softmax = 0, "softmax", FLOAT;
        LogSoftmax = 1, "log_softmax", FLOAT;
    }

    /// A normalisation.
    NormOp {
        Layer = 0, "layer_norm", FLOAT;
        Rms = 1, "rms_norm", FLOAT;
    }

    /// What a pool takes from its window.
    PoolOp {
        Max = 0, "max_pool2d", FLOAT;
        Avg = 1, "avg_pool2d", FLOAT;
    }
}

/// A window that slides over two dimensions; each field is `[height, width]`. Like a variant of
/// [`Op`], it never gains a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The window's size.
    pub kernel: [usize; 2],
    /// How far it moves.
    pub stride: [usize; 2],
    /// What is added at both ends.
    pub padding: [usize; 2],
}

/// A call of a custom op.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CustomCall {
    /// The name that it is registered under.
    pub name: String,
    /// Its arguments, coded with postcard.
    pub arguments: Vec<u8>,
    /// The outputs that the caller expects. The op's own rule has to agree.
    pub outputs: Vec<(Dims, DType)>,
}

impl CustomCall {
    /// The most bytes of a name.
    pub const MAX_NAME: usize = 128;
    /// The most bytes of arguments.
    pub const MAX_ARGUMENTS: usize = 64 << 10;
    /// The most outputs.
    pub const MAX_OUTPUTS: usize = 64;
}

impl Op {
    /// How many tensors the op makes.
    #[inline]
    pub fn output_count(&self) -> usize {
        match self {
            Self::Drop => 0,
            Self::Sort { .. } => 2,
            Self::Custom { call } => call.outputs.len(),
            _ => 1,
        }
    }
}
