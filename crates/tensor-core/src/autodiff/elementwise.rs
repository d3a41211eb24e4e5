//! The derivatives of element-wise ops. Where a function has a kink, they choose as PyTorch does.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI};

use tensor_ir::{BinaryOp, UnaryOp};

use super::rules::{Derivative, keeping, upcasting};
use crate::{Result, Scalar, Tensor};

/// The derivative of `y = op(x)`.
pub fn unary(op: UnaryOp, x: &Tensor, y: &Tensor) -> Option<Derivative> {
    Some(match op {
        UnaryOp::Sign | UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round => {
            keeping!(=> |g| g.zeros_like())
        }
        UnaryOp::Neg => keeping!(=> |g| g.neg()),
        UnaryOp::Abs => keeping!(x => |g| x.sign()? * g),
        UnaryOp::Relu => keeping!(y => |g| g.masked_fill(&y.le(0)?, 0)),
        UnaryOp::Reciprocal => upcasting!(y => |g| y.square()?.neg()? * g),
        UnaryOp::Sqrt => keeping!(y => |g| g / y.mul(2)),
        UnaryOp::Rsqrt => upcasting!(y => |g| y.square()?.mul(-0.5) * y * g),
        UnaryOp::Exp => keeping!(y => |g| g * y),
        UnaryOp::Log => keeping!(x => |g| g / x),
        UnaryOp::Log1p => upcasting!(x => |g| g / x.add(1)),
        UnaryOp::Sin => keeping!(x => |g| x.cos() * g),
        UnaryOp::Cos => keeping!(x => |g| x.sin()?.neg() * g),
        UnaryOp::Tanh => upcasting!(y => |g| (1.0 - y.square()?) * g),
        UnaryOp::Erf => upcasting!(x => |g| x.square()?.neg()?.exp()?.mul(FRAC_2_SQRT_PI) * g),
        UnaryOp::Sigmoid => upcasting!(y => |g| (1.0 - &y) * y * g),
        UnaryOp::Silu => upcasting!(x => |g| gated(&x, &x) * g),
        UnaryOp::Gelu => upcasting!(x => |g| {
            let density = x.square()?.mul(-0.5)?.exp()?.mul(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)?;
            (x.mul(FRAC_1_SQRT_2)?.erf()?.add(1)?.mul(0.5)? + density * x) * g
        }),
        // It is `x * sigmoid(a x + b x³)`.
        UnaryOp::GeluTanh => upcasting!(x => |g| {
            let a = 2.0 * FRAC_2_PI.sqrt();
            let cubic = x.square()?.mul(a * 0.044715)?;
            gated(&cubic.add(a)?.mul(&x)?, &cubic.mul(3)?.add(a)?.mul(&x)?) * g
        }),
        _ => return None,
    })
}

/// The derivative of `x * sigmoid(u)`, given `u` and `x` times its derivative.
fn gated(u: &Tensor, x_slope: &Tensor) -> Result<Tensor> {
    let gate = u.sigmoid()?;
    (1.0 - &gate)?.mul(x_slope)?.add(1) * gate
}

/// The derivative of `y = a op b` by `a` if `place` is 0, and else by `b`.
pub fn binary(op: BinaryOp, [a, b]: [&Tensor; 2], place: usize, y: &Tensor) -> Option<Derivative> {
    let (own, other) = if place == 0 { (a, b) } else { (b, a) };
    Some(match (op, place) {
        (BinaryOp::Add, _) | (BinaryOp::Sub | BinaryOp::Remainder, 0) => Box::new(Ok),
        (BinaryOp::Sub, _) => keeping!(=> |g| g.neg()),
        (BinaryOp::Mul, _) => keeping!(other => |g| g * other),
        (BinaryOp::Div, 0) => keeping!(b => |g| g / b),
        (BinaryOp::Div, _) => upcasting!(b, y => |g| y.div(&b)?.neg() * g),
        (BinaryOp::Remainder, _) => upcasting!(a, b, y => |g| y.sub(&a)?.div(&b)?.round() * g),
        (BinaryOp::Pow, 0) => {
            upcasting!(a, b => |g| a.pow(&b.sub(1)?)?.mul(&b)?.masked_fill(&b.eq(0)?, 0) * g)
        }
        (BinaryOp::Pow, _) => {
            upcasting!(a, b, y => |g| y.mul(&a.log()?)?.masked_fill(&a.eq(0)?.logical_and(&b.ge(0)?)?, 0) * g)
        }
        (BinaryOp::Maximum | BinaryOp::Minimum, _) => keeping!(own, other => |g| {
            let loses = if op == BinaryOp::Maximum { own.lt(&other) } else { own.gt(&other) };
            own.eq(&other)?.where_cond(&g.mul(0.5)?, &g)?.masked_fill(&loses?, 0)
        }),
        _ => return None,
    })
}

/// The derivative of `y = x op scalar`, or of `y = scalar op x` if `reversed`.
pub fn with_scalar(
    op: BinaryOp,
    x: &Tensor,
    scalar: Scalar,
    reversed: bool,
    y: &Tensor,
) -> Result<Option<Derivative>> {
    Ok(match (op, reversed) {
        (BinaryOp::Add | BinaryOp::Sub, _) => binary(op, [x, x], reversed.into(), y),
        (BinaryOp::Mul, _) => Some(keeping!(=> |g| g.mul(scalar))),
        (BinaryOp::Div, false) => Some(keeping!(=> |g| g.div(scalar))),
        _ => {
            let scalar = &Tensor::full([], scalar, x.dtype(), &x.device())?;
            binary(op, if reversed { [scalar, x] } else { [x, scalar] }, reversed.into(), y)
        }
    })
}
