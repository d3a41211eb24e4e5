//! Attention for a few queries, as in decoding. Memory bounds it, so keys and values are read once as
//! they are stored, into a row of scores for each query.

use tensor_ir::{AttentionParams, Meta, Result};

use super::Problem;
use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context};
use crate::kernels::cache::Span;
use crate::kernels::matmul::{Factor, Format, Matrix, MatrixMut, Tiles, gemm, sum_of};
use crate::kernels::rowwise::softmax_row;
use crate::math::Real;
use crate::tensor::CpuTensor;

/// The most rows that share one pass over the keys.
const ROWS: usize = 16;

/// The keys or values of one head in `span`, where they lie.
fn stored<'a, W: Factor>(cache: &'a CpuTensor, head: usize, span: &Span) -> Matrix<'a, W> {
    let strides = cache.layout.strides();
    let start = cache.layout.offset + span.block * strides[0] + head * strides[1];
    Matrix::of(cache, start).rows(span.start, span.len)
}

pub fn attend<W: Factor<Compute: Real>>(
    cx: &Context,
    problem: &Problem,
    out: &Meta,
) -> Result<CpuTensor> {
    let Problem { q, k, v, params, sequences, .. } = problem;
    let [_, heads, queries, size] = problem.dims();
    let (keys, value_size) = (sequences.capacity, v.dims()[3]);
    let group = problem.group;
    // With one query, the heads that share a key head are the rows of one matmul.
    let (rows, row_stride) = if queries == 1 {
        (group, q.layout.strides()[1])
    } else {
        (queries, q.layout.strides()[2])
    };

    let mut buffer = cx.buffer(out.shape.numel(), W::Compute::DTYPE)?;
    let tiles = Tiles::new(buffer.as_mut::<W::Compute>(), [rows, value_size], [ROWS, value_size]);
    cx.tasks(tiles.len(), problem.work(), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        // The first row's place among all of `[batch, heads, queries]`.
        let first = tile.matrix * rows + tile.row;
        let count = tile.out.rows();
        let sequence = first / queries / heads;
        let key_head = first / queries % heads / group;
        let position = sequences.position(sequence);
        let visible_to = |query: usize| problem.visible(position + query % queries);
        let seen = visible_to(first).start..visible_to(first + count - 1).end;

        let start = q.layout.only(0..3).offset_of(first);
        let q = Matrix::at(q.storage(), start, [count, size], [row_stride, 1]);
        let mut scores = cx.buffer(count.saturating_mul(seen.len()), W::Compute::DTYPE)?;
        let scores = scores.as_mut::<W::Compute>();
        let mut all = MatrixMut::new(scores, [count, seen.len()]);
        for span in sequences.spans(sequence, seen.clone()) {
            let part = &mut all.columns_mut(span.done, span.len);
            gemm(cx, Format::Floats, q, stored::<W>(k, key_head, &span).transposed(), part)?;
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
                if let Some(mask) = &problem.mask {
                    mask.apply(query * keys + start, part, &mut spare);
                }
            }
            softmax_row(cx, row, ComputeType::ZERO)?;
        }

        let weights = Matrix::new(scores, [count, seen.len()], [seen.len(), 1]);
        let weigh = |span: Span, out: &mut MatrixMut<W::Compute>| {
            gemm(
                cx,
                Format::Floats,
                weights.columns(span.done, span.len),
                stored::<W>(v, key_head, &span),
                out,
            )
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
