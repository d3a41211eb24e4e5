//! The members of each family, on single numbers. No `match` on them has a catch-all arm.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use teletensor::backend::{BinaryOp, CompareOp, RandomOp, UnaryOp};
use teletensor::{DType, Error, Result};

use crate::array::Number::{self, Float, Int};

pub fn unary(op: UnaryOp, number: Number) -> Number {
    let x = number.float();
    let either = |float: f64, int: fn(i64) -> i64| match number {
        Float(_) => Float(float),
        Int(value) => Int(int(value)),
    };
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match op {
        UnaryOp::Neg => either(-x, i64::wrapping_neg),
        UnaryOp::Abs => either(x.abs(), i64::wrapping_abs),
        UnaryOp::Sign => Int(i64::from(x > 0.0) - i64::from(x < 0.0)),
        UnaryOp::Relu => either(if x < 0.0 { 0.0 } else { x }, |value| value.max(0)),
        UnaryOp::Floor => Float(x.floor()),
        UnaryOp::Ceil => Float(x.ceil()),
        UnaryOp::Round => Float(x.round_ties_even()),
        UnaryOp::Reciprocal => Float(x.recip()),
        UnaryOp::Sqrt => Float(x.sqrt()),
        UnaryOp::Rsqrt => Float(x.sqrt().recip()),
        UnaryOp::Exp => Float(x.exp()),
        UnaryOp::Log => Float(x.ln()),
        UnaryOp::Log1p => Float(x.ln_1p()),
        UnaryOp::Sin => Float(x.sin()),
        UnaryOp::Cos => Float(x.cos()),
        UnaryOp::Tanh => Float(x.tanh()),
        UnaryOp::Erf => Float(libm::erf(x)),
        UnaryOp::Sigmoid => Float(sigmoid(x)),
        UnaryOp::Silu => Float(x * sigmoid(x)),
        UnaryOp::Gelu => Float(0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2))),
        UnaryOp::GeluTanh => {
            Float(x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)))
        }
        UnaryOp::Not => Int(number.int() ^ 1),
    }
}

pub fn binary(op: BinaryOp, left: Number, right: Number) -> Result<Number> {
    let (x, y) = (left.float(), right.float());
    let (a, b) = (left.int(), right.int());
    let is_float = matches!(left, Float(_));
    let either = |float: f64, int: i64| if is_float { Float(float) } else { Int(int) };
    let quotient = || {
        if b == 0 {
            return Err(Error::invalid("integer division by zero"));
        }
        Ok(a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)))
    };
    let shift = u32::try_from(b).unwrap_or(u32::MAX);
    Ok(match op {
        BinaryOp::Add => either(x + y, a.wrapping_add(b)),
        BinaryOp::Sub => either(x - y, a.wrapping_sub(b)),
        BinaryOp::Mul => either(x * y, a.wrapping_mul(b)),
        BinaryOp::Div => Float(x / y),
        BinaryOp::FloorDivide => Int(quotient()?),
        BinaryOp::Remainder if is_float => match x % y {
            rest if rest != 0.0 && (rest < 0.0) != (y < 0.0) => Float(rest + y),
            rest => Float(rest),
        },
        BinaryOp::Remainder => Int(a.wrapping_sub(quotient()?.wrapping_mul(b))),
        BinaryOp::Pow if is_float => Float(x.powf(y)),
        BinaryOp::Pow if b < 0 && a.unsigned_abs() != 1 => Int(0),
        BinaryOp::Pow => Int((0..64).rev().fold(1i64, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
        })),
        BinaryOp::Maximum if right > left || y.is_nan() => right,
        BinaryOp::Minimum if right < left || y.is_nan() => right,
        BinaryOp::Maximum | BinaryOp::Minimum => left,
        BinaryOp::And | BinaryOp::BitAnd => Int(a & b),
        BinaryOp::Or | BinaryOp::BitOr => Int(a | b),
        BinaryOp::Xor | BinaryOp::BitXor => Int(a ^ b),
        BinaryOp::ShiftLeft => Int(a.unbounded_shl(shift)),
        BinaryOp::ShiftRight => Int(a.unbounded_shr(shift)),
    })
}

pub fn compare(op: CompareOp, a: Number, b: Number) -> bool {
    match op {
        CompareOp::Eq => a == b,
        CompareOp::Ne => a != b,
        CompareOp::Lt => a < b,
        CompareOp::Le => a <= b,
        CompareOp::Gt => a > b,
        CompareOp::Ge => a >= b,
    }
}

pub fn random(op: RandomOp, dtype: DType, seed: u64, counter: u64) -> f64 {
    let [a, b] = threefry(seed, counter).map(u64::from);
    // The first `bits` of the 64, as a fraction.
    let fraction = |word: u64, bits: u32| (word >> (64 - bits)) as f64 / (1u64 << bits) as f64;
    match op {
        RandomOp::Uniform => {
            let bits = match dtype {
                DType::F64 => f64::MANTISSA_DIGITS,
                DType::F32 => f32::MANTISSA_DIGITS,
                DType::F16 => 11,
                _ => 8,
            };
            fraction(a << 32 | b, bits)
        }
        RandomOp::Normal => {
            let radius = (-2.0 * (1.0 - fraction(a << 32, 24)).ln()).sqrt();
            radius * (TAU * fraction(b << 32, 24)).cos()
        }
    }
}

/// Threefry-2x32-20.
fn threefry(key: u64, counter: u64) -> [u32; 2] {
    let keys = [key as u32, (key >> 32) as u32, (key ^ key >> 32) as u32 ^ 0x1bd1_1bda];
    let mut words = [counter as u32, (counter >> 32) as u32];
    for round in 0..=20 {
        if round % 4 == 0 {
            let group = round / 4;
            words[0] = words[0].wrapping_add(keys[group % 3]);
            words[1] = words[1].wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
        }
        if round < 20 {
            words[0] = words[0].wrapping_add(words[1]);
            words[1] = words[1].rotate_left([13, 15, 26, 6, 17, 29, 16, 24][round % 8]) ^ words[0];
        }
    }
    words
}
