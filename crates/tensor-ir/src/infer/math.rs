//! Rules for element-wise math, reductions and matmuls.

use super::{
    dtype_in, fits, last_dim, replace_dim, require, retyped, same_dtype, size_of, weight_dtype,
};
use crate::{DType, DTypeSet, Dims, Error, Meta, Quantization, ReduceOp, Result, Scalar, Shape};

#[inline(always)]
pub fn binary(a: &Meta, b: &Meta) -> Result<Meta> {
    if a == b { Ok(*a) } else { broadcast(a, b) }
}

fn broadcast(a: &Meta, b: &Meta) -> Result<Meta> {
    same_dtype(a, b)?;
    Ok(Meta { shape: a.shape.broadcast(&b.shape)?, dtype: a.dtype })
}

pub fn compare_scalar(x: &Meta, scalar: Scalar) -> Result<Meta> {
    fits(scalar, if x.dtype.is_float() { x.dtype } else { DType::I64 })?;
    Ok(retyped(x, DType::Bool))
}

pub fn bitcast(x: &Meta, dtype: DType) -> Result<Meta> {
    dtype_in(dtype, DTypeSet::NUMBER, "its output")?;
    if dtype.size() == x.dtype.size() {
        return Ok(retyped(x, dtype));
    }
    let bytes = last_dim(x)?.saturating_mul(x.dtype.size());
    require!(bytes.is_multiple_of(dtype.size()), "a row of {bytes} bytes is not whole {dtype}s");
    replace_dim(&retyped(x, dtype), x.shape.len() - 1, &[bytes / dtype.size()])
}

pub fn fft(x: &Meta) -> Result<Meta> {
    require!(
        matches!(*x.shape, [.., len, 2] if len > 0),
        "its input is not [..., length, 2] with a length"
    );
    Ok(*x)
}

pub fn select(a: &Meta, b: &Meta, condition: &Meta) -> Result<Meta> {
    dtype_in(condition.dtype, DTypeSet::BOOL, "the condition")?;
    Ok(Meta { shape: binary(a, b)?.shape.broadcast(&condition.shape)?, dtype: a.dtype })
}

pub fn arange(len: usize, dtype: DType, start: Scalar, step: Scalar) -> Result<()> {
    if dtype.is_float() || len == 0 {
        return Ok(());
    }
    fits(start, dtype)?;
    fits(step, DType::I64)?;
    let last = i128::from(start.to_i64()) + (len - 1) as i128 * i128::from(step.to_i64());
    let last =
        i64::try_from(last).map_err(|_| Error::invalid(format!("{last} is past {dtype}")))?;
    fits(last.into(), dtype)
}

pub fn sum_dtype(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::I64 }
}

pub fn reduce(x: &Meta, op: ReduceOp, mask: u8, keepdim: bool) -> Result<Meta> {
    if let Some(highest) = mask.checked_ilog2() {
        size_of(x, highest as usize)?;
    }
    let mut dims = Dims::new();
    for (dim, &size) in x.shape.iter().enumerate() {
        if mask >> dim & 1 == 0 {
            dims.push(size);
            continue;
        }
        let needs_element = matches!(op, ReduceOp::Max | ReduceOp::Min);
        require!(size > 0 || !needs_element, "dimension {dim} is empty");
        dims.extend(keepdim.then_some(1));
    }
    let widens = matches!(op, ReduceOp::Sum | ReduceOp::Prod);
    Meta::new(&dims, if widens { sum_dtype(x.dtype) } else { x.dtype })
}

pub fn arg_reduce(x: &Meta, dim: usize, keepdim: bool) -> Result<Meta> {
    require!(size_of(x, dim)? > 0, "dimension {dim} is empty");
    Ok(Meta { dtype: DType::I64, ..replace_dim(x, dim, if keepdim { &[1] } else { &[] })? })
}

pub fn sort(x: &Meta, dim: usize, k: usize) -> Result<[Meta; 2]> {
    let size = size_of(x, dim)?;
    require!(k <= size, "k is {k}, and dimension {dim} has {size} elements");
    let values = replace_dim(x, dim, &[k])?;
    Ok([values, retyped(&values, DType::I64)])
}

pub fn matmul(a: &Meta, b: &Meta) -> Result<Meta> {
    weight_dtype(a, b)?;
    let ([a_batch @ .., m, k], [b_batch @ .., rows, n]) = (&*a.shape, &*b.shape) else {
        return Err(Error::invalid("both sides need at least two dimensions"));
    };
    require!(k == rows, "the inner sizes {k} and {rows} differ");
    let mut dims = Dims::from_slice(&Shape::new(a_batch)?.broadcast(b_batch)?);
    dims.extend([*m, *n]);
    Meta::new(&dims, a.dtype)
}

pub fn linear(x: &Meta, weight: &Meta, bias: &Meta) -> Result<Meta> {
    weight_dtype(x, weight)?;
    weight_dtype(x, bias)?;
    let ([.., k], &[n, len]) = (&*x.shape, &*weight.shape) else {
        return Err(Error::invalid("the weight must be a matrix, and the input have rows"));
    };
    require!(*k == len, "the inner sizes {k} and {len} differ");
    require!(*bias.shape == [n], "the bias must be [{n}]");
    replace_dim(x, x.shape.len() - 1, &[n])
}

pub fn expert_matmul(x: &Meta, weights: &Meta, index: &Meta) -> Result<Meta> {
    weight_dtype(x, weights)?;
    dtype_in(index.dtype, DTypeSet::INDEX, "the index")?;
    let (&[tokens, rows, k], &[_, inner, n], &[indexed, slots]) =
        (&*x.shape, &*weights.shape, &*index.shape)
    else {
        return Err(Error::invalid(
            "its inputs are not [tokens, slots or 1, in], [experts, in, out] and [tokens, slots]",
        ));
    };
    require!(k == inner, "the inner sizes {k} and {inner} differ");
    require!(tokens == indexed && (rows == slots || rows == 1), "the index does not fit the input");
    Meta::new(&[tokens, slots, n], x.dtype)
}

pub fn quantized_matmul(a: &Meta, blocks: &Meta, format: Quantization) -> Result<Meta> {
    dtype_in(blocks.dtype, DTypeSet::U8, "the weight")?;
    let ([.., k], &[n, len]) = (&*a.shape, &*format.values_of(&blocks.shape)?.shape) else {
        return Err(Error::invalid("the weight must be a matrix, and the input have rows"));
    };
    require!(*k == len, "the inner sizes {k} and {len} differ");
    replace_dim(a, a.shape.len() - 1, &[n])
}

pub fn quantized_expert_matmul(
    x: &Meta,
    blocks: &Meta,
    index: &Meta,
    format: Quantization,
) -> Result<Meta> {
    dtype_in(blocks.dtype, DTypeSet::U8, "the weights")?;
    let &[experts, n, k] = &*format.values_of(&blocks.shape)?.shape else {
        return Err(Error::invalid("the weights are not the blocks of [experts, out, in]"));
    };
    expert_matmul(x, &Meta::new(&[experts, k, n], DType::F32)?, index)
}
