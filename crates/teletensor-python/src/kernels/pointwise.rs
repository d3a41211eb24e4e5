//! Element-wise math, comparisons, and activations with their gradients.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI};

use teletensor::{DType, Result, Tensor};
use tensor_ir::{BinaryOp, CompareOp, Op};

use super::elementwise::Elementwise;
use super::{Table, take};
use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::promotion::{floating, result_type, widened};
use crate::view::{View, remembered, row_major};

type Unary = fn(&Tensor) -> Result<Tensor>;

#[rustfmt::skip]
pub const KERNELS: Table = &[
    ("neg neg_", |a| unary(a, Tensor::neg)),
    ("abs abs_", |a| unary(a, Tensor::abs)),
    ("sign sign_ sgn sgn_", |a| unary(a, sign)),
    ("relu relu_", |a| unary(a, Tensor::relu)),
    ("silu silu_", |a| unary(a, Tensor::silu)),
    ("gelu gelu_", |a| unary(a, if is_tanh(&a[1])? { Tensor::gelu_tanh } else { Tensor::gelu })),
    ("isnan", |a| unary(a, Tensor::isnan)),
    ("signbit", |a| unary(a, |x| if x.dtype().is_float() { x.signbit() } else { x.lt(0) })),
    ("logical_not logical_not_", |a| unary(a, |x| x.to_dtype(DType::Bool)?.logical_not())),
    ("bitwise_not bitwise_not_", |a| unary(a, bitwise_not)),
    ("floor floor_", |a| rounding(a, Tensor::floor)),
    ("ceil ceil_", |a| rounding(a, Tensor::ceil)),
    ("round round_", |a| rounding(a, Tensor::round)),
    ("trunc trunc_", |a| rounding(a, Tensor::trunc)),
    ("reciprocal reciprocal_", |a| real(a, Tensor::reciprocal)),
    ("sqrt sqrt_", |a| real(a, Tensor::sqrt)),
    ("rsqrt rsqrt_", |a| real(a, Tensor::rsqrt)),
    ("exp exp_", |a| real(a, Tensor::exp)),
    ("expm1 expm1_", |a| real(a, Tensor::expm1)),
    ("log log_", |a| real(a, Tensor::log)),
    ("log1p log1p_", |a| real(a, Tensor::log1p)),
    ("log2 log2_", |a| real(a, Tensor::log2)),
    ("log10 log10_", |a| real(a, Tensor::log10)),
    ("sin sin_", |a| real(a, Tensor::sin)),
    ("cos cos_", |a| real(a, Tensor::cos)),
    ("tan tan_", |a| real(a, Tensor::tan)),
    ("asin asin_", |a| real(a, Tensor::asin)),
    ("acos acos_", |a| real(a, Tensor::acos)),
    ("atan atan_", |a| real(a, Tensor::atan)),
    ("sinh sinh_", |a| real(a, Tensor::sinh)),
    ("cosh cosh_", |a| real(a, Tensor::cosh)),
    ("tanh tanh_", |a| real(a, Tensor::tanh)),
    ("asinh asinh_", |a| real(a, Tensor::asinh)),
    ("acosh acosh_", |a| real(a, Tensor::acosh)),
    ("atanh atanh_", |a| real(a, Tensor::atanh)),
    ("erf erf_", |a| real(a, Tensor::erf)),
    ("sigmoid sigmoid_", |a| real(a, Tensor::sigmoid)),

    ("add.Tensor add_.Tensor", |a| add(BinaryOp::Add, &a[0], &a[1], &a[2])),
    ("sub.Tensor sub_.Tensor", |a| add(BinaryOp::Sub, &a[0], &a[1], &a[2])),
    ("rsub.Tensor", |a| add(BinaryOp::Sub, &a[1], &a[0], &a[2])),
    ("mul.Tensor mul_.Tensor", |a| binary(a, BinaryOp::Mul)),
    ("div.Tensor div_.Tensor", |a| divide(a, None)),
    ("div.Tensor_mode div_.Tensor_mode", |a| divide(a, a[2].optional(Argument::text)?)),
    ("floor_divide floor_divide_.Tensor", |a| divide(a, Some("floor"))),
    ("remainder.Tensor remainder_.Tensor remainder.Scalar_Tensor", |a| binary(a, BinaryOp::Remainder)),
    ("pow.Tensor_Tensor pow.Scalar pow_.Tensor", |a| binary(a, BinaryOp::Pow)),
    ("pow.Tensor_Scalar pow_.Scalar", power),
    ("maximum", |a| binary(a, BinaryOp::Maximum)),
    ("minimum", |a| binary(a, BinaryOp::Minimum)),
    ("bitwise_and.Tensor bitwise_and_.Tensor", |a| binary(a, BinaryOp::BitAnd)),
    ("bitwise_or.Tensor bitwise_or_.Tensor", |a| binary(a, BinaryOp::BitOr)),
    ("bitwise_xor.Tensor bitwise_xor_.Tensor", |a| binary(a, BinaryOp::BitXor)),
    ("bitwise_left_shift.Tensor bitwise_left_shift_.Tensor __lshift__.Tensor __lshift__.Scalar \
      __ilshift__.Tensor __ilshift__.Scalar", |a| binary(a, BinaryOp::ShiftLeft)),
    ("bitwise_right_shift.Tensor bitwise_right_shift_.Tensor __rshift__.Tensor __rshift__.Scalar \
      __irshift__.Tensor __irshift__.Scalar", |a| binary(a, BinaryOp::ShiftRight)),
    ("logical_and logical_and_", |a| binary_as(a, BinaryOp::And, DType::Bool)),
    ("logical_or logical_or_", |a| binary_as(a, BinaryOp::Or, DType::Bool)),
    ("logical_xor logical_xor_", |a| binary_as(a, BinaryOp::Xor, DType::Bool)),
    ("fmod.Tensor fmod_.Tensor", |a| of_two(a, Ok, Tensor::fmod)),
    ("atan2 atan2_", |a| of_two(a, floating, Tensor::atan2)),
    ("copysign.Tensor copysign_.Tensor", |a| of_two(a, floating, Tensor::copysign)),
    ("logaddexp", |a| of_two(a, Ok, Tensor::logaddexp)),

    ("eq.Tensor eq.Scalar eq_.Tensor eq_.Scalar", |a| compare(a, CompareOp::Eq)),
    ("ne.Tensor ne.Scalar ne_.Tensor ne_.Scalar", |a| compare(a, CompareOp::Ne)),
    ("lt.Tensor lt.Scalar lt_.Tensor lt_.Scalar", |a| compare(a, CompareOp::Lt)),
    ("le.Tensor le.Scalar le_.Tensor le_.Scalar", |a| compare(a, CompareOp::Le)),
    ("gt.Tensor gt.Scalar gt_.Tensor gt_.Scalar", |a| compare(a, CompareOp::Gt)),
    ("ge.Tensor ge.Scalar ge_.Tensor ge_.Scalar", |a| compare(a, CompareOp::Ge)),

    ("where.self", select),
    ("masked_fill.Scalar masked_fill.Tensor masked_fill_.Scalar masked_fill_.Tensor", masked_fill),
    ("clamp clamp_ clamp.Tensor clamp_.Tensor", |a| clamp(&a[0], &a[1], &a[2])),
    ("clamp_min clamp_min_ clamp_min.Tensor clamp_min_.Tensor", |a| clamp(&a[0], &a[1], &Argument::None)),
    ("clamp_max clamp_max_ clamp_max.Tensor clamp_max_.Tensor", |a| clamp(&a[0], &Argument::None, &a[1])),
    ("hardtanh hardtanh_", hardtanh),
    ("lerp.Scalar lerp_.Scalar lerp.Tensor lerp_.Tensor", lerp),
    ("addcmul addcmul_", |a| add_product(a, BinaryOp::Mul)),
    ("addcdiv addcdiv_", |a| add_product(a, BinaryOp::Div)),
    ("leaky_relu leaky_relu_", leaky_relu),

    ("threshold_backward", |a| gate(a, |x| Ok(x.le(a[2].scalar()?)?))),
    ("hardtanh_backward", |a| gate(a, |x| Ok(x.le(a[2].scalar()?)?.logical_or(&x.ge(a[3].scalar()?)?)?))),
    ("leaky_relu_backward", leaky_relu_backward),
    ("sigmoid_backward", |a| times_slope(a, |y| (1.0 - y)?.mul(y))),
    ("tanh_backward", |a| times_slope(a, |y| 1.0 - y.square()?)),
    ("silu_backward", |a| times_slope(a, |x| gated_slope(x, x))),
    ("gelu_backward", |a| times_slope(a, if is_tanh(&a[2])? { gelu_tanh_slope } else { gelu_slope })),
];

#[inline]
fn map(
    x: &Argument,
    dtype: DType,
    function: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Outcome<Argument> {
    let op = Elementwise::new(&[x])?;
    op.finish(function(&op.tensor(x, dtype)?)?)
}

fn unary(arguments: &[Argument], function: Unary) -> Outcome<Argument> {
    map(&arguments[0], arguments[0].view()?.dtype, function)
}

/// Integers become floats first.
fn real(arguments: &[Argument], function: Unary) -> Outcome<Argument> {
    map(&arguments[0], floating(arguments[0].view()?.dtype)?, function)
}

fn rounding(arguments: &[Argument], function: Unary) -> Outcome<Argument> {
    let dtype = arguments[0].view()?.dtype;
    require(dtype != DType::Bool)?;
    unary(arguments, if dtype.is_float() { function } else { Tensor::contiguous })
}

fn sign(x: &Tensor) -> Result<Tensor> {
    if x.dtype() == DType::Bool { x.contiguous() } else { x.sign() }
}

fn bitwise_not(x: &Tensor) -> Result<Tensor> {
    if x.dtype() == DType::Bool { x.logical_not() } else { x.bitwise_not() }
}

fn is_tanh(approximate: &Argument) -> Outcome<bool> {
    let name = approximate.text()?;
    require(matches!(name, "none" | "tanh")).map(|()| name == "tanh")
}

fn binary(arguments: &[Argument], op: BinaryOp) -> Outcome<Argument> {
    use BinaryOp::*;
    let dtype = result_type(&[&arguments[0], &arguments[1]])?;
    let op = match (dtype, op) {
        (DType::Bool, Maximum | BitOr) => Or,
        (DType::Bool, Mul | Minimum | BitAnd) => And,
        (DType::Bool, BitXor) => Xor,
        _ => op,
    };
    binary_as(arguments, op, dtype)
}

#[inline]
fn binary_as(arguments: &[Argument], op: BinaryOp, dtype: DType) -> Outcome<Argument> {
    let [a, b] = take(arguments)?;
    let both = Elementwise::new(&[a, b])?;
    both.finish(both.binary(op, a, b, dtype)?)
}

fn of_two(
    arguments: &[Argument],
    result: fn(DType) -> Outcome<DType>,
    function: fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Outcome<Argument> {
    let [a, b] = take(arguments)?;
    let dtype = result(result_type(&[a, b])?)?;
    let op = Elementwise::new(&[a, b])?;
    op.finish(function(&op.tensor(a, dtype)?, &op.tensor(b, dtype)?)?)
}

#[inline]
fn add(op: BinaryOp, a: &Argument, b: &Argument, alpha: &Argument) -> Outcome<Argument> {
    let dtype = result_type(&[a, b])?;
    let is_bool = |it: &Argument| result_type(&[it]).is_ok_and(|dtype| dtype == DType::Bool);
    require(op == BinaryOp::Add || !(is_bool(a) || is_bool(b)))?;
    let both = Elementwise::new(&[a, b])?;
    if matches!(alpha, Argument::Int(1)) || (dtype.is_float() && alpha.float()? == 1.0) {
        if let Some(count) = counted(op, a, b, dtype) {
            return count;
        }
        let op = if dtype == DType::Bool { BinaryOp::Or } else { op };
        return both.finish(both.binary(op, a, b, dtype)?);
    }
    require(alpha.int().is_ok() || (dtype.is_float() && alpha.flag().is_err()))?;
    let wide = widened(dtype);
    let scaled = both.join(BinaryOp::Mul, &both.tensor(b, wide)?, alpha)?;
    both.finish_as(both.tensor(a, wide)?.apply(Op::Binary { op }, &[&scaled])?, dtype)
}

/// A counter that this process knows, such as an optimizer's step, stays known.
#[inline]
fn counted(op: BinaryOp, a: &Argument, b: &Argument, dtype: DType) -> Option<Outcome<Argument>> {
    let counter = a.view().ok().filter(|view| view.rank() == 0 && view.dtype == dtype)?;
    let step = match b {
        Argument::Tensor(view) if view.rank() == 0 => view.known()?,
        _ => b.scalar().ok()?,
    };
    let sign = if op == BinaryOp::Add { 1 } else { -1 };
    let sum = match (dtype, counter.known()?, remembered(step, dtype)?) {
        (DType::F32 | DType::F64, count, step) => {
            (count.to_f64() + sign as f64 * step.to_f64()).into()
        }
        (DType::I64, count, step) => {
            count.to_i64().wrapping_add(step.to_i64().wrapping_mul(sign)).into()
        }
        _ => return None,
    };
    let result = View::empty(counter.session(), dtype, row_major(&[]));
    Some(result.and_then(|view| view.fill(sum).map(|()| Argument::Tensor(view))))
}

fn divide(arguments: &[Argument], rounding: Option<&str>) -> Outcome<Argument> {
    let [a, b] = take(arguments)?;
    let dtype = result_type(&[a, b])?;
    match (rounding, dtype.is_float()) {
        (None, _) => binary_as(arguments, BinaryOp::Div, floating(dtype)?),
        (Some("floor"), false) => binary_as(arguments, BinaryOp::FloorDivide, dtype),
        (Some("floor"), true) => of_two(arguments, Ok, floor_divide),
        (Some("trunc"), false) => of_two(arguments, Ok, |a, b| a.sub(&a.fmod(b)?)?.floor_divide(b)),
        (Some("trunc"), true) => of_two(arguments, Ok, |a, b| a.div(b)?.trunc()),
        _ => Err(DECLINED),
    }
}

/// As Python's `//`. The quotient itself may have been rounded up to a whole number.
fn floor_divide(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let dtype = a.dtype();
    let a = a.clone().upcast()?;
    let b = b.clone().upcast()?;
    let rest = a.fmod(&b)?;
    let is_past = rest.ne(0)?.logical_and(&rest.lt(0)?.ne(&b.lt(0)?)?)?;
    let floor = a.sub(&rest)?.div(&b)?.round()?.sub(&is_past.to_dtype(a.dtype())?)?;
    b.eq(0)?.where_cond(&a.div(&b)?, &floor)?.to_dtype(dtype)
}

fn power(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, exponent] = take(arguments)?;
    let dtype = result_type(&[x, exponent])?;
    let function: Unary = match exponent.float()? {
        2.0 => Tensor::square,
        0.5 => Tensor::sqrt,
        -0.5 => Tensor::rsqrt,
        1.0 => Tensor::contiguous,
        3.0 if widened(dtype) == dtype => |x| x.square()?.mul(x),
        -1.0 => Tensor::reciprocal,
        exponent if exponent < 0.0 && !dtype.is_float() => return Err(DECLINED),
        _ => return binary_as(arguments, BinaryOp::Pow, dtype),
    };
    map(x, dtype, function)
}

fn compare(arguments: &[Argument], op: CompareOp) -> Outcome<Argument> {
    let [a, b] = take(arguments)?;
    let dtype = result_type(&[a, b])?;
    let both = Elementwise::new(&[a, b])?;
    let x = both.tensor(a, dtype)?;
    both.finish(match b.element(dtype) {
        Ok(scalar) if widened(dtype) == dtype => x.apply(Op::CompareScalar { op, scalar }, &[])?,
        _ => x.apply(Op::Compare { op }, &[&both.tensor(b, dtype)?])?,
    })
}

fn select(arguments: &[Argument]) -> Outcome<Argument> {
    let [condition, a, b] = take(arguments)?;
    require(result_type(&[condition])? == DType::Bool)?;
    let dtype = result_type(&[a, b])?;
    let op = Elementwise::new(&[condition, a, b])?;
    let condition = op.tensor(condition, DType::Bool)?;
    op.finish(condition.where_cond(&op.tensor(a, dtype)?, &op.tensor(b, dtype)?)?)
}

/// Its result is contiguous.
fn masked_fill(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, mask, value] = take(arguments)?;
    let x = x.view()?;
    let value = match value {
        Argument::Tensor(value) if value.rank() == 0 => value.tensor()?.to_dtype(x.dtype)?,
        _ => Tensor::full([], value.element(x.dtype)?, x.dtype, x.device())?,
    };
    super::output(x, mask.tensor()?.where_cond(&value, &x.tensor()?)?)
}

fn clamp(x: &Argument, min: &Argument, max: &Argument) -> Outcome<Argument> {
    let dtype = result_type(&[x, min, max])?;
    let op = Elementwise::new(&[x, min, max])?;
    let bounds = [(BinaryOp::Maximum, min), (BinaryOp::Minimum, max)];
    let bounds = || bounds.into_iter().filter(|(_, bound)| !matches!(bound, Argument::None));
    require(bounds().count() > 0)?;
    op.finish(bounds().try_fold(op.tensor(x, dtype)?, |x, (kind, bound)| op.join(kind, &x, bound))?)
}

fn hardtanh(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, min, max] = take(arguments)?;
    let dtype = x.view()?.dtype;
    let bounds = (min.element(dtype)?, max.element(dtype)?);
    map(x, dtype, |x| x.clamp(bounds.0, bounds.1))
}

fn lerp(arguments: &[Argument]) -> Outcome<Argument> {
    let [start, end, weight] = take(arguments)?;
    let dtype = start.view()?.dtype;
    require(
        dtype.is_float() && end.view()?.dtype == dtype && result_type(&[start, weight])? == dtype,
    )?;
    let op = Elementwise::new(&[start, end, weight])?;
    let wide = widened(dtype);
    let start = op.tensor(start, wide)?;
    let end = op.tensor(end, wide)?;
    let mixed = match weight.scalar() {
        Ok(weight) => start.lerp(&end, weight)?,
        Err(_) => start.lerp(&end, &op.tensor(weight, wide)?)?,
    };
    op.finish_as(mixed, dtype)
}

/// `x + value * (a op b)`.
fn add_product(arguments: &[Argument], kind: BinaryOp) -> Outcome<Argument> {
    let [x, a, b, value] = take(arguments)?;
    let dtype = result_type(&[x, a, b])?;
    require(kind == BinaryOp::Mul || result_type(&[a, b])?.is_float())?;
    let op = Elementwise::new(&[x, a, b])?;
    let mut scaled = op.tensor(a, widened(dtype))?;
    if value.float()? != 1.0 {
        scaled = op.join(BinaryOp::Mul, &scaled, value)?;
    }
    op.finish_as(op.join(BinaryOp::Add, &op.join(kind, &scaled, b)?, x)?, dtype)
}

fn leaky_relu(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, slope] = take(arguments)?;
    let slope = slope.float()?;
    require(x.view()?.dtype.is_float())?;
    map(x, x.view()?.dtype, |x| x.leaky_relu(slope))
}

/// A backward op, from the gradient and a tensor that the forward op has saved.
fn backward(
    arguments: &[Argument],
    compute_in: fn(DType) -> DType,
    function: impl FnOnce(Tensor, Tensor) -> Outcome<Tensor>,
) -> Outcome<Argument> {
    let [gradient, saved] = take(arguments)?;
    let dtype = result_type(&[gradient, saved])?;
    let op = Elementwise::new(&[gradient, saved])?;
    let wide = compute_in(dtype);
    op.finish_as(function(op.tensor(gradient, wide)?, op.tensor(saved, wide)?)?, dtype)
}

fn gate(
    arguments: &[Argument],
    is_flat: impl FnOnce(Tensor) -> Outcome<Tensor>,
) -> Outcome<Argument> {
    backward(arguments, |dtype| dtype, |gradient, x| Ok(gradient.masked_fill(&is_flat(x)?, 0)?))
}

fn times_slope(arguments: &[Argument], slope: Unary) -> Outcome<Argument> {
    backward(arguments, widened, |gradient, saved| Ok(slope(&saved)?.mul(&gradient)?))
}

fn leaky_relu_backward(arguments: &[Argument]) -> Outcome<Argument> {
    let [_, _, slope, is_result] = take(arguments)?;
    let slope = slope.float()?;
    require(slope >= 0.0 || !is_result.flag()?)?;
    backward(arguments, |dtype| dtype, |g, x| Ok(x.gt(0)?.where_cond(&g, &g.mul(slope)?)?))
}

/// The slope of `x * sigmoid(u(x))`, from `u` and `x * u'`.
fn gated_slope(u: &Tensor, x_slope: &Tensor) -> Result<Tensor> {
    let gate = u.sigmoid()?;
    (1.0 - &gate)?.mul(x_slope)?.add(1)?.mul(&gate)
}

fn gelu_slope(x: &Tensor) -> Result<Tensor> {
    let density = x.square()?.mul(-0.5)?.exp()?.mul(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
    x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?.mul(0.5)?.add(&density.mul(x)?)
}

fn gelu_tanh_slope(x: &Tensor) -> Result<Tensor> {
    let linear = 2.0 * FRAC_2_PI.sqrt();
    let cubic = x.square()?.mul(linear * 0.044715)?;
    gated_slope(&cubic.add(linear)?.mul(x)?, &cubic.mul(3)?.add(linear)?.mul(x)?)
}
