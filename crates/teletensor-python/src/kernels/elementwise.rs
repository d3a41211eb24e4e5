//! Broadcasts the operands of an element-wise op, and lays its result out as PyTorch does.
//!
//! A result has its operands' order in memory. Programs rely on that when they `view` it, and the
//! op then runs in that order too.

use std::cmp::Ordering;

use smallvec::SmallVec;
use teletensor::{DType, Tensor};
use tensor_ir::{BinaryOp, Dims, Layout, Op, Shape};

use crate::argument::Argument;
use crate::error::{DECLINED, Outcome, require};
use crate::view::{View, dense, row_major};

pub struct Elementwise<'a> {
    first: &'a View,
    shape: Shape,
    /// From the outermost dimension in memory. None for row-major.
    order: Option<Dims>,
}

impl<'a> Elementwise<'a> {
    #[inline]
    pub fn new(operands: &[&'a Argument]) -> Outcome<Self> {
        let views = || operands.iter().copied().filter_map(|operand| operand.view().ok());
        let first = views().next().ok_or(DECLINED)?;
        let mut shape = Shape::new(first.dims())?;
        for view in views().skip(1) {
            if view.dims() != &*shape {
                shape = shape.broadcast(view.dims())?;
            }
        }
        let mut order = None;
        if shape.numel() > 0 && !views().all(|view| view.layout.is_contiguous()) {
            let layouts: SmallVec<[_; 3]> =
                views().map(|view| view.layout.expand(&shape)).collect();
            order = Some(memory_order(&shape, &layouts)).filter(|order| !order.is_sorted());
        }
        Ok(Self { first, shape, order })
    }

    /// An operand as `dtype`, with its dimensions in the order of the op.
    #[inline]
    pub fn tensor(&self, operand: &Argument, dtype: DType) -> Outcome<Tensor> {
        let Argument::Tensor(view) = operand else {
            return Ok(Tensor::full([], number(operand, dtype)?, dtype, self.first.device())?);
        };
        let value = match &self.order {
            Some(order) if view.rank() > 0 => {
                let added = std::iter::repeat_n((1, 0), order.len() - view.rank());
                let layout = Layout::of(view.layout.offset, added.chain(view.layout.axes()));
                view.tensor_at(&layout.permute(order.iter().copied()))?
            }
            _ => view.tensor()?,
        };
        Ok(if value.dtype() == dtype { value } else { value.to_dtype(dtype)? })
    }

    /// `a op b` in `dtype`. A number crosses the link inside the op.
    #[inline]
    pub fn binary(
        &self,
        op: BinaryOp,
        a: &Argument,
        b: &Argument,
        dtype: DType,
    ) -> Outcome<Tensor> {
        if a.view().is_err() && b.view().is_ok() {
            let op = Op::BinaryScalar { op, scalar: number(a, dtype)?, reversed: true };
            return Ok(self.tensor(b, dtype)?.apply(op, &[])?);
        }
        self.join(op, &self.tensor(a, dtype)?, b)
    }

    /// `x op operand`, in `x`'s dtype.
    #[inline]
    pub fn join(&self, op: BinaryOp, x: &Tensor, operand: &Argument) -> Outcome<Tensor> {
        Ok(if operand.view().is_ok() {
            x.apply(Op::Binary { op }, &[&self.tensor(operand, x.dtype())?])?
        } else {
            x.apply(
                Op::BinaryScalar { op, scalar: number(operand, x.dtype())?, reversed: false },
                &[],
            )?
        })
    }

    #[inline]
    pub fn finish(&self, value: Tensor) -> Outcome<Argument> {
        require(value.numel() == self.shape.numel())?;
        let layout = match &self.order {
            Some(order) => dense(&self.shape, order.iter().copied()),
            None => row_major(&self.shape),
        };
        View::holding(self.first.session(), value, layout).map(Argument::Tensor)
    }

    pub fn finish_as(&self, value: Tensor, dtype: DType) -> Outcome<Argument> {
        self.finish(value.to_dtype(dtype)?)
    }
}

#[inline]
fn number(operand: &Argument, dtype: DType) -> Outcome<teletensor::Scalar> {
    if dtype.is_float() { operand.scalar() } else { operand.element(dtype) }
}

/// The first operand that tells two dimensions apart decides. A broadcast one does not.
pub fn memory_order(shape: &[usize], layouts: &[Layout]) -> Dims {
    let compare = |inner: usize, outer: usize| {
        let strides = layouts.iter().map(|it| (it.strides()[inner], it.strides()[outer]));
        let by_size = shape[inner].cmp(&shape[outer]).max(Ordering::Equal);
        let mut verdicts =
            strides.filter(|(a, b)| *a > 0 && *b > 0).map(|(a, b)| a.cmp(&b).then(by_size));
        verdicts.find(|verdict| verdict.is_ne()).unwrap_or(Ordering::Equal)
    };
    // That is no total order, so the result depends on the sort, which is by insertion.
    let mut order: Dims = (0..shape.len()).rev().collect();
    for next in 1..order.len() {
        let mut moving = next;
        for place in (0..next).rev() {
            match compare(order[place], order[moving]) {
                Ordering::Greater => order.swap(place, std::mem::replace(&mut moving, place)),
                Ordering::Less => break,
                Ordering::Equal => {}
            }
        }
    }
    order.reverse();
    order
}
