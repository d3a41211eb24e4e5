//! Rules for attention and its cache.

use super::{broadcasts_to, dtype_in, four_dims, gradient_of, require, same_dtype, weight_dtype};
use crate::{AttentionParams, DType, DTypeSet, Error, Meta, Result, Shape};

const NAMES: &str = "batch, heads, length, size";

/// How many tokens of each of `batch` sequences a cache has room for.
fn capacity(cache: &Meta, table: Option<&Meta>, batch: usize) -> Result<usize> {
    let [sequences, _, len, _] = four_dims(cache, NAMES)?;
    let Some(table) = table else {
        require!(sequences == batch, "the batch sizes {batch} and {sequences} differ");
        return Ok(len);
    };
    dtype_in(table.dtype, DTypeSet::INDEX, "the block table")?;
    match *table.shape {
        [rows, blocks] if rows == batch => Ok(Shape::new(&[blocks, len])?.numel()),
        _ => Err(Error::invalid(format!("the block table is not [{batch}, blocks]"))),
    }
}

fn positions(at: &Meta, batch: usize) -> Result<()> {
    let fits = at.shape.numel() == 1 || *at.shape == [batch];
    require!(fits, "a position is one number, or one for each of {batch} sequences, not {at}");
    dtype_in(at.dtype, DTypeSet::INDEX, "the position")
}

pub fn attention(params: &AttentionParams, [q, k, v]: [&Meta; 3], rest: &[&Meta]) -> Result<Meta> {
    require!(rest.len() == params.optional_count(), "its optional inputs do not fit its flags");
    let [mask, position, table] = params.optional(rest).map(Option::<&&Meta>::copied);
    weight_dtype(q, k)?;
    same_dtype(k, v)?;
    let [batch, heads, queries, size] = four_dims(q, NAMES)?;
    let [_, key_heads, _, key_size] = four_dims(k, NAMES)?;
    let value_size = four_dims(v, NAMES)?[3];
    require!(k.shape[..3] == v.shape[..3], "keys and values differ in batch, heads or length");
    require!(size == key_size, "queries and keys differ in size");
    let grouped = heads.is_multiple_of(key_heads);
    require!(grouped, "{heads} query heads are no multiple of {key_heads} key heads");
    let scores = Shape::new(&[batch, heads, queries, capacity(k, table, batch)?])?;

    let needs_order = position.is_some() || params.window.is_some();
    require!(params.causal || !needs_order, "a position or a window needs causal attention");
    require!(params.window != Some(0), "the window is empty");
    if let Some(cap) = params.softcap {
        require!(cap > 0.0 && cap.is_finite(), "the soft cap is {cap}");
    }
    if let Some(position) = position {
        positions(position, batch)?;
    }
    if let Some(mask) = mask {
        if mask.dtype.is_float() {
            same_dtype(q, mask)?;
        } else {
            // A cast to floats would add the ones and zeros to the scores, and mask nothing.
            require!(
                mask.dtype == DType::Bool,
                "the mask is {}; make it bool with mask.ne(0), true for the keys that take part",
                mask.dtype
            );
        }
        broadcasts_to(mask, &scores)?;
    }
    Meta::new(&[batch, heads, queries, value_size], q.dtype)
}

pub fn attention_grad(
    params: &AttentionParams,
    qkv: [&Meta; 3],
    gradient: &Meta,
    rest: &[&Meta],
) -> Result<[Meta; 3]> {
    gradient_of(&attention(params, qkv, rest)?, gradient).map(|()| qkv.map(|it| *it))
}

pub fn cache_write(cache: &Meta, source: &Meta, at: &Meta, table: Option<&Meta>) -> Result<Meta> {
    weight_dtype(source, cache)?;
    let [batch, heads, len, size] = four_dims(source, NAMES)?;
    let room = capacity(cache, table, batch)?;
    let alike = cache.shape[1] == heads && cache.shape[3] == size;
    require!(alike, "the cache and the source differ in heads or size");
    require!(len <= room, "{len} tokens do not fit a cache of {room}");
    // With an empty output, no kernel would see that the table's entries are past the cache.
    require!(cache.shape.numel() > 0 || source.shape.numel() == 0, "the cache has no block");
    positions(at, batch).map(|()| *cache)
}
