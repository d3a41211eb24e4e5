//! Scaled dot-product attention, a tile of queries at a time and over visible keys only.

use std::ops::Range;

use half::{bf16, f16};
use tensor_ir::{AttentionParams, DType, Meta, Result};

use super::cache::{Sequences, Span};
use super::matmul::{Factor, Matrix, MatrixMut, Tiles, as_right, as_rows, gemm, sum_of};
use super::rowwise::softmax_row;
use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context};
use crate::math::Real;
use crate::tensor::{CpuTensor, Reader};

/// How many queries share one pass over the keys.
const QUERIES: usize = 48;

pub fn attention(
    cx: &Context,
    qkv: [&CpuTensor; 3],
    rest: &[CpuTensor],
    params: &AttentionParams,
    out: &Meta,
) -> Result<CpuTensor> {
    match qkv[1].dtype {
        DType::F64 => attend::<f64>(cx, qkv, rest, params, out),
        DType::F16 => attend::<f16>(cx, qkv, rest, params, out),
        DType::BF16 => attend::<bf16>(cx, qkv, rest, params, out),
        _ => attend::<f32>(cx, qkv, rest, params, out),
    }
}

/// The keys, out of `keys`, that the query at `position` sees.
fn visible(params: &AttentionParams, keys: usize, position: usize) -> Range<usize> {
    if !params.causal {
        return 0..keys;
    }
    let start = params.window.map_or(0, |window| (position + 1).saturating_sub(window));
    start.min(keys)..(position + 1).min(keys)
}

/// The keys or values of one head in `span`, where they lie.
fn stored<'a, W: Factor>(cache: &'a CpuTensor, head: usize, span: &Span) -> Matrix<'a, W> {
    let strides = cache.layout.strides();
    let start = cache.layout.offset + span.block * strides[0] + head * strides[1];
    Matrix::of(cache, start).rows(span.start, span.len)
}

fn attend<W: Factor<Compute: Real>>(
    cx: &Context,
    [q, k, v]: [&CpuTensor; 3],
    rest: &[CpuTensor],
    params: &AttentionParams,
    out: &Meta,
) -> Result<CpuTensor> {
    let (batch, heads, queries, size) = (q.dims()[0], q.dims()[1], q.dims()[2], q.dims()[3]);
    let (key_heads, value_size) = (v.dims()[1], v.dims()[3]);
    let [mask, positions, table] = params.optional(rest);
    let sequences = Sequences::new(cx, k, queries, positions, table)?;
    let keys = sequences.capacity;
    let q = as_rows::<W::Compute>(cx, q)?;
    let k = as_right(cx, k)?;
    let v = as_right(cx, v)?;
    let mask = mask.map(|mask| Mask {
        is_bool: mask.dtype == DType::Bool,
        entries: mask.broadcast(&[batch, heads, queries, keys]),
    });
    let group = heads / key_heads;
    // With one query, the heads that share a key head are the rows of one matmul.
    let (rows, row_stride) = if queries == 1 {
        (group, q.layout.strides()[1])
    } else {
        (queries, q.layout.strides()[2])
    };

    let mut buffer = cx.buffer(out.shape.numel(), W::Compute::DTYPE)?;
    let tiles =
        Tiles::new(buffer.as_mut::<W::Compute>(), [rows, value_size], [QUERIES, value_size]);
    let last = sequences.largest_position() + queries.min(keys).saturating_sub(1);
    let scores = batch * heads * queries * visible(params, keys, last).len();
    cx.tasks(tiles.len(), scores.saturating_mul(size + value_size), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        // The first row's place among all of `[batch, heads, queries]`.
        let first = tile.matrix * rows + tile.row;
        let count = tile.out.rows();
        let sequence = first / queries / heads;
        let key_head = first / queries % heads / group;
        let position = sequences.position(sequence);
        let visible_to = |query: usize| visible(params, keys, position + query % queries);
        let seen = visible_to(first).start..visible_to(first + count - 1).end;

        let start = q.layout.only(0..3).offset_of(first);
        let q = Matrix::at(q.storage(), start, [count, size], [row_stride, 1]);
        let mut scores = cx.buffer(count.saturating_mul(seen.len()), W::Compute::DTYPE)?;
        let scores = scores.as_mut::<W::Compute>();
        let mut all = MatrixMut::new(scores, [count, seen.len()]);
        for span in sequences.spans(sequence, seen.clone()) {
            let part = &mut all.columns_mut(span.done, span.len);
            gemm(cx, q, stored::<W>(&k, key_head, &span).transposed(), part)?;
        }

        let mut spare = Vec::new();
        for (query, row) in (first..).zip(scores.chunks_mut(seen.len().max(1))) {
            let own = visible_to(query);
            let (before, row) = row.split_at_mut(own.start - seen.start);
            let (row, after) = row.split_at_mut(own.len());
            before.fill(ComputeType::ZERO);
            after.fill(ComputeType::ZERO);
            for (start, part) in own.step_by(BLOCK).zip(row.chunks_mut(BLOCK)) {
                cx.stop.check()?;
                scale(cx, params, part);
                if let Some(mask) = &mask {
                    mask.apply(query * keys + start, part, &mut spare);
                }
            }
            softmax_row(cx, row, ComputeType::ZERO)?;
        }

        let weights = Matrix::new(scores, [count, seen.len()], [seen.len(), 1]);
        let weigh = |span: Span, out: &mut MatrixMut<W::Compute>| {
            gemm(cx, weights.columns(span.done, span.len), stored::<W>(&v, key_head, &span), out)
        };
        let mut spans = sequences.spans(sequence, seen);
        if spans.len() == 1 {
            spans.try_for_each(|span| weigh(span, &mut tile.out))
        } else {
            sum_of(cx, spans, &mut tile.out, weigh)
        }
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, W::Compute::DTYPE))
}

/// Applies the scale and the soft cap.
#[inline]
fn scale<C: Real>(cx: &Context, params: &AttentionParams, scores: &mut [C]) {
    let scale = C::from_f64(params.scale);
    match params.softcap.map(C::from_f64) {
        None => scores.iter_mut().for_each(|score| *score = *score * scale),
        Some(cap) => cx.isa.vectorize(
            #[inline(always)]
            || {
                for score in scores {
                    *score = (*score * scale / cap).fast_tanh() * cap;
                }
            },
        ),
    }
}

/// A mask, broadcast to the scores.
struct Mask<'a> {
    is_bool: bool,
    entries: Reader<'a>,
}

impl Mask<'_> {
    /// Applies its entries from place `start`.
    fn apply<C: Real>(&self, start: usize, scores: &mut [C], spare: &mut Vec<C>) {
        let entries = self.entries.slice(start, scores.len(), spare);
        for (score, &entry) in scores.iter_mut().zip(entries) {
            *score = match self.is_bool {
                true if entry == C::ZERO => C::LEAST,
                true => *score,
                false => *score + entry,
            };
        }
    }
}
