//! The members of each family of ops. A backend that has a family matches on all of its members,
//! so a function that should need no kernel joins a family outside the core.

use super::table::members;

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
        /// Ties round to even.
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

    /// A function of one element that follows from those of [`UnaryOp`].
    MathOp {
        Trunc = 0, "trunc", FLOAT;
        Expm1 = 1, "expm1", FLOAT;
        Log2 = 2, "log2", FLOAT;
        Log10 = 3, "log10", FLOAT;
        Tan = 4, "tan", FLOAT;
        Asin = 5, "asin", FLOAT;
        Acos = 6, "acos", FLOAT;
        Atan = 7, "atan", FLOAT;
        Sinh = 8, "sinh", FLOAT;
        Cosh = 9, "cosh", FLOAT;
        Asinh = 10, "asinh", FLOAT;
        Acosh = 11, "acosh", FLOAT;
        Atanh = 12, "atanh", FLOAT;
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
        BitAnd = 12, "bitwise_and", INT;
        BitOr = 13, "bitwise_or", INT;
        BitXor = 14, "bitwise_xor", INT;
        /// A count that is negative, or past the dtype's bits, gives 0.
        ShiftLeft = 15, "bitwise_left_shift", INT;
        /// It fills with the sign, and such a count leaves nothing else.
        ShiftRight = 16, "bitwise_right_shift", INT;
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

    /// How a scatter joins an element of its source with the one that is there.
    ScatterOp {
        /// The last in the index's order stays.
        Set = 0, "scatter", ALL;
        Add = 1, "scatter_add", NUMBER;
        Mul = 2, "scatter_mul", NUMBER;
        /// NaN wins.
        Max = 3, "scatter_max", NUMBER;
        /// NaN wins.
        Min = 4, "scatter_min", NUMBER;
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
