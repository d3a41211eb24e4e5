//! Keeps from the kernels every number that PyTorch would assert on.
//!
//! On CUDA such an assert ruins the whole process. So a kernel gets its indices clamped, and its
//! results carry a pending error in case one was out of range.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use teletensor::backend::{BinaryOp, Meta, Op, RangeSubject};
use teletensor::{DType, Error, Result};

use super::context::Context;
use super::view::View;

/// Replaces each input of `op` that holds indices by one that is in range, as `i64`.
#[inline]
pub fn guard(cx: &mut Context, op: &Op, inputs: &mut [View]) -> Result<()> {
    match (op, inputs) {
        (Op::InRange { subject, start, end }, [x]) => within(cx, op, x, *subject, *start..*end),
        (
            &(Op::Gather { dim }
            | Op::Scatter { dim, .. }
            | Op::IndexSelect { dim }
            | Op::IndexAdd { dim }),
            [x, index, ..],
        ) => {
            let size = x.dims()[dim];
            clamp(cx, op, index, 0..size as i64, move |index| {
                format!("index {index} is out of range for dimension {dim}, of size {size}")
            })
        }
        (&Op::SliceAssignAt { dim }, [x, source, position]) => {
            let (size, len) = (x.dims()[dim], source.dims()[dim]);
            clamp(cx, op, position, 0..(size - len) as i64 + 1, move |start| match start {
                ..0 => format!("position {start} is out of range"),
                _ => format!(
                    "{len} elements at position {start} do not fit dimension {dim}, of size {size}"
                ),
            })
        }
        (Op::MaxPool2dGrad { size: [height, width], .. }, [_, indices]) => {
            within(cx, op, indices, RangeSubject::Index, 0..(height * width) as i64)
        }
        (Op::CacheWrite, [cache, source, position, table @ ..]) => {
            sequences(cx, op, cache, source, Some(position), table.first_mut())
        }
        (Op::Attention { params } | Op::AttentionGrad { params }, [q, k, rest @ ..]) => {
            let mut last = rest.iter_mut().rev();
            let table = if params.paged { last.next() } else { None };
            let position = if params.positioned { last.next() } else { None };
            sequences(cx, op, k, q, position, table)
        }
        (Op::Binary { op: BinaryOp::FloorDivide | BinaryOp::Remainder }, [_, divisor]) => {
            check_divisor(cx, op, divisor)
        }
        (
            Op::BinaryScalar { op: BinaryOp::FloorDivide | BinaryOp::Remainder, scalar, reversed },
            [x],
        ) => match reversed {
            true => check_divisor(cx, op, x),
            false if scalar.to_i64() == 0 && !x.dtype.is_float() => Err(division_by_zero()),
            false => Ok(()),
        },
        _ => Ok(()),
    }
}

/// Guards where `tokens` lie in `cache`.
fn sequences(
    cx: &mut Context,
    op: &Op,
    cache: &View,
    tokens: &View,
    position: Option<&mut View>,
    table: Option<&mut View>,
) -> Result<()> {
    let capacity = table.as_ref().map_or(1, |table| table.dims()[1]) * cache.dims()[2];
    if let Some(position) = position {
        let end = capacity.saturating_sub(tokens.dims()[2]) as i64 + 1;
        within(cx, op, position, RangeSubject::Position, 0..end)?;
    }
    let blocks = 0..cache.dims()[0] as i64;
    table.map_or(Ok(()), |table| within(cx, op, table, RangeSubject::Block, blocks))
}

fn within(
    cx: &mut Context,
    op: &Op,
    x: &mut View,
    subject: RangeSubject,
    allowed: Range<i64>,
) -> Result<()> {
    let Range { start, end } = allowed;
    clamp(cx, op, x, allowed, move |value| subject.error_message(value, start, end))
}

fn clamp(
    cx: &mut Context,
    op: &Op,
    x: &mut View,
    allowed: Range<i64>,
    message: impl FnOnce(i64) -> String + 'static,
) -> Result<()> {
    if x.numel() == 0 {
        return cx.zeros(&Meta::new(x.dims(), DType::I64)?).map(|empty| *x = empty);
    }
    let distinct = x.unexpanded();
    let meta = Meta::new(distinct.dims(), DType::I64)?;
    let reserved = cx.budget.reserve(meta.bytes())?;
    let is_copied = x.dtype != DType::I64 || !distinct.layout.is_contiguous();
    let _scratch = cx.budget.reserve(if is_copied { meta.bytes() } else { 0 })?;
    let bounds = (allowed.start, allowed.end.saturating_sub(1));
    let clamped = cx.with_queue(|queue| {
        let arguments = (distinct.tensor(queue.py(), &cx.host)?, bounds);
        let clamped = queue.call_method1(intern!(queue.py(), "clamp"), arguments)?;
        Ok(View::of_result(&cx.host, clamped, &meta, reserved))
    })?;
    let (spec, is_empty) = (op.spec(), allowed.is_empty());
    // The queue has the check by now, and so must the faults, whatever else fails.
    cx.faults.add_check(allowed, move |value| Error::invalid(message(value)).context(spec));
    let clamped = super::interpreter::python(|_| clamped)?;
    if is_empty {
        // The check is sure to fail, and its error is the one that a read gets.
        return Err(Error::invalid("no index is in range"));
    }
    *x = clamped.with(clamped.layout.expand(x.dims()));
    Ok(())
}

/// The kernels divide by one where this finds an integer that is zero.
fn check_divisor(cx: &mut Context, op: &Op, divisor: &View) -> Result<()> {
    if divisor.dtype.is_float() {
        return Ok(());
    }
    let distinct = divisor.unexpanded();
    let _scratch = cx.budget.reserve(distinct.numel() as u64)?;
    cx.with_queue(|queue| {
        queue.call_method1("check_divisor", (distinct.tensor(queue.py(), &cx.host)?,)).map(drop)
    })?;
    let spec = op.spec();
    cx.faults.add_check(0..1, move |_| division_by_zero().context(spec));
    Ok(())
}

fn division_by_zero() -> Error {
    Error::invalid("integer division by zero")
}
