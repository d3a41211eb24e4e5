//! A tile of queries against blocks of keys.
//!
//! Scores are kept transposed, with a lane for each query. So keys and values are a matmul's left side
//! and are read where they lie, heads of any size fill the vectors, and a softmax never sums across one.

use std::ops::Range;

use tensor_ir::{Layout, Result, Run};

use super::Problem;
use super::softmax::Sums;
use crate::buffer::Buffer;
use crate::compute_type;
use crate::context::Context;
use crate::kernels::cache::Span;
use crate::kernels::matmul::{Disjoint, Element, Format, Matrix, MatrixMut};
use crate::math::Real;
use crate::simd::{Isa, MAX_LANES};
use crate::tensor::CpuTensor;

/// The most queries of a tile, and keys of a block. Their scores stay in the first-level cache.
pub const QUERIES: usize = 64;
pub const KEYS: usize = 96;

/// One number for each query of a tile.
pub type Lanes<T> = [T; QUERIES];

/// Keys that lie together.
pub struct Block {
    pub span: Span,
    /// The first one's place in its sequence.
    pub first: usize,
}

pub struct Tile<'a, C> {
    cx: &'a Context,
    problem: &'a Problem<'a>,
    sequence: usize,
    head: usize,
    pub queries: Range<usize>,
    /// The queries, rounded up to whole vectors.
    pub lanes: usize,
    /// The first query's position.
    position: usize,
    /// The queries, transposed and scaled.
    transposed: Buffer,
    /// For a block of keys or values in another dtype than `C`, and for a mask.
    room: Buffer,
    compute_type: std::marker::PhantomData<C>,
}

impl<'a, C: Element> Tile<'a, C> {
    /// Tile `number` of head `index`, which counts through the whole batch.
    pub fn new(cx: &'a Context, problem: &'a Problem, index: usize, number: usize) -> Result<Self> {
        let [_, heads, queries, size] = problem.dims();
        let (sequence, head) = (index / heads, index % heads);
        let queries = number * QUERIES..queries.min((number + 1) * QUERIES);
        let lanes = queries.len().next_multiple_of(MAX_LANES);
        let widened = if problem.k.dtype == C::DTYPE { 0 } else { size.max(problem.v.dims()[3]) };
        let masked = if problem.mask.is_some() { 2 * lanes } else { 0 };
        let mut tile = Self {
            cx,
            problem,
            sequence,
            head,
            position: problem.sequences.position(sequence) + queries.start,
            queries,
            lanes,
            transposed: cx.buffer(size * lanes, C::DTYPE)?,
            room: cx.buffer(KEYS * widened.max(masked), C::DTYPE)?,
            compute_type: std::marker::PhantomData,
        };
        let rows = tile.rows(&problem.q);
        transpose(cx.isa, rows, tile.transposed.as_mut(), lanes);
        let scale = C::from_f64(problem.params.scale);
        tile.transposed.as_mut::<C>().iter_mut().for_each(|value| *value = *value * scale);
        Ok(tile)
    }

    fn start(&self, layout: &Layout) -> usize {
        let strides = layout.strides();
        let within = self.head * strides[1] + self.queries.start * strides[2];
        layout.offset + self.sequence * strides[0] + within
    }

    /// Its rows of `x`, which is shaped like the queries or the result.
    pub fn rows<'x>(&self, x: &'x CpuTensor) -> Matrix<'x, C> {
        let dims = [self.queries.len(), x.dims()[3]];
        Matrix::at(x.storage(), self.start(&x.layout), dims, [x.layout.strides()[2], 1])
    }

    /// The same of a result.
    ///
    /// # Safety
    /// Nothing else uses them meanwhile.
    pub unsafe fn rows_of<'x>(&self, all: &Disjoint<'x, C>, layout: &Layout) -> MatrixMut<'x, C> {
        let dims = [self.queries.len(), layout.dims()[3]];
        // SAFETY: the contract is the same.
        unsafe { all.matrix(self.start(layout), dims, layout.strides()[2]) }
    }

    /// The keys that any of its queries sees.
    pub fn seen(&self) -> Range<usize> {
        let last = self.position + self.queries.len() - 1;
        self.problem.visible(self.position).start..self.problem.visible(last).end
    }

    pub fn blocks(&self) -> impl Iterator<Item = Block> + use<'a, C> {
        let seen = self.seen();
        let spans = self.problem.sequences.spans(self.sequence, seen.clone());
        spans.flat_map(move |Span { block, start, len, done }| {
            (0..len).step_by(KEYS).map(move |at| {
                let span =
                    Span { block, start: start + at, len: KEYS.min(len - at), done: done + at };
                Block { first: seen.start + span.done, span }
            })
        })
    }

    /// Where the first of a block's rows lies in keys or values of that layout.
    pub fn place(&self, layout: &Layout, Block { span, .. }: &Block) -> usize {
        let (strides, head) = (layout.strides(), self.head / self.problem.group);
        layout.offset + span.block * strides[0] + head * strides[1] + span.start * strides[2]
    }

    /// Sets `out`, as `[keys, lanes]`, to a block of `cache` times `right`, which has a row of lanes for
    /// each of its columns.
    pub fn project(
        &mut self,
        cache: &CpuTensor,
        block: &Block,
        right: &[C],
        out: &mut [C],
    ) -> Result<()> {
        let a = stored(cache, self.place(&cache.layout, block), block, self.room.as_mut());
        multiply(self.cx, a, right, out, self.lanes, false)
    }

    /// Adds a block of `cache` to `sums`, by `weights`, which are `[keys, lanes]`.
    pub fn weigh(
        &mut self,
        cache: &CpuTensor,
        block: &Block,
        weights: &[C],
        sums: &mut Sums<C>,
    ) -> Result<()> {
        let a = stored(cache, self.place(&cache.layout, block), block, self.room.as_mut());
        sums.add(self.cx.isa, |part, add| {
            multiply(self.cx, a.transposed(), weights, part, self.lanes, add)
        })
    }

    /// Sets `scores`, as `[keys, lanes]`, to those of a block, with minus infinity where a query does
    /// not see a key. With a soft cap, `slopes` gets that function's derivative.
    pub fn scores(
        &mut self,
        block: &Block,
        scores: &mut [C],
        slopes: Option<&mut [C]>,
    ) -> Result<()> {
        let Self { cx, problem, lanes, .. } = *self;
        let keys =
            stored(&problem.k, self.place(&problem.k.layout, block), block, self.room.as_mut());
        multiply(cx, keys, self.transposed.as_mut(), scores, lanes, false)?;
        if let Some(cap) = problem.params.softcap.map(C::from_f64) {
            cx.isa.vectorize(
                #[inline(always)]
                || {
                    for score in &mut *scores {
                        *score = (*score / cap).fast_tanh();
                    }
                    for (slope, score) in slopes.unwrap_or_default().iter_mut().zip(&*scores) {
                        *slope = C::ONE - *score * *score;
                    }
                    for score in &mut *scores {
                        *score = *score * cap;
                    }
                },
            );
        }
        self.mask(block, scores);
        let last = self.position + self.queries.len() - 1;
        let seen_by_all = problem.visible(last).start..problem.visible(self.position).end;
        for (key, row) in (block.first..).zip(scores.chunks_mut(lanes)) {
            if !seen_by_all.contains(&key) {
                let lane = |position: usize| position.saturating_sub(self.position).min(lanes);
                let end = problem.params.window.map_or(lanes, |it| lane(key.saturating_add(it)));
                row[..lane(key)].fill(C::LEAST);
                row[end..].fill(C::LEAST);
            }
        }
        Ok(())
    }

    fn mask(&mut self, block: &Block, scores: &mut [C]) {
        let Self { cx, problem, lanes, .. } = *self;
        let Some(mask) = &problem.mask else { return };
        let ([_, heads, queries, _], keys) = (problem.dims(), block.span.len);
        let first = (self.sequence * heads + self.head) * queries + self.queries.start;
        let rows = if mask.is_shared { 1 } else { self.queries.len() };
        let (entries, transposed) = self.room.as_mut::<C>().split_at_mut(KEYS * lanes);
        for (query, row) in (first..).zip(entries.chunks_mut(keys).take(rows)) {
            mask.entries.read(query * problem.sequences.capacity + block.first, row);
        }
        if mask.is_shared {
            transposed
                .chunks_mut(lanes)
                .zip(&entries[..keys])
                .for_each(|(row, entry)| row.fill(*entry));
        } else {
            transpose(cx.isa, Matrix::new(entries, [rows, keys], [keys, 1]), transposed, lanes);
        }
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (score, entry) in scores.iter_mut().zip(transposed) {
                    *score = mask.masked(*score, *entry);
                }
            },
        );
    }
}

/// A block of `cache`, which is the keys or the values, from place `start`: where it lies, or else
/// widened into `room`.
fn stored<'a, C: Real>(
    cache: &'a CpuTensor,
    start: usize,
    block: &Block,
    room: &'a mut [C],
) -> Matrix<'a, C> {
    let dims = [block.span.len, cache.dims()[3]];
    let strides = [cache.layout.strides()[2], cache.layout.strides()[3]];
    if cache.dtype == C::DTYPE {
        return Matrix::at(cache.storage(), start, dims, strides);
    }
    for (key, row) in room.chunks_mut(dims[1].max(1)).take(dims[0] * dims[1].min(1)).enumerate() {
        let run = Run { offset: start + key * strides[0], stride: strides[1], len: dims[1] };
        compute_type::load(cache.dtype, cache.buffer.bytes(), run, row);
    }
    Matrix::new(room, dims, [dims[1], 1])
}

/// Sets `out` to `a` times `b`, or if `add`, adds that. Those have rows of `lanes`.
fn multiply<C: Element>(
    cx: &Context,
    a: Matrix<C>,
    b: &[C],
    out: &mut [C],
    lanes: usize,
    add: bool,
) -> Result<()> {
    let [m, k] = a.dims();
    let out = &mut MatrixMut::new(&mut out[..m * lanes], [m, lanes]);
    C::kernel(cx, Format::Floats, a, Matrix::new(b, [k, lanes], [lanes, 1]), out, add)
}

/// Lays `rows` out with a lane for each, and zeros in the other `lanes`.
pub fn transpose<C: Real>(isa: Isa, rows: Matrix<C>, out: &mut [C], lanes: usize) {
    let [count, size] = rows.dims();
    let out = &mut out[..size * lanes];
    if count < lanes {
        out.fill(C::ZERO);
    }
    rows.transpose_to(isa, &mut MatrixMut::new(out, [size, lanes]));
}
