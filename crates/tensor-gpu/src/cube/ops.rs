//! The element-wise ops, for every dtype. Results are not yet rounded to it.

use cubecl::prelude::*;
use tensor_ir::{BinaryOp, CompareOp, DType, UnaryOp};

use super::bits::{self, Bits};
use super::float::{self, bits_of, of_bits, one, zero};
use super::functions;

#[cube]
pub fn is_nan(x: Bits, #[comptime] dtype: DType) -> bool {
    if comptime!(dtype == DType::F64) {
        float::is_nan::<f64>(of_bits::<f64>(x))
    } else if comptime!(dtype.is_float()) {
        float::is_nan::<f32>(of_bits::<f32>(x))
    } else {
        false.runtime()
    }
}

#[cube]
pub fn less(a: Bits, b: Bits, #[comptime] dtype: DType) -> bool {
    if comptime!(dtype == DType::F64) {
        float::less::<f64>(of_bits::<f64>(a), of_bits::<f64>(b))
    } else if comptime!(dtype.is_float()) {
        float::less::<f32>(of_bits::<f32>(a), of_bits::<f32>(b))
    } else {
        bits::less(a, b)
    }
}

#[cube]
pub fn equal(a: Bits, b: Bits, #[comptime] dtype: DType) -> bool {
    if comptime!(dtype == DType::F64) {
        float::equal::<f64>(of_bits::<f64>(a), of_bits::<f64>(b))
    } else if comptime!(dtype.is_float()) {
        float::equal::<f32>(of_bits::<f32>(a), of_bits::<f32>(b))
    } else {
        bits::equal(a, b)
    }
}

#[cube]
pub fn compare(a: Bits, b: Bits, #[comptime] op: CompareOp, #[comptime] dtype: DType) -> Bits {
    bits::truth(match op {
        CompareOp::Eq => equal(a, b, dtype),
        CompareOp::Ne => !equal(a, b, dtype),
        CompareOp::Lt => less(a, b, dtype),
        CompareOp::Le => less(a, b, dtype) | equal(a, b, dtype),
        CompareOp::Gt => less(b, a, dtype),
        CompareOp::Ge => less(b, a, dtype) | equal(a, b, dtype),
    })
}

#[cube]
fn float_unary<F: Float>(value: Bits, #[comptime] op: UnaryOp) -> Bits {
    let x = of_bits::<F>(value);
    bits_of::<F>(match op {
        UnaryOp::Neg => float::negated_if::<F>(true, x),
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sign => {
            let positive = select(float::less::<F>(zero::<F>(), x), one::<F>(), zero::<F>());
            select(float::less::<F>(x, zero::<F>()), -one::<F>(), positive)
        }
        UnaryOp::Relu => select(float::less::<F>(x, zero::<F>()), zero::<F>(), x),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => functions::round::<F>(x),
        UnaryOp::Reciprocal => one::<F>() / x,
        UnaryOp::Sqrt => functions::sqrt::<F>(x),
        UnaryOp::Rsqrt => one::<F>() / functions::sqrt::<F>(x),
        UnaryOp::Exp => functions::exp::<F>(x),
        UnaryOp::Log => functions::log::<F>(x),
        UnaryOp::Log1p => functions::log1p::<F>(x),
        UnaryOp::Sin => functions::sin::<F>(x),
        UnaryOp::Cos => functions::cos::<F>(x),
        UnaryOp::Tanh => functions::tanh::<F>(x),
        UnaryOp::Erf => functions::erf::<F>(x),
        UnaryOp::Sigmoid => functions::sigmoid::<F>(x),
        UnaryOp::Silu => x * functions::sigmoid::<F>(x),
        UnaryOp::Gelu => functions::gelu::<F>(x),
        UnaryOp::GeluTanh => functions::gelu_tanh::<F>(x),
        UnaryOp::Not => panic!("a float has no logical_not"),
    })
}

#[cube]
pub fn unary(x: Bits, #[comptime] op: UnaryOp, #[comptime] dtype: DType) -> Bits {
    if comptime!(dtype == DType::F64) {
        float_unary::<f64>(x, op)
    } else if comptime!(dtype.is_float()) {
        float_unary::<f32>(x, op)
    } else {
        match op {
            UnaryOp::Neg => bits::neg(x),
            UnaryOp::Abs => bits::abs(x),
            UnaryOp::Sign => {
                let size = bits::truth(!bits::is_zero(x));
                bits::choose(bits::is_negative(x), bits::neg(size), size)
            }
            UnaryOp::Relu => bits::choose(bits::is_negative(x), bits::unsigned(0u32), x),
            UnaryOp::Not => bits::unsigned(x.low ^ 1),
            _ => panic!("an integer has no {op:?}"),
        }
    }
}

/// A compiler takes floats for real numbers: it would make `x - x` zero though `x` is NaN, and
/// `x + y - y` into `x`.
#[cube]
fn float_binary<F: Float>(left: Bits, right: Bits, #[comptime] op: BinaryOp) -> Bits {
    let a = of_bits::<F>(left);
    let b = float::distinct::<F>(of_bits::<F>(right));
    bits_of::<F>(float::opaque::<F>(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Remainder => functions::remainder::<F>(a, b),
        BinaryOp::Pow => functions::pow::<F>(a, b),
        _ => panic!("a float has no {op:?}"),
    }))
}

#[cube]
pub fn binary(a: Bits, b: Bits, #[comptime] op: BinaryOp, #[comptime] dtype: DType) -> Bits {
    let is_order = comptime!(matches!(op, BinaryOp::Maximum | BinaryOp::Minimum));
    if comptime!(dtype == DType::F64 && !is_order) {
        float_binary::<f64>(a, b, op)
    } else if comptime!(dtype.is_float() && !is_order) {
        float_binary::<f32>(a, b, op)
    } else {
        match op {
            BinaryOp::Add => bits::add(a, b),
            BinaryOp::Sub => bits::sub(a, b),
            BinaryOp::Mul => bits::mul(a, b),
            BinaryOp::Div => panic!("an integer has no div"),
            BinaryOp::FloorDivide => bits::floor_divide(a, b),
            BinaryOp::Remainder => bits::sub(a, bits::mul(bits::floor_divide(a, b), b)),
            BinaryOp::Pow => bits::pow(a, b),
            BinaryOp::Maximum => bits::choose(less(a, b, dtype) | is_nan(b, dtype), b, a),
            BinaryOp::Minimum => bits::choose(less(b, a, dtype) | is_nan(b, dtype), b, a),
            BinaryOp::And | BinaryOp::BitAnd => bits::bits(a.low & b.low, a.high & b.high),
            BinaryOp::Or | BinaryOp::BitOr => bits::bits(a.low | b.low, a.high | b.high),
            BinaryOp::Xor | BinaryOp::BitXor => bits::bits(a.low ^ b.low, a.high ^ b.high),
            BinaryOp::ShiftLeft => bits::shift_left(a, b),
            BinaryOp::ShiftRight => bits::shift_right(a, b),
        }
    }
}
