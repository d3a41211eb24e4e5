//! Rules for views and for ops that move elements.

use smallvec::SmallVec;

use super::{
    MAX_INPUTS, broadcasts_to, dtype_in, last_dim, position, replace_dim, require, retyped,
    same_dtype, size_of,
};
use crate::{DType, DTypeSet, Dims, Meta, Result};

pub fn reshape(x: &Meta, dims: &[usize]) -> Result<Meta> {
    let out = Meta::new(dims, x.dtype)?;
    let (has, wants) = (x.shape.numel(), out.shape.numel());
    require!(has == wants, "{dims:?} has {wants} elements, not {has}");
    Ok(out)
}

pub fn permute(x: &Meta, order: &[usize]) -> Result<Meta> {
    let rank = x.shape.len();
    let complete = order.len() == rank && (0..rank).all(|dim| order.contains(&dim));
    require!(complete, "{order:?} does not name each of {rank} dimensions once");
    Meta::new(&order.iter().map(|&dim| x.shape[dim]).collect::<Dims>(), x.dtype)
}

pub fn expand(x: &Meta, dims: &[usize]) -> Result<Meta> {
    let out = Meta::new(dims, x.dtype)?;
    broadcasts_to(x, dims).map(|()| out)
}

pub fn slice(x: &Meta, dim: usize, start: usize, len: usize, step: usize) -> Result<Meta> {
    let size = size_of(x, dim)?;
    require!(step > 0, "the step is 0");
    let span = len.checked_sub(1).map_or(0, |n| n.saturating_mul(step).saturating_add(1));
    let end = start.saturating_add(span);
    require!(end <= size, "{start}..{end} is outside dimension {dim}, of size {size}");
    replace_dim(x, dim, &[len])
}

pub fn as_strided(x: &Meta, dims: &[usize], strides: &[usize], offset: usize) -> Result<Meta> {
    let out = Meta::new(dims, x.dtype)?;
    require!(x.shape.len() == 1, "its input must have one dimension");
    require!(strides.len() == dims.len(), "{} strides are given for {dims:?}", strides.len());
    if out.shape.numel() > 0 {
        let reach = |(&size, &stride): (&usize, &usize)| (size as u128 - 1) * stride as u128;
        let last = offset as u128 + dims.iter().zip(strides).map(reach).sum::<u128>();
        require!(
            last < x.shape[0] as u128,
            "sizes {dims:?} with strides {strides:?} from {offset} reach element {last}, outside \
             the tensor"
        );
    }
    Ok(out)
}

pub fn strided_assign(x: &Meta, source: &Meta, strides: &[usize], offset: usize) -> Result<Meta> {
    same_dtype(x, source)?;
    as_strided(x, &source.shape, strides, offset)?;
    if source.shape.numel() > 0 {
        let axes = strides.iter().copied().zip(source.shape.iter().copied());
        let mut axes: SmallVec<[_; 8]> = axes.filter(|(_, size)| *size > 1).collect();
        axes.sort_unstable();
        let mut reach = 0;
        for (stride, size) in axes {
            require!(stride > reach, "with strides {strides:?}, elements may overwrite each other");
            reach += (size - 1) * stride;
        }
    }
    Ok(*x)
}

pub fn nonzero(x: &Meta, count: usize) -> Result<Meta> {
    Meta::new(&[count, x.shape.len()], DType::I64)
}

pub fn search_sorted(sorted: &Meta, values: &Meta) -> Result<Meta> {
    same_dtype(sorted, values)?;
    last_dim(sorted)?;
    if sorted.shape.len() > 1 {
        same_but_for(sorted, values, sorted.shape.len() - 1)?;
    }
    Ok(retyped(values, DType::I64))
}

pub fn index_add(x: &Meta, index: &Meta, source: &Meta, dim: usize) -> Result<Meta> {
    let selected = index_select(x, index, dim)?;
    require!(selected == *source, "the source must be {selected}");
    Ok(*x)
}

pub fn slice_assign(x: &Meta, source: &Meta, starts: &[usize]) -> Result<Meta> {
    same_dtype(x, source)?;
    let rank = x.shape.len();
    require!(source.shape.len() == rank, "the ranks differ");
    require!(starts.len() == rank, "{} starts are given for rank {rank}", starts.len());
    for (dim, &start) in starts.iter().enumerate() {
        slice(x, dim, start, source.shape[dim], 1)?;
    }
    Ok(*x)
}

pub fn assign_at(x: &Meta, source: &Meta, at: &Meta, dim: usize) -> Result<Meta> {
    position(at)?;
    same_but_for(x, source, dim)?;
    slice(x, dim, 0, source.shape[dim], 1).map(|_| *x)
}

pub fn concat(first: &Meta, rest: &[&Meta], dim: usize) -> Result<Meta> {
    require!(rest.len() < MAX_INPUTS, "it takes at most {MAX_INPUTS} inputs");
    let mut size = size_of(first, dim)?;
    for other in rest {
        same_but_for(first, other, dim)?;
        size = size.saturating_add(other.shape[dim]);
    }
    replace_dim(first, dim, &[size])
}

fn same_but_for(a: &Meta, b: &Meta, dim: usize) -> Result<()> {
    same_dtype(a, b)?;
    size_of(a, dim)?;
    let agree = a.shape.len() == b.shape.len()
        && (0..a.shape.len()).all(|d| d == dim || a.shape[d] == b.shape[d]);
    require!(agree, "{:?} and {:?} differ outside dimension {dim}", a.shape, b.shape);
    Ok(())
}

pub fn pad(x: &Meta, before: &[usize], after: &[usize]) -> Result<Meta> {
    let rank = x.shape.len();
    require!(before.len() == rank && after.len() == rank, "the padding is not for rank {rank}");
    let grown = |d: usize| x.shape[d].saturating_add(before[d]).saturating_add(after[d]);
    Meta::new(&(0..rank).map(grown).collect::<Dims>(), x.dtype)
}

pub fn gather(x: &Meta, index: &Meta, dim: usize) -> Result<Meta> {
    dtype_in(index.dtype, DTypeSet::INDEX, "the index")?;
    size_of(x, dim)?;
    require!(index.shape.len() == x.shape.len(), "the index and the input differ in rank");
    let inside = (0..x.shape.len()).all(|d| d == dim || index.shape[d] <= x.shape[d]);
    require!(inside, "the index is larger than the input outside dimension {dim}");
    Ok(Meta { shape: index.shape, dtype: x.dtype })
}

pub fn scatter(x: &Meta, index: &Meta, source: &Meta, dim: usize) -> Result<Meta> {
    same_dtype(x, source)?;
    require!(index.shape == source.shape, "the index and the source differ in shape");
    gather(x, index, dim).map(|_| *x)
}

pub fn index_select(x: &Meta, index: &Meta, dim: usize) -> Result<Meta> {
    dtype_in(index.dtype, DTypeSet::INDEX, "the index")?;
    replace_dim(x, dim, &index.shape)
}
