//! Scaled dot-product attention and its gradients, over visible keys only. The matrix of scores never
//! exists whole.
#![allow(unsafe_code, reason = "threads write disjoint rows of one result")]

mod gradient;
mod rows;
mod softmax;
mod tile;

use std::ops::Range;

use half::{bf16, f16};
use tensor_ir::{AttentionParams, DType, Layout, Meta, Result};

pub use self::gradient::gradients;
use self::softmax::{Softmax, Sums};
use self::tile::{KEYS, QUERIES, Tile};
use super::cache::Sequences;
use super::matmul::{Disjoint, Element, as_right, as_rows};
use crate::compute_type::with_real;
use crate::context::Context;
use crate::math::Real;
use crate::tensor::{CpuTensor, Reader};

/// From this many queries on, they fill enough of a vector to go in tiles.
const MANY_QUERIES: usize = 10;

struct Problem<'a> {
    /// In the compute type, with contiguous rows.
    q: CpuTensor,
    k: CpuTensor,
    v: CpuTensor,
    params: &'a AttentionParams,
    mask: Option<Mask<'a>>,
    sequences: Sequences,
    /// How many query heads share a key head.
    group: usize,
}

impl<'a> Problem<'a> {
    fn new<C: Real>(
        cx: &Context,
        [q, k, v]: [&CpuTensor; 3],
        rest: &'a [CpuTensor],
        params: &'a AttentionParams,
    ) -> Result<Self> {
        let [mask, positions, table] = params.optional(rest);
        let sequences = Sequences::new(cx, k, q.dims()[2], positions, table)?;
        let scores = [q.dims()[0], q.dims()[1], q.dims()[2], sequences.capacity];
        let mask = mask.map(|mask| Mask {
            is_bool: mask.dtype == DType::Bool,
            is_shared: mask.layout.expand(&scores).strides()[2] == 0,
            entries: mask.broadcast(&scores),
        });
        let group = q.dims()[1] / k.dims()[1].max(1);
        let (q, k, v) = (as_rows::<C>(cx, q)?, as_right(cx, k)?, as_right(cx, v)?);
        Ok(Self { q, k, v, params, mask, sequences, group })
    }

    /// The batch, the heads, the queries and their size.
    fn dims(&self) -> [usize; 4] {
        std::array::from_fn(|dim| self.q.dims()[dim])
    }

    /// The keys that the query at `position` sees.
    fn visible(&self, position: usize) -> Range<usize> {
        let keys = self.sequences.capacity;
        if !self.params.causal {
            return 0..keys;
        }
        let start = self.params.window.map_or(0, |window| (position + 1).saturating_sub(window));
        start.min(keys)..(position + 1).min(keys)
    }

    /// About the multiplications of the forward pass.
    fn work(&self) -> usize {
        let [batch, heads, queries, size] = self.dims();
        let last = queries.min(self.sequences.capacity).saturating_sub(1);
        let seen = self.visible(self.sequences.largest_position() + last).len();
        (batch * heads * queries * seen).saturating_mul(size + self.v.dims()[3])
    }
}

pub fn attention(
    cx: &Context,
    qkv: [&CpuTensor; 3],
    rest: &[CpuTensor],
    params: &AttentionParams,
    out: &Meta,
) -> Result<CpuTensor> {
    let problem = &with_real!(out.dtype, C => Problem::new::<C>(cx, qkv, rest, params))?;
    match problem.k.dtype {
        _ if out.shape[2] >= MANY_QUERIES => {
            with_real!(out.dtype, C => in_tiles::<C>(cx, problem, out))
        }
        DType::F64 => rows::attend::<f64>(cx, problem, out),
        DType::F16 => rows::attend::<f16>(cx, problem, out),
        DType::BF16 => rows::attend::<bf16>(cx, problem, out),
        _ => rows::attend::<f32>(cx, problem, out),
    }
}

/// A buffer's layout for `dims`. Heads lie inside positions if they do in `like`, since the next op is
/// then likely to join them again.
fn layout_like(like: &CpuTensor, dims: &[usize]) -> Layout {
    match like.layout.strides() {
        [_, heads, positions, _] if heads < positions => {
            Layout::packed(&[dims[0], dims[2], dims[1], dims[3]]).permute([0, 2, 1, 3])
        }
        _ => Layout::packed(dims),
    }
}

/// Each task has a tile of queries, and goes through their keys a block at a time.
fn in_tiles<C: Element>(cx: &Context, problem: &Problem, out: &Meta) -> Result<CpuTensor> {
    let [batch, heads, queries, _] = problem.dims();
    let (size, per_head) = (out.shape[3], queries.div_ceil(QUERIES));
    let layout = layout_like(&problem.q, &out.shape);
    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let results = Disjoint::new(buffer.as_mut::<C>());
    cx.tasks(batch * heads * per_head, problem.work() / 8, &|index| {
        // In causal attention the last tiles are the longest, so they go first.
        let mut tile =
            Tile::<C>::new(cx, problem, index / per_head, per_head - 1 - index % per_head)?;
        let lanes = tile.lanes;
        let mut scores = cx.buffer(KEYS * lanes, C::DTYPE)?;
        let mut sums = Sums::<C>::new(cx, size, lanes)?;
        let mut softmax = Softmax::<C>::new();
        for block in tile.blocks() {
            let scores = &mut scores.as_mut::<C>()[..block.span.len * lanes];
            tile.scores(&block, scores, None)?;
            if let Some(kept) = softmax.update(cx.isa, scores, lanes) {
                sums.scale(cx.isa, &kept);
            }
            tile.weigh(&problem.v, &block, scores, &mut sums)?;
        }
        // SAFETY: each task has rows of its own.
        let rows = &mut unsafe { tile.rows_of(&results, &layout) };
        sums.finish(cx.isa, &softmax.reciprocals(), rows);
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, C::DTYPE).view(layout))
}

/// A mask, broadcast to the scores.
struct Mask<'a> {
    is_bool: bool,
    /// Whether all queries have the same entries.
    is_shared: bool,
    entries: Reader<'a>,
}

impl Mask<'_> {
    /// Applies its entries from place `start`.
    fn apply<C: Real>(&self, start: usize, scores: &mut [C], spare: &mut Vec<C>) {
        let entries = self.entries.slice(start, scores.len(), spare);
        for (score, &entry) in scores.iter_mut().zip(entries) {
            *score = self.masked(*score, entry);
        }
    }

    #[inline(always)]
    fn masked<C: Real>(&self, score: C, entry: C) -> C {
        match self.is_bool {
            true if entry == C::ZERO => C::LEAST,
            true => score,
            false => score + entry,
        }
    }
}
