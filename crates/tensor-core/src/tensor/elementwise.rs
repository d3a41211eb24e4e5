//! Element-wise math, comparison and logic.

use tensor_ir::{BinaryOp, CompareOp, Op, UnaryOp};

use crate::{DType, Result, Scalar, Tensor};

/// The other side of an element-wise op: a `&Tensor`, which is broadcast, or a number.
///
/// Dtypes never change by themselves. A tensor must have the dtype of the first, and a number
/// must be a value of it.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a>(Side<'a>);

#[derive(Clone, Copy, Debug)]
enum Side<'a> {
    Tensor(&'a Tensor),
    Scalar(Scalar),
}

impl Operand<'_> {
    /// The tensor, or the number as one with the dtype and device of `like`.
    pub(super) fn to_tensor(self, like: &Tensor) -> Result<Tensor> {
        match self.0 {
            Side::Tensor(tensor) => Ok(tensor.clone()),
            Side::Scalar(scalar) => Tensor::full([], scalar, like.dtype(), &like.device()),
        }
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Side::Tensor(tensor))
    }
}

impl<S: Into<Scalar>> From<S> for Operand<'_> {
    fn from(scalar: S) -> Self {
        Self(Side::Scalar(scalar.into()))
    }
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident => $op:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Result<Self> {
            self.apply(Op::Unary { op: UnaryOp::$op }, &[])
        }
    )*};
}

macro_rules! with_operand {
    ($via:ident, $family:ident: $($(#[$doc:meta])* $name:ident => $op:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(&self, other: impl Into<Operand<'a>>) -> Result<Self> {
            self.$via($family::$op, other.into())
        }
    )*};
}

macro_rules! in_place {
    ($($name:ident => $op:ident, $plain:literal;)*) => {$(
        #[doc = concat!("Unlike PyTorch's, it changes no view or clone. It is [`", $plain, "`](Self::", $plain, ")")]
        /// in place: without a copy, unless the tensor is shared.
        pub fn $name<'a>(&mut self, other: impl Into<Operand<'a>>) -> Result<()> {
            self.binary_in_place(stringify!($name), BinaryOp::$op, other.into())
        }
    )*};
}

#[allow(clippy::should_implement_trait, reason = "the operators exist too; these take `&self`")]
impl Tensor {
    unary! {
        /// `-x`.
        neg => Neg;
        /// `|x|`.
        abs => Abs;
        /// -1, 0 or 1, by the sign.
        sign => Sign;
        /// `max(x, 0)`.
        relu => Relu;
        /// Rounds down.
        floor => Floor;
        /// Rounds up.
        ceil => Ceil;
        /// Rounds to the nearest integer, with ties to even.
        round => Round;
        /// `1 / x`.
        reciprocal => Reciprocal;
        /// The square root.
        sqrt => Sqrt;
        /// `1 / sqrt(x)`.
        rsqrt => Rsqrt;
        /// `e^x`.
        exp => Exp;
        /// The natural logarithm.
        log => Log;
        /// `log(1 + x)`, exact near zero.
        log1p => Log1p;
        /// The sine.
        sin => Sin;
        /// The cosine.
        cos => Cos;
        /// The hyperbolic tangent.
        tanh => Tanh;
        /// The error function.
        erf => Erf;
        /// `1 / (1 + e^-x)`.
        sigmoid => Sigmoid;
        /// `x * sigmoid(x)`.
        silu => Silu;
        /// The Gaussian error linear unit.
        gelu => Gelu;
        /// [`gelu`](Self::gelu) by its approximation with `tanh`.
        gelu_tanh => GeluTanh;
        /// Unlike PyTorch's, it takes only `bool`: not.
        logical_not => Not;
    }

    with_operand! { binary, BinaryOp:
        /// `self + other`. Integers wrap on overflow.
        add => Add;
        /// `self - other`.
        sub => Sub;
        /// `self * other`.
        mul => Mul;
        /// Unlike PyTorch's, it takes only floats: `self / other`. Integers have
        /// [`floor_divide`](Self::floor_divide).
        div => Div;
        /// Unlike PyTorch's, it takes only integers: `self / other` rounded down. Division by zero
        /// poisons the result.
        floor_divide => FloorDivide;
        /// What division leaves over, with the sign of `other`.
        remainder => Remainder;
        /// `self` to the power `other`.
        pow => Pow;
        /// The larger of the two, or NaN if either is.
        maximum => Maximum;
        /// The smaller of the two, or NaN if either is.
        minimum => Minimum;
        /// Unlike PyTorch's, it takes only `bool`: and.
        logical_and => And;
        /// Unlike PyTorch's, it takes only `bool`: or.
        logical_or => Or;
        /// Unlike PyTorch's, it takes only `bool`: exclusive or.
        logical_xor => Xor;
        /// Unlike PyTorch's, it takes no `bool`: the and of each bit of integers.
        bitwise_and => BitAnd;
        /// Unlike PyTorch's, it takes no `bool`: the or of each bit of integers.
        bitwise_or => BitOr;
        /// Unlike PyTorch's, it takes no `bool`: the exclusive or of each bit of integers.
        bitwise_xor => BitXor;
        /// `self << other`. A count that is negative, or past the dtype's bits, gives 0.
        bitwise_left_shift => ShiftLeft;
        /// `self >> other`, filled with the sign. A count that is negative, or past the dtype's
        /// bits, leaves only that.
        bitwise_right_shift => ShiftRight;
    }

    with_operand! { compare, CompareOp:
        /// `self == other`, as `bool`.
        eq => Eq;
        /// `self != other`, as `bool`.
        ne => Ne;
        /// `self < other`, as `bool`.
        lt => Lt;
        /// `self <= other`, as `bool`.
        le => Le;
        /// `self > other`, as `bool`.
        gt => Gt;
        /// `self >= other`, as `bool`.
        ge => Ge;
    }

    in_place! {
        add_ => Add, "add";
        sub_ => Sub, "sub";
        mul_ => Mul, "mul";
        div_ => Div, "div";
    }

    /// Unlike PyTorch's, it takes no `bool`: each bit of integers, flipped.
    pub fn bitwise_not(&self) -> Result<Self> {
        self.bitwise_xor(&Self::zeros([], self.dtype(), &self.device())?.sub(1)?)
    }

    /// The same bytes as `dtype`, with no gradient; PyTorch's `view(dtype)`. If the sizes of the
    /// dtypes differ, the last dimension grows or shrinks.
    pub fn bitcast(&self, dtype: DType) -> Result<Self> {
        self.detach().apply(Op::Bitcast { dtype }, &[])
    }

    /// `x * x`.
    pub fn square(&self) -> Result<Self> {
        self.mul(self)
    }

    /// Where the element is NaN.
    pub fn isnan(&self) -> Result<Self> {
        self.ne(self)
    }

    /// Each element held between `min` and `max`.
    pub fn clamp<'a>(
        &self,
        min: impl Into<Operand<'a>>,
        max: impl Into<Operand<'a>>,
    ) -> Result<Self> {
        let held = self.maximum(min)?.minimum(max)?;
        // At a bound, all of the gradient is the element's own.
        if held.requires_grad() { held.eq(self)?.where_cond(self, &held) } else { Ok(held) }
    }

    /// Converts each element. Floats become integers by dropping their fraction.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { self.apply(Op::Cast { dtype }, &[]) }
    }

    /// Converts `f16` and `bf16` to `f32`, for a composite op whose steps would overflow or round.
    #[doc(hidden)]
    pub fn upcast(self) -> Result<Self> {
        match self.dtype() {
            DType::F16 | DType::BF16 => self.to_dtype(DType::F32),
            _ => Ok(self),
        }
    }

    /// PyTorch's function `where(self, if_true, if_false)`, and not its method, whose receiver is
    /// `if_true`: `if_true` where this `bool` tensor is true, and `if_false` elsewhere.
    pub fn where_cond(&self, if_true: &Self, if_false: &Self) -> Result<Self> {
        if_true.apply(Op::Where, &[if_false, self])
    }

    /// `value` where `mask` is true, and this tensor's element elsewhere.
    pub fn masked_fill(&self, mask: &Self, value: impl Into<Scalar>) -> Result<Self> {
        mask.where_cond(&Self::full([], value, self.dtype(), &self.device())?, self)
    }

    #[inline]
    pub(super) fn binary(&self, op: BinaryOp, other: Operand) -> Result<Self> {
        match other.0 {
            Side::Tensor(other) if Self::are_recorded(&[self, other]) => {
                self.apply(Op::Binary { op }, &[other])
            }
            Side::Tensor(other) => self
                .0
                .client()
                .run(Op::Binary { op }, &[&self.0, &other.0], crate::ops::decompose)
                .map(Self::untracked),
            Side::Scalar(scalar) => {
                self.apply(Op::BinaryScalar { op, scalar, reversed: false }, &[])
            }
        }
    }

    fn compare(&self, op: CompareOp, other: Operand) -> Result<Self> {
        match other.0 {
            Side::Tensor(other) => self.apply(Op::Compare { op }, &[other]),
            Side::Scalar(scalar) => self.apply(Op::CompareScalar { op, scalar }, &[]),
        }
    }

    fn binary_in_place(&mut self, name: &str, op: BinaryOp, other: Operand) -> Result<()> {
        match other.0 {
            Side::Tensor(other) => {
                match self.0.meta().shape.broadcast(other.shape()) {
                    Ok(shape) if *shape != *self.shape() => Err(self
                        .misuse(name, format_args!("{} would change its shape", other.0.meta()))),
                    _ => self.update(Op::Binary { op }, &[other]),
                }
            }
            Side::Scalar(scalar) => {
                self.update(Op::BinaryScalar { op, scalar, reversed: false }, &[])
            }
        }
    }
}
