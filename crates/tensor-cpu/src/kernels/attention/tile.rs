//! A tile of queries against blocks of keys.
//!
//! Scores are kept transposed, with a lane for each query. So keys and values are a matmul's left side
//! and are read where they lie, heads of any size fill the vectors, and a softmax never sums across one.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tensor_ir::{DType, Layout, Result, Run};

use super::Problem;
use crate::buffer::Buffer;
use crate::compute_type;
use crate::context::Context;
use crate::kernels::cache::Span;
use crate::kernels::matmul::{Disjoint, Element, Format, Matrix, MatrixMut};
use crate::math::Real;
use crate::simd::{Isa, MAX_LANES, Simd, with_simd};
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
        multiply(self.cx, a, right, out, self.lanes)
    }

    /// Sets `out`, as `[size, lanes]`, to the sum of a block of `cache` by `weights`, as `[keys, lanes]`.
    pub fn weigh(
        &mut self,
        cache: &CpuTensor,
        block: &Block,
        weights: &[C],
        out: &mut [C],
    ) -> Result<()> {
        let a = stored(cache, self.place(&cache.layout, block), block, self.room.as_mut());
        multiply(self.cx, a.transposed(), weights, out, self.lanes)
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
        multiply(cx, keys, self.transposed.as_mut(), scores, lanes)?;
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

    /// Sets `out` to the transpose of `totals`, as `[size, lanes]`, times each query's factor.
    pub fn finish(
        &self,
        totals: &[f64],
        factors: &Lanes<f64>,
        room: &mut [C],
        out: &mut MatrixMut<C>,
    ) {
        self.cx.isa.vectorize(
            #[inline(always)]
            || {
                for (row, totals) in room.chunks_mut(self.lanes).zip(totals.chunks(self.lanes)) {
                    for ((value, total), factor) in row.iter_mut().zip(totals).zip(factors) {
                        *value = C::from_f64(total * factor);
                    }
                }
            },
        );
        let dims = [out.columns(), self.queries.len()];
        Matrix::new(room, dims, [self.lanes, 1]).transpose_to(self.cx.isa, out);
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

/// Sets `out` to `a` times `b`. Those have rows of `lanes`.
fn multiply<C: Element>(
    cx: &Context,
    a: Matrix<C>,
    b: &[C],
    out: &mut [C],
    lanes: usize,
) -> Result<()> {
    let [m, k] = a.dims();
    let out = &mut MatrixMut::new(&mut out[..m * lanes], [m, lanes]);
    C::kernel(cx, Format::Floats, a, Matrix::new(b, [k, lanes], [lanes, 1]), out, false)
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

/// Sets each row of `totals` to itself times `kept`, plus that row of `part`.
pub fn accumulate<C: Real>(isa: Isa, totals: &mut [f64], kept: &[f64], part: &[C]) {
    isa.vectorize(
        #[inline(always)]
        || {
            for (totals, part) in
                totals.chunks_exact_mut(kept.len()).zip(part.chunks_exact(kept.len()))
            {
                for ((total, kept), part) in totals.iter_mut().zip(kept).zip(part) {
                    *total = *total * kept + part.into_f64();
                }
            }
        },
    );
}

/// Raises each of `largest` to its lane's scores. A NaN is left out, and reaches the result through its
/// own `exp`.
fn raise<C: Real>(isa: Isa, largest: &mut [C], scores: &[C]) {
    let lanes = largest.len();
    if C::DTYPE != DType::F32 {
        for row in scores.chunks(lanes) {
            largest.iter_mut().zip(row).for_each(|(most, score)| *most = most.max(*score));
        }
        return;
    }
    assert!(lanes.is_multiple_of(MAX_LANES));
    let (largest, scores) = (cast_slice_mut::<C, f32>(largest), cast_slice::<C, f32>(scores));
    // SAFETY: `with_simd` gives a vector type that this CPU has, and each row has whole vectors.
    unsafe {
        with_simd!(isa, S => for first in (0..lanes).step_by(S::LANES) {
            // Each waits only for every fourth row.
            let mut most = [S::load(largest.as_ptr().add(first)); 4];
            for row in scores.chunks_exact(lanes) {
                most = [most[1], most[2], most[3], most[0].max(S::load(row.as_ptr().add(first)))];
            }
            most[0].max(most[1]).max(most[2].max(most[3])).store(largest.as_mut_ptr().add(first));
        });
    }
}

/// A softmax whose scores come a block at a time.
pub struct Softmax<C> {
    /// Each query's largest score so far.
    pub largest: Lanes<C>,
    /// The sum of `exp(score - largest)`.
    sums: Lanes<f64>,
}

impl<C: Real> Softmax<C> {
    pub fn new() -> Self {
        Self { largest: [C::LEAST; QUERIES], sums: [0.0; QUERIES] }
    }

    /// Replaces each of `scores` with `exp(score - largest)`. Gives what the results of earlier blocks
    /// have to be multiplied by, now that `largest` may have grown.
    pub fn update(&mut self, isa: Isa, scores: &mut [C], lanes: usize) -> Lanes<f64> {
        const WIDE: usize = 2 * MAX_LANES;
        let (old, mut kept) = (self.largest, [1.0; QUERIES]);
        raise(isa, &mut self.largest[..lanes], scores);
        for first in (0..lanes).step_by(WIDE) {
            let both = (&old, &mut kept);
            isa.vectorize(
                #[inline(always)]
                || match (isa.has_fma(), first + MAX_LANES < lanes) {
                    (true, true) => self.weigh::<true, WIDE>(scores, lanes, first, both),
                    (true, false) => self.weigh::<true, MAX_LANES>(scores, lanes, first, both),
                    (false, true) => self.weigh::<false, WIDE>(scores, lanes, first, both),
                    (false, false) => self.weigh::<false, MAX_LANES>(scores, lanes, first, both),
                },
            );
        }
        kept
    }

    /// The rest of [`update`](Self::update), for `N` lanes from `first`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the lanes in registers")]
    fn weigh<const FMA: bool, const N: usize>(
        &mut self,
        scores: &mut [C],
        lanes: usize,
        first: usize,
        (old, kept): (&Lanes<C>, &mut Lanes<f64>),
    ) {
        let mut shift = [C::ZERO; N];
        for (shift, &largest) in shift.iter_mut().zip(&self.largest[first..][..N]) {
            *shift = if largest == C::LEAST { C::ZERO } else { largest };
        }
        let mut sums = [C::ZERO; N];
        for row in scores.chunks_exact_mut(lanes) {
            let row = &mut row[first..][..N];
            for i in 0..N {
                row[i] = (row[i] - shift[i]).exp_of_negative::<FMA>();
                sums[i] = sums[i] + row[i];
            }
        }
        let (totals, kept) = (&mut self.sums[first..][..N], &mut kept[first..][..N]);
        let old = &old[first..][..N];
        for i in 0..N {
            kept[i] = (old[i] - shift[i]).exp_of_negative::<FMA>().into_f64();
            totals[i] = totals[i] * kept[i] + sums[i].into_f64();
        }
    }

    /// One over each sum, or zero for a query that sees no key.
    pub fn reciprocals(&self) -> Lanes<f64> {
        self.sums.map(|sum| if sum == 0.0 { 0.0 } else { sum.recip() })
    }
}
