//! Element-wise functions that follow from those of the core.

use std::f64::consts::{FRAC_PI_2, LN_2, LN_10, PI};

use tensor_ir::{MathOp, Meta, Op};

use super::Decomposed;
use crate::autodiff::{Backward, Derivative, each_input, keeping, upcasting};
use crate::{DType, Result, Tensor};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident => $op:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Result<Self> {
            self.apply(Op::Math { op: MathOp::$op }, &[])
        }
    )*};
}

impl Tensor {
    functions! {
        /// Rounds towards zero.
        trunc => Trunc;
        /// `e^x - 1`, exact near zero.
        expm1 => Expm1;
        /// The logarithm to base 2.
        log2 => Log2;
        /// The logarithm to base 10.
        log10 => Log10;
        /// The tangent.
        tan => Tan;
        /// The inverse sine.
        asin => Asin;
        /// The inverse cosine.
        acos => Acos;
        /// The inverse tangent.
        atan => Atan;
        /// The hyperbolic sine.
        sinh => Sinh;
        /// The hyperbolic cosine.
        cosh => Cosh;
        /// The inverse hyperbolic sine.
        asinh => Asinh;
        /// The inverse hyperbolic cosine.
        acosh => Acosh;
        /// The inverse hyperbolic tangent.
        atanh => Atanh;
    }

    /// The angle of the point `(x, self)`, from -π to π.
    pub fn atan2(&self, x: &Self) -> Result<Self> {
        self.apply(Op::Atan2, &[x])
    }

    /// `log(e^self + e^other)`, without the overflow.
    pub fn logaddexp(&self, other: &Self) -> Result<Self> {
        self.apply(Op::LogAddExp, &[other])
    }

    /// What division leaves over, with the sign of this tensor.
    pub fn fmod(&self, other: &Self) -> Result<Self> {
        if self.dtype().is_float() {
            // Unlike `abs`, this has a slope at zero.
            let is_negative = self.signbit()?;
            let flipped = |x: &Self| is_negative.where_cond(&x.neg()?, x);
            return flipped(&flipped(self)?.remainder(&other.abs()?)?);
        }
        // The least integer has no absolute value.
        let rest = self.remainder(other)?;
        let has_other_sign = self.lt(0)?.ne(&other.lt(0)?)?.logical_and(&rest.ne(0)?)?;
        has_other_sign.where_cond(&rest.sub(other)?, &rest)
    }

    /// Where the sign bit is set, as it is in -0.
    pub fn signbit(&self) -> Result<Self> {
        match self.dtype() {
            DType::F64 => self.bitcast(DType::I64)?.lt(0),
            DType::F32 => self.bitcast(DType::I32)?.lt(0),
            DType::F16 | DType::BF16 => self.bitcast(DType::I16)?.lt(0),
            _ => self.lt(0),
        }
    }

    /// These magnitudes with the signs of `other`.
    pub fn copysign(&self, other: &Self) -> Result<Self> {
        let y = self.signbit()?.ne(&other.signbit()?)?.where_cond(&self.neg()?, self)?;
        // As with `abs`, the slope at zero is none.
        if y.requires_grad() { self.eq(0)?.where_cond(&y.detach(), &y) } else { Ok(y) }
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let wide = |place: usize| inputs[place].clone().upcast();
    Ok(Some(vec![match op {
        Op::Math { op } => function(*op, &wide(0)?)?,
        Op::Atan2 => angle(&wide(0)?, &wide(1)?)?,
        Op::LogAddExp => {
            let (a, b) = (wide(0)?, wide(1)?);
            // The difference of two equal infinities is NaN.
            let gap = a.sub(&b)?.abs()?.masked_fill(&a.eq(&b)?, 0)?;
            a.maximum(&b)?.add(&gap.neg()?.exp()?.log1p()?)?
        }
        _ => return Ok(None),
    }]))
}

fn function(op: MathOp, x: &Tensor) -> Result<Tensor> {
    match op {
        MathOp::Trunc => x.lt(0)?.where_cond(&x.ceil()?, &x.floor()?),
        MathOp::Expm1 => x.mul(0.5)?.tanh() * x.exp()?.add(1)?,
        MathOp::Log2 => logarithm(x, 2.0),
        MathOp::Log10 => logarithm(x, 10.0),
        MathOp::Tan => x.sin()? / x.cos()?,
        MathOp::Asin => angle(x, &one_minus_square(x)?.sqrt()?),
        MathOp::Acos => angle(&one_minus_square(x)?.sqrt()?, x),
        MathOp::Atan => angle(x, &x.ones_like()?),
        MathOp::Sinh => x.tanh()? * x.cosh()?,
        MathOp::Cosh => {
            // `e^x` overflows before its half does.
            let root = x.abs()?.mul(0.5)?.exp()?;
            root.mul(0.5)? * &root + (0.5 / root.square()?)?
        }
        MathOp::Asinh => {
            let size = x.abs()?;
            let square = size.square()?;
            let small = (&size + &square / square.add(1)?.sqrt()?.add(1)?)?.log1p()?;
            or_log_of_double(&size, &small)?.copysign(x)
        }
        MathOp::Acosh => {
            let over = x.sub(1)?;
            or_log_of_double(x, &(over.sqrt()? * x.add(1)?.sqrt()? + over)?.log1p()?)
        }
        MathOp::Atanh => (x.log1p()? - x.neg()?.log1p()?)?.mul(0.5),
    }
}

/// `small`, but `log(2x)` where `x` is so large that its square could overflow.
fn or_log_of_double(x: &Tensor, small: &Tensor) -> Result<Tensor> {
    x.gt(1e9)?.where_cond(&x.log()?.add(LN_2)?, small)
}

/// `1 - x²`, which loses no digits near 1.
fn one_minus_square(x: &Tensor) -> Result<Tensor> {
    (1.0 - x)? * x.add(1)?
}

/// It is an integer for a power of `base`.
fn logarithm(x: &Tensor, base: f64) -> Result<Tensor> {
    let near = x.log()?.div(base.ln())?;
    let whole = near.round()?;
    x.full_like(base)?.pow(&whole)?.eq(x)?.where_cond(&whole, &near)
}

fn angle(y: &Tensor, x: &Tensor) -> Result<Tensor> {
    let (up, across) = (y.abs()?, x.abs()?);
    // The tangent of an angle of at most 45°. Two infinities make that, and two zeros none.
    let slope = up.minimum(&across)?.div(&up.maximum(&across)?)?;
    let mut slope = up.eq(&across)?.where_cond(&up.ne(0)?.to_dtype(y.dtype())?, &slope)?;
    for _ in 0..2 {
        slope = slope.div(&slope.square()?.add(1)?.sqrt()?.add(1)?)?;
    }
    // The angle is now a quarter, for which the Taylor series is short.
    let terms = if y.dtype() == DType::F64 { 12 } else { 6 };
    let step = slope.square()?.neg()?;
    let mut series = slope.zeros_like()?;
    for term in (0..terms).rev() {
        series = series.mul(&step)?.add(4.0 / f64::from(2 * term + 1))?;
    }
    let angle = series.mul(&slope)?;
    let angle = up.gt(&across)?.where_cond(&(FRAC_PI_2 - &angle)?, &angle)?;
    x.signbit()?.where_cond(&(PI - &angle)?, &angle)?.copysign(y)
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    match op {
        Op::Math { op } => each_input(inputs, |_| Ok(derivative(*op, inputs[0], y))),
        Op::Atan2 => each_input(inputs, |place| {
            let (up, across) = (inputs[0], inputs[1]);
            Ok(upcasting!(up, across => |g| {
                let square = (up.square()? + across.square()?)?;
                let scale = square.reciprocal()?.masked_fill(&square.eq(0)?, 0)?;
                (if place == 0 { across } else { up.neg()? }) * scale * g
            }))
        }),
        Op::LogAddExp => each_input(inputs, |place| {
            let (own, other) = (inputs[place], inputs[1 - place]);
            Ok(upcasting!(own, other => |g| own.sub(&other)?.sigmoid() * g))
        }),
        _ => return Ok(None),
    }
    .map(Some)
}

fn derivative(op: MathOp, x: &Tensor, y: &Tensor) -> Derivative {
    match op {
        MathOp::Trunc => keeping!(=> |g| g.zeros_like()),
        MathOp::Expm1 => upcasting!(x => |g| x.exp() * g),
        MathOp::Log2 => upcasting!(x => |g| g / x.mul(LN_2)),
        MathOp::Log10 => upcasting!(x => |g| g / x.mul(LN_10)),
        MathOp::Tan => upcasting!(y => |g| y.square()?.add(1) * g),
        MathOp::Asin => upcasting!(x => |g| one_minus_square(&x)?.rsqrt() * g),
        MathOp::Acos => upcasting!(x => |g| one_minus_square(&x)?.rsqrt()?.neg() * g),
        MathOp::Atan => upcasting!(x => |g| g / x.square()?.add(1)),
        MathOp::Sinh => upcasting!(x => |g| x.cosh() * g),
        MathOp::Cosh => upcasting!(x => |g| x.sinh() * g),
        MathOp::Asinh => upcasting!(x => |g| x.square()?.add(1)?.rsqrt() * g),
        MathOp::Acosh => upcasting!(x => |g| one_minus_square(&x)?.neg()?.rsqrt() * g),
        MathOp::Atanh => upcasting!(x => |g| g / one_minus_square(&x)),
    }
}
