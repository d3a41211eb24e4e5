//! Scaled dot-product attention, a block of queries at a time and over visible keys only.

use half::{bf16, f16};
use tensor_ir::{AttentionParams, DType, Error, Meta, Result};

use super::matmul::{Factor, Matrix, MatrixMut, Tiles, as_right, as_rows, product};
use super::rowwise::softmax_row;
use crate::context::{BLOCK, Context};
use crate::lane::Lane;
use crate::maths::Real;
use crate::tensor::CpuTensor;

/// How many queries share one pass over the keys.
const QUERIES: usize = 48;

/// Which keys a query sees.
pub struct Visible<'a> {
    /// The position of the first query, if attention is causal.
    pub causal_from: Option<usize>,
    pub mask: Option<&'a CpuTensor>,
}

pub fn attention(
    cx: &Context,
    qkv: [&CpuTensor; 3],
    rest: &[CpuTensor],
    params: &AttentionParams,
    out: &Meta,
) -> Result<CpuTensor> {
    let [mask, position, _] = params.optional(rest);
    let position = position.map(super::index::position).transpose()?;
    let visible = Visible { causal_from: params.causal.then(|| position.unwrap_or(0)), mask };
    let scale = params.scale;
    match out.dtype {
        DType::F64 => attend::<f64>(cx, qkv, visible, scale, out),
        DType::F16 => attend::<f16>(cx, qkv, visible, scale, out),
        DType::BF16 => attend::<bf16>(cx, qkv, visible, scale, out),
        _ => attend::<f32>(cx, qkv, visible, scale, out),
    }
}

fn attend<W: Factor<Lane: Real>>(
    cx: &Context,
    [q, k, v]: [&CpuTensor; 3],
    Visible { causal_from, mask }: Visible,
    scale: f64,
    out: &Meta,
) -> Result<CpuTensor> {
    let (q, k, v) = (as_rows::<W::Lane>(cx, q)?, as_right(cx, k)?, as_right(cx, v)?);
    let (batch, heads, queries, size) = (q.dims()[0], q.dims()[1], q.dims()[2], q.dims()[3]);
    let (key_heads, keys, value_size) = (k.dims()[1], k.dims()[2], v.dims()[3]);
    if let Some(position) = causal_from.filter(|position| *position > keys.saturating_sub(queries))
    {
        return Err(Error::invalid(format!(
            "{queries} queries at position {position} reach past {keys} keys"
        )));
    }
    let mask = mask
        .map(|mask| (mask.dtype == DType::Bool, mask.broadcast(&[batch, heads, queries, keys])));
    let group = heads / key_heads;
    // With one query, the heads that share a key head are the rows of one product.
    let (rows, row_stride) = if queries == 1 {
        (group, q.layout.strides()[1])
    } else {
        (queries, q.layout.strides()[2])
    };
    let seen_by =
        |query: usize| causal_from.map_or(keys, |from| keys.min(from + query % queries + 1));
    let scale = W::Lane::from_f64(scale);

    let mut buffer = cx.buffer(out.shape.numel(), W::Lane::DTYPE)?;
    let tiles = Tiles::new(buffer.as_mut::<W::Lane>(), [rows, value_size], [QUERIES, value_size]);
    let work = (batch * heads * queries * seen_by(queries - 1)).saturating_mul(size + value_size);
    cx.tasks(tiles.len(), work, &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        // The first row's place among all of `[batch, heads, queries]`.
        let (first, count) = (tile.matrix * rows + tile.row, tile.out.rows());
        let (image, head) = (first / queries / heads, first / queries % heads);
        let seen = seen_by(first + count - 1);
        let of_head = |x| {
            Matrix::<W>::of(x, x.layout.only(0..2).offset_of(image * key_heads + head / group))
                .rows(0, seen)
        };
        let start = q.layout.only(0..3).offset_of(first);
        let block = Matrix::at(q.storage(), start, [count, size], [row_stride, 1]);

        let mut scores = cx.buffer(count.saturating_mul(seen), W::Lane::DTYPE)?;
        let scores = scores.as_mut::<W::Lane>();
        product(cx, block, of_head(&k).transposed(), &mut MatrixMut::new(scores, [count, seen]))?;
        let mut spare = Vec::new();
        for (query, row) in (first..).zip(scores.chunks_mut(seen.max(1))) {
            let (row, unseen) = row.split_at_mut(seen_by(query));
            unseen.fill(Lane::ZERO);
            for (index, part) in row.chunks_mut(BLOCK).enumerate() {
                cx.stop.check()?;
                part.iter_mut().for_each(|score| *score = *score * scale);
                let Some((is_bool, mask)) = &mask else { continue };
                let start = query * keys + index * BLOCK;
                let entries = mask.slice::<W::Lane>(start, part.len(), &mut spare);
                for (score, &entry) in part.iter_mut().zip(entries) {
                    *score = match is_bool {
                        true if entry == Lane::ZERO => Lane::LEAST,
                        true => *score,
                        false => *score + entry,
                    };
                }
            }
            softmax_row(cx, row, Lane::ZERO)?;
        }
        product(cx, Matrix::new(scores, [count, seen], [seen, 1]), of_head(&v), &mut tile.out)
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, W::Lane::DTYPE))
}
