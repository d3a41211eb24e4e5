//! Each unary and binary op, as a loop over one block of one compute type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tensor_ir::{BinaryOp, CompareOp, Error, ErrorKind, MathOp, Result, UnaryOp};

use crate::compute_type::ComputeType;
use crate::math::Real;
use crate::simd::Isa;

/// A compute type's element-wise functions. Each replaces `x` with its result.
pub trait Functions: ComputeType {
    fn unary(isa: Isa, op: UnaryOp, x: &mut [Self]) -> Result<()>;
    fn binary(isa: Isa, op: BinaryOp, x: &mut [Self], y: &[Self]) -> Result<()>;
}

impl Functions for f32 {
    fn unary(isa: Isa, op: UnaryOp, x: &mut [Self]) -> Result<()> {
        isa.vectorize(
            #[inline(always)]
            || real_unary(op, x),
        )
    }

    fn binary(isa: Isa, op: BinaryOp, x: &mut [Self], y: &[Self]) -> Result<()> {
        isa.vectorize(
            #[inline(always)]
            || real_binary(op, x, y),
        )
    }
}

impl Functions for f64 {
    fn unary(_: Isa, op: UnaryOp, x: &mut [Self]) -> Result<()> {
        real_unary(op, x)
    }

    fn binary(_: Isa, op: BinaryOp, x: &mut [Self], y: &[Self]) -> Result<()> {
        real_binary(op, x, y)
    }
}

impl Functions for i64 {
    fn unary(_: Isa, op: UnaryOp, x: &mut [Self]) -> Result<()> {
        use UnaryOp::*;
        match op {
            Neg => map!(x, |v| v.wrapping_neg()),
            Abs => map!(x, |v| v.wrapping_abs()),
            Sign => map!(x, |v| v.signum()),
            Relu => map!(x, |v| v.max(0)),
            Not => map!(x, |v| v ^ 1),
            Floor | Ceil | Round | Reciprocal | Sqrt | Rsqrt | Exp | Log | Log1p | Sin | Cos
            | Tanh | Erf | Sigmoid | Silu | Gelu | GeluTanh => return Err(wrong_dtype(op)),
        }
        Ok(())
    }

    fn binary(_: Isa, op: BinaryOp, x: &mut [Self], y: &[Self]) -> Result<()> {
        use BinaryOp::*;
        match op {
            Add => zip!(x, y, |a, b| a.wrapping_add(b)),
            Sub => zip!(x, y, |a, b| a.wrapping_sub(b)),
            Mul => zip!(x, y, |a, b| a.wrapping_mul(b)),
            FloorDivide | Remainder if y.contains(&0) => {
                return Err(Error::invalid("integer division by zero"));
            }
            FloorDivide => zip!(x, y, |a, b| floor_divide(a, b)),
            Remainder => zip!(x, y, |a, b| a.wrapping_sub(floor_divide(a, b).wrapping_mul(b))),
            Pow => zip!(x, y, |a, b| integer_power(a, b)),
            Maximum => zip!(x, y, |a, b| a.max(b)),
            Minimum => zip!(x, y, |a, b| a.min(b)),
            And | BitAnd => zip!(x, y, |a, b| a & b),
            Or | BitOr => zip!(x, y, |a, b| a | b),
            Xor | BitXor => zip!(x, y, |a, b| a ^ b),
            ShiftLeft => zip!(x, y, |a, b| if (0..64).contains(&b) { a << b } else { 0 }),
            ShiftRight => zip!(x, y, |a, b| a >> if (0..64).contains(&b) { b } else { 63 }),
            Div => return Err(wrong_dtype(op)),
        }
        Ok(())
    }
}

#[cold]
fn wrong_dtype(op: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Internal, format!("{op:?} was given a dtype that it does not take"))
}

// Macros and not closures, so that each loop is compiled with its caller's instruction set.
macro_rules! map {
    ($x:ident, |$v:ident| $result:expr) => {
        for slot in $x.iter_mut() {
            let $v = *slot;
            *slot = $result;
        }
    };
}
macro_rules! zip {
    ($x:ident, $y:ident, |$a:ident, $b:ident| $result:expr) => {
        for (slot, &$b) in $x.iter_mut().zip($y) {
            let $a = *slot;
            *slot = $result;
        }
    };
}
use {map, zip};

#[inline(always)]
fn real_unary<C: Real>(op: UnaryOp, x: &mut [C]) -> Result<()> {
    let constant = C::from_f64;
    match op {
        UnaryOp::Neg => map!(x, |v| -v),
        UnaryOp::Abs => map!(x, |v| v.abs()),
        UnaryOp::Floor => map!(x, |v| v.floor()),
        UnaryOp::Ceil => map!(x, |v| v.ceil()),
        UnaryOp::Round => map!(x, |v| v.round_to_even()),
        UnaryOp::Reciprocal => map!(x, |v| v.recip()),
        UnaryOp::Sqrt => map!(x, |v| v.sqrt()),
        UnaryOp::Rsqrt => map!(x, |v| v.sqrt().recip()),
        UnaryOp::Exp => map!(x, |v| v.fast_exp()),
        UnaryOp::Log => map!(x, |v| v.fast_ln()),
        UnaryOp::Log1p => map!(x, |v| v.ln_1p()),
        UnaryOp::Sin => map!(x, |v| v.sin()),
        UnaryOp::Cos => map!(x, |v| v.cos()),
        UnaryOp::Tanh => map!(x, |v| v.fast_tanh()),
        UnaryOp::Erf => map!(x, |v| v.fast_erf()),
        UnaryOp::Sigmoid => map!(x, |v| v.sigmoid()),
        UnaryOp::Silu => map!(x, |v| v / (C::ONE + (-v).fast_exp())),
        UnaryOp::Gelu => {
            map!(x, |v| constant(0.5) * v * (C::ONE + (v * constant(FRAC_1_SQRT_2)).fast_erf()))
        }
        // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
        UnaryOp::GeluTanh => {
            let scale = constant(2.0 * FRAC_2_PI.sqrt());
            map!(x, |v| v * (scale * (v + constant(0.044715) * v * v * v)).sigmoid());
        }
        UnaryOp::Relu => map!(x, |v| if v < C::ZERO { C::ZERO } else { v }),
        UnaryOp::Sign => map!(x, |v| C::from_bool(v > C::ZERO) - C::from_bool(v < C::ZERO)),
        UnaryOp::Not => return Err(wrong_dtype(op)),
    }
    Ok(())
}

pub fn math<C: Real>(op: MathOp, x: &mut [C]) {
    // The standard library's inverse hyperbolic functions overflow early, and lose digits.
    let exactly = |v: C, function: fn(f64) -> f64| C::from_f64(function(v.into_f64()));
    match op {
        MathOp::Trunc => map!(x, |v| v.trunc()),
        MathOp::Expm1 => map!(x, |v| v.exp_m1()),
        MathOp::Log2 => map!(x, |v| v.log2()),
        MathOp::Log10 => map!(x, |v| v.log10()),
        MathOp::Tan => map!(x, |v| v.tan()),
        MathOp::Asin => map!(x, |v| v.asin()),
        MathOp::Acos => map!(x, |v| v.acos()),
        MathOp::Atan => map!(x, |v| v.atan()),
        MathOp::Sinh => map!(x, |v| v.sinh()),
        MathOp::Cosh => map!(x, |v| v.cosh()),
        MathOp::Asinh => map!(x, |v| exactly(v, libm::asinh)),
        MathOp::Acosh => map!(x, |v| if v < C::ONE { C::nan() } else { exactly(v, libm::acosh) }),
        MathOp::Atanh => map!(x, |v| exactly(v, libm::atanh)),
    }
}

#[inline(always)]
fn real_binary<C: Real>(op: BinaryOp, x: &mut [C], y: &[C]) -> Result<()> {
    let two = C::from_f64(2.0);
    match op {
        BinaryOp::Add => zip!(x, y, |a, b| a + b),
        BinaryOp::Sub => zip!(x, y, |a, b| a - b),
        BinaryOp::Mul => zip!(x, y, |a, b| a * b),
        BinaryOp::Maximum => zip!(x, y, |a, b| a.larger(b)),
        BinaryOp::Minimum => zip!(x, y, |a, b| a.smaller(b)),
        BinaryOp::Div => zip!(x, y, |a, b| a / b),
        BinaryOp::Pow if y.iter().all(|b| *b == two) => map!(x, |a| a * a),
        // A square is the same wherever its block begins.
        BinaryOp::Pow => zip!(x, y, |a, b| if b == two { a * a } else { a.powf(b) }),
        BinaryOp::Remainder => zip!(x, y, |a, b| match a % b {
            rest if rest != C::ZERO && (rest < C::ZERO) != (b < C::ZERO) => rest + b,
            rest => rest,
        }),
        BinaryOp::FloorDivide
        | BinaryOp::And
        | BinaryOp::Or
        | BinaryOp::Xor
        | BinaryOp::BitAnd
        | BinaryOp::BitOr
        | BinaryOp::BitXor
        | BinaryOp::ShiftLeft
        | BinaryOp::ShiftRight => return Err(wrong_dtype(op)),
    }
    Ok(())
}

/// Replaces `x` with one where `x op y` holds, and zero elsewhere.
pub fn compare<C: ComputeType>(isa: Isa, op: CompareOp, x: &mut [C], y: &[C]) {
    isa.vectorize(
        #[inline(always)]
        || match op {
            CompareOp::Eq => zip!(x, y, |a, b| C::from_bool(a == b)),
            CompareOp::Ne => zip!(x, y, |a, b| C::from_bool(a != b)),
            CompareOp::Lt => zip!(x, y, |a, b| C::from_bool(a < b)),
            CompareOp::Le => zip!(x, y, |a, b| C::from_bool(a <= b)),
            CompareOp::Gt => zip!(x, y, |a, b| C::from_bool(a > b)),
            CompareOp::Ge => zip!(x, y, |a, b| C::from_bool(a >= b)),
        },
    );
}

/// Replaces `x` with `others` where `keeps` is zero.
pub fn select<C: ComputeType>(isa: Isa, x: &mut [C], others: &[C], keeps: &[C]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for ((value, &other), &keep) in x.iter_mut().zip(others).zip(keeps) {
                *value = std::hint::select_unpredictable(keep == C::ZERO, other, *value);
            }
        },
    );
}

fn floor_divide(a: i64, b: i64) -> i64 {
    a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0))
}

/// A negative power is rounded towards zero.
fn integer_power(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let (mut result, mut square, mut bits) = (1i64, base, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(square);
        }
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    result
}
