//! The gradients of attention.
//!
//! The op is given no statistics of the forward pass. So a tile of queries first keeps its weights, and
//! their gradients, for all the keys that it sees: a strip whose size follows the length. That spares
//! two of seven matmuls.

use tensor_ir::{AttentionParams, Layout, Meta, ReduceOp, Result};

use super::softmax::{Softmax, Sums, ratios};
use super::tile::{self, Lanes, QUERIES, Tile};
use super::{Problem, layout_like};
use crate::context::Context;
use crate::kernels::functions::Functions;
use crate::kernels::matmul::{Disjoint, Element, Format, Matrix, as_rows};
use crate::kernels::reduce;
use crate::simd::MAX_LANES;
use crate::tensor::CpuTensor;

/// The tiles that share keys are cut into parts, each with sums of its own, until there are about this
/// many tasks. They do not follow the number of threads, so neither does the rounding.
const TASKS: usize = 16;
/// The fewest tiles of a part, and the most whose terms are added up as `f32`.
const TILES: [usize; 2] = [4, 512];

/// Where the tasks leave their results.
struct Results<'a, C> {
    /// The gradients of the queries, keys and values. The last two have one after another for each part.
    all: [Disjoint<'a, C>; 3],
    layouts: [Layout; 3],
}

pub fn gradients<C: Element + Functions>(
    cx: &Context,
    qkv @ [q, k, v]: [&CpuTensor; 3],
    gradient: &CpuTensor,
    rest: &[CpuTensor],
    params: &AttentionParams,
) -> Result<[CpuTensor; 3]> {
    let problem = &Problem::new::<C>(cx, qkv, rest, params)?;
    if gradient.layout.numel() == 0 || v.layout.numel() == 0 {
        return Ok([cx.zeros(&q.meta())?, cx.zeros(&k.meta())?, cx.zeros(&v.meta())?]);
    }
    let gradient = &as_rows::<C>(cx, gradient)?;
    let [batch, heads, queries, _] = problem.dims();
    let (key_heads, per_head) = (k.dims()[1], queries.div_ceil(QUERIES));
    // Sequences may share the blocks of a paged cache.
    let sharing = if params.paged { batch } else { 1 };
    let (owners, tiles) = (batch / sharing * key_heads, sharing * problem.group * per_head);
    let parts = TASKS.div_ceil(owners).min(tiles.div_ceil(TILES[0])).max(tiles.div_ceil(TILES[1]));

    let layouts = qkv.map(|x| layout_like(x, x.dims()));
    let mut of_q = cx.buffer(q.layout.numel(), C::DTYPE)?;
    let zeros = |x: &CpuTensor| {
        let bytes = Meta::new(&[parts, x.layout.numel()], C::DTYPE)?.bytes();
        cx.allocator.allocate(bytes, true)
    };
    let (mut of_k, mut of_v) = (zeros(k)?, zeros(v)?);
    let all = [of_q.as_mut::<C>(), of_k.as_mut(), of_v.as_mut()].map(Disjoint::new);
    let results = Results { all, layouts };
    cx.tasks(owners * parts, problem.work() / 3, &|index| {
        let (owner, part) = (index / parts, index % parts);
        for number in (part..tiles).step_by(parts) {
            let (head, number) = (number / per_head, number % per_head);
            let sequence = owner / key_heads + head / problem.group;
            let head = owner % key_heads * problem.group + head % problem.group;
            let tile = Tile::new(cx, problem, sequence * heads + head, number)?;
            // SAFETY: each task has queries of its own, and a part of its own for their keys.
            unsafe { add_tile(cx, problem, tile, gradient, &results, part) }?;
        }
        Ok(())
    })?;

    let summed = |buffer, layout: Layout| {
        let sums = CpuTensor::new(buffer, &[parts, layout.numel()], C::DTYPE);
        if parts == 1 || layout.numel() == 0 {
            return Ok(sums.view(layout));
        }
        let out = Meta::new(&[layout.numel()], C::DTYPE)?;
        reduce::reduce::<C>(cx, ReduceOp::Sum, &sums, 1, &out).map(|sums| sums.view(layout))
    };
    let of_q = CpuTensor::new(of_q, q.dims(), C::DTYPE).view(layouts[0]);
    Ok([of_q, summed(of_k, layouts[1])?, summed(of_v, layouts[2])?])
}

/// Copies `rows` times `scale` to rows of whole vectors, as a matmul reads them in place.
fn padded<'a, C: Element>(rows: Matrix<C>, scale: C, room: &'a mut [C]) -> Matrix<'a, C> {
    let [count, size] = rows.dims();
    let pitch = size.next_multiple_of(MAX_LANES).max(MAX_LANES);
    for (i, row) in room.chunks_mut(pitch).take(count).enumerate() {
        row.fill(C::ZERO);
        row.iter_mut().zip(rows.row(i)).for_each(|(to, from)| *to = *from * scale);
    }
    Matrix::new(room, [count, pitch], [pitch, 1]).columns(0, size)
}

/// Finds the gradient of a tile's queries, and adds their terms to those of the keys and values.
///
/// # Safety
/// Nothing else uses those rows of `results` meanwhile.
unsafe fn add_tile<C: Element>(
    cx: &Context,
    problem: &Problem,
    mut tile: Tile<C>,
    gradient: &CpuTensor,
    results: &Results<C>,
    part: usize,
) -> Result<()> {
    let (lanes, count, strip) = (tile.lanes, tile.queries.len(), tile.seen().len() * tile.lanes);
    let [size, value_size] = [&problem.k, &problem.v].map(|it| it.dims()[3]);
    let slopes = if problem.params.softcap.is_some() { strip } else { 0 };
    let mut strips = cx.buffer(2 * strip + slopes + tile.blocks().count() * lanes, C::DTYPE)?;
    let (weights, rest) = strips.as_mut::<C>().split_at_mut(strip);
    let (of_weights, rest) = rest.split_at_mut(strip);
    let (slopes, shifts) = rest.split_at_mut(slopes);
    let widest = size.max(value_size).next_multiple_of(MAX_LANES) * lanes;
    let mut room = cx.buffer(3 * widest, C::DTYPE)?;
    let (transposed, rest) = room.as_mut::<C>().split_at_mut(widest);
    let (query_room, given_room) = rest.split_at_mut(widest);
    let range =
        |block: &tile::Block| block.span.done * lanes..(block.span.done + block.span.len) * lanes;

    tile::transpose(cx.isa, tile.rows(gradient), transposed, lanes);
    let mut softmax = Softmax::<C>::new();
    // Each query's mean of the weights' gradients, by the weights.
    let mut means = [0.0; QUERIES];
    for (block, shift) in tile.blocks().zip(shifts.chunks_mut(lanes)) {
        let (weights, of_weights) = (&mut weights[range(&block)], &mut of_weights[range(&block)]);
        tile.scores(&block, weights, slopes.get_mut(range(&block)))?;
        let kept = softmax.update(cx.isa, weights, lanes).unwrap_or([1.0; QUERIES]);
        shift.copy_from_slice(&softmax.shifts[..lanes]);
        tile.project(&problem.v, &block, transposed, of_weights)?;
        let sums = dot_products(cx, weights, of_weights, lanes);
        means = std::array::from_fn(|i| means[i] * kept[i] + sums[i].into_f64());
    }

    let reciprocals = softmax.reciprocals();
    let means: Lanes<C> = std::array::from_fn(|i| C::from_f64(means[i] * reciprocals[i]));
    let queries = padded(tile.rows(&problem.q), C::from_f64(problem.params.scale), query_room);
    let given = padded(tile.rows(gradient), C::ONE, given_room);
    let mut of_queries = Sums::<C>::new(cx, size, lanes)?;
    for (block, shift) in tile.blocks().zip(shifts.chunks(lanes)) {
        let (weights, of_scores) = (&mut weights[range(&block)], &mut of_weights[range(&block)]);
        let ratios = ratios(cx.isa, shift, &softmax.shifts);
        let factors = std::array::from_fn(|i| ratios[i] * C::from_f64(reciprocals[i]));
        through_softmax(cx, [weights, of_scores], [&factors, &means], lanes);
        for (of_score, slope) in
            of_scores.iter_mut().zip(slopes.get(range(&block)).unwrap_or_default())
        {
            *of_score = *of_score * *slope;
        }
        for (which, left, right) in [(1, &*of_scores, queries), (2, &*weights, given)] {
            let layout = &results.layouts[which];
            let start = part * layout.numel() + tile.place(layout, &block);
            let dims = [block.span.len, layout.dims()[3]];
            // SAFETY: the caller vouches for these rows.
            let sums = &mut unsafe { results.all[which].matrix(start, dims, layout.strides()[2]) };
            C::kernel(
                cx,
                Format::Floats,
                Matrix::new(left, [dims[0], count], [lanes, 1]),
                right,
                sums,
                true,
            )?;
        }
        tile.weigh(&problem.k, &block, of_scores, &mut of_queries)?;
    }
    // SAFETY: the caller vouches for these rows.
    let rows = &mut unsafe { tile.rows_of(&results.all[0], &results.layouts[0]) };
    of_queries.finish(cx.isa, &[problem.params.scale; QUERIES], rows);
    Ok(())
}

/// Multiplies `weights` by each lane's factor, and turns their `gradients` into those of the scores.
#[allow(clippy::needless_range_loop, reason = "constant indices keep the lanes in registers")]
fn through_softmax<C: Element>(
    cx: &Context,
    [weights, gradients]: [&mut [C]; 2],
    [factors, means]: [&Lanes<C>; 2],
    lanes: usize,
) {
    let by_lane = factors.as_chunks::<MAX_LANES>().0.iter().zip(means.as_chunks::<MAX_LANES>().0);
    cx.isa.vectorize(
        #[inline(always)]
        || {
            for (weights, gradients) in
                weights.chunks_exact_mut(lanes).zip(gradients.chunks_exact_mut(lanes))
            {
                let weights = weights.as_chunks_mut::<MAX_LANES>().0.iter_mut();
                let pairs = weights.zip(gradients.as_chunks_mut::<MAX_LANES>().0);
                for ((weights, gradients), (factors, means)) in pairs.zip(by_lane.clone()) {
                    let (mut new, mut found) = (*weights, *gradients);
                    for i in 0..MAX_LANES {
                        new[i] = new[i] * factors[i];
                        found[i] = new[i] * (found[i] - means[i]);
                    }
                    (*weights, *gradients) = (new, found);
                }
            }
        },
    );
}

/// For each lane, the sum of the products of `a` and `b`, which have rows of `lanes`.
fn dot_products<C: Element>(cx: &Context, a: &[C], b: &[C], lanes: usize) -> Lanes<C> {
    let mut all = [C::ZERO; QUERIES];
    cx.isa.vectorize(
        #[inline(always)]
        || {
            for (first, total) in
                (0..lanes).step_by(MAX_LANES).zip(all.as_chunks_mut::<MAX_LANES>().0)
            {
                let mut sums = [C::ZERO; MAX_LANES];
                for (a, b) in a.chunks_exact(lanes).zip(b.chunks_exact(lanes)) {
                    let (a, b) = (&a[first..][..MAX_LANES], &b[first..][..MAX_LANES]);
                    for i in 0..MAX_LANES {
                        sums[i] = sums[i] + a[i] * b[i];
                    }
                }
                *total = sums;
            }
        },
    );
    all
}
