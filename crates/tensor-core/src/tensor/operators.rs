//! `+ - * / %` and unary `-`. Each gives a `Result`, and takes one beside a tensor, so that
//! `&a * &b + &c` needs one `?`.

use std::ops::{Add, Div, Mul, Neg, Rem, Sub};

use tensor_ir::{BinaryOp, Op};

use crate::{Result, Tensor};

/// What can stand to the right of a tensor: a tensor, a `Result` of one, or a number.
pub trait RightSide {
    fn combine(self, op: BinaryOp, left: &Tensor) -> Result<Tensor>;
}

macro_rules! right_sides {
    ($($ty:ty),* => |$it:ident| $operand:expr) => {$(
        impl RightSide for $ty {
            fn combine(self, op: BinaryOp, left: &Tensor) -> Result<Tensor> {
                let $it = self;
                left.binary(op, $operand.into())
            }
        }
    )*};
}
right_sides!(&Tensor, f64, f32, i64, i32, u32, u8, usize => |it| it);
right_sides!(Tensor => |it| &it);
right_sides!(Result<Tensor> => |it| &it?);

macro_rules! operators {
    ($($trait:ident, $method:ident, $op:ident;)*) => {$(
        operators!(@left $trait, $method, $op, Tensor);
        operators!(@left $trait, $method, $op, &Tensor);
    )*};
    (@left $trait:ident, $method:ident, $op:ident, $tensor:ty) => {
        impl<R: RightSide> $trait<R> for $tensor {
            type Output = Result<Tensor>;

            fn $method(self, other: R) -> Result<Tensor> {
                other.combine(BinaryOp::$op, &self)
            }
        }

        impl $trait<$tensor> for Result<Tensor> {
            type Output = Result<Tensor>;

            fn $method(self, other: $tensor) -> Result<Tensor> {
                $trait::$method(self?, other)
            }
        }

        // One type of each kind, so that a literal on the left needs no suffix.
        operators!(@number $trait, $method, $op, $tensor, f64);
        operators!(@number $trait, $method, $op, $tensor, i64);
    };
    (@number $trait:ident, $method:ident, $op:ident, $tensor:ty, $number:ty) => {
        impl $trait<$tensor> for $number {
            type Output = Result<Tensor>;

            fn $method(self, tensor: $tensor) -> Result<Tensor> {
                tensor.apply(Op::BinaryScalar { op: BinaryOp::$op, scalar: self.into(), reversed: true }, &[])
            }
        }
    };
}

operators! {
    Add, add, Add;
    Sub, sub, Sub;
    Mul, mul, Mul;
    Div, div, Div;
    Rem, rem, Remainder;
}

impl Neg for &Tensor {
    type Output = Result<Tensor>;

    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl Neg for Tensor {
    type Output = Result<Tensor>;

    fn neg(self) -> Result<Tensor> {
        Tensor::neg(&self)
    }
}
