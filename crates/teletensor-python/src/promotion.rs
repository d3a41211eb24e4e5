//! PyTorch's type promotion.

use teletensor::DType;

use crate::argument::Argument;
use crate::error::{DECLINED, Outcome};
use crate::torch::default_dtype;

pub fn promote(a: DType, b: DType) -> Outcome<DType> {
    use DType::*;
    Ok(match (a, b) {
        _ if a == b => a,
        _ if a.is_float() != b.is_float() => [a, b][usize::from(b.is_float())],
        (U32, _) | (_, U32) => return Err(DECLINED),
        (Bool, other) | (other, Bool) => other,
        (F16, BF16) | (BF16, F16) => F32,
        (U8, I8) | (I8, U8) => I16,
        _ => [a, b][usize::from(b.size() > a.size())],
    })
}

/// Whether a result of `from` may be written to a tensor of `to`.
#[inline]
pub fn can_cast(from: DType, to: DType) -> bool {
    category(from) <= category(to)
}

#[inline]
fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// `torch.result_type`. Tensors with dimensions decide, then those without, and then numbers. The
/// later count only where they are of a higher category.
#[inline]
pub fn result_type(operands: &[&Argument]) -> Outcome<DType> {
    let mut tiers = [None; 3];
    let mut has_float = false;
    for operand in operands {
        let (tier, dtype) = match operand {
            Argument::Tensor(view) => (usize::from(view.rank() == 0), view.dtype),
            Argument::HostScalar(_, dtype) => (1, *dtype),
            Argument::Bool(_) => (2, DType::Bool),
            Argument::Int(_) => (2, DType::I64),
            Argument::Float(_) => {
                has_float = true;
                continue;
            }
            Argument::None => continue,
            _ => return Err(DECLINED),
        };
        tiers[tier] = Some(tiers[tier].map_or(Ok(dtype), |known| promote(known, dtype))?);
    }
    let lift = |first, later| if category(later) > category(first) { later } else { first };
    match tiers.into_iter().flatten().reduce(lift) {
        Some(dtype) if dtype.is_float() || !has_float => Ok(dtype),
        _ => default_dtype(),
    }
}

/// The dtype of an op that turns integers into floats.
#[inline]
pub fn floating(dtype: DType) -> Outcome<DType> {
    if dtype.is_float() { Ok(dtype) } else { default_dtype() }
}

/// The dtype in which an op of several steps computes, so that half precision is rounded once.
#[inline]
pub fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}
