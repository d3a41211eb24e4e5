//! Attention in registers. A team of threads takes a few rows through the keys, each thread with its
//! share of the columns. Sums are kept relative to the highest score so far, and are scaled down
//! when that rises.
//!
//! For a prompt, the teams take different rows. To decode, they take different keys of the same
//! rows, and a second launch joins their sums.

use cubecl::prelude::*;
use tensor_ir::Result;

use super::problem::{Attention, Problem, Row, inverse_of, weight_of};
use crate::context::Context;
use crate::cube::dtype::widened;
use crate::cube::float::{self, infinity, one, zero};
use crate::cube::operand::Operand;
use crate::cube::{Quad, team};
use crate::launch::{ELEMENT, Grid, launch};

/// Up to this many queries, attention is bound by reading the cache.
const FEW_QUERIES: usize = 4;
const THREADS: usize = 64;
/// Decoding splits the keys until it has this many workgroups, or a team has this few keys.
const ENOUGH_GROUPS: usize = 256;
const FEWEST_KEYS: usize = 8;
/// No team takes more keys where the sums of the parts have room, so that its sums are exact and its time is bounded.
const MOST_KEYS: usize = 1 << 13;
/// Where that cuts the keys anyway, the parts are as short as this, if their sums are no more than this.
const SHORT_PART: usize = 1 << 7;
const MOST_PARTIAL_SUMS: usize = 1 << 22;
/// The most vectors of a row that a thread holds.
const MOST_QUADS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Teams {
    /// The threads of a team.
    pub lanes: usize,
    /// Its rows.
    pub rows: usize,
    /// The vectors of each query that a thread holds. With none, it reads them for each key.
    key_quads: usize,
    /// The vectors of each output that it sums. Wider values are done in several slabs.
    value_quads: usize,
    /// Whether some of those vectors lie past the end of a row.
    has_tails: bool,
    /// Whether the teams of a workgroup take different keys of the same rows.
    pub splits_keys: bool,
}

/// Four elements from `column` of the row at `start`, with zeros past its end.
#[cube]
fn columns<F: Float>(x: &Operand, start: u32, column: u32, #[comptime] has_tails: bool) -> Quad<F> {
    let (size, stride) = (x.size(1usize), x.stride(1usize));
    if has_tails {
        let mut quad = Quad::<F>::new(zero::<F>());
        if column < size {
            quad = x.quad_or::<F>(start + column * stride, stride, size - column, zero::<F>());
        }
        quad
    } else {
        x.quad::<F>(start + column * stride, stride, 4u32)
    }
}

/// The keys of a row are cut into `parts`. With more than one, `out` takes each part's sums, as
/// `[rows, parts, columns]`, and `scales` its highest score and its total weight.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments are its parameters")]
fn attend_in_teams<F: Float>(
    group: u32,
    problem: Problem,
    out: Operand,
    scales: Operand,
    groups: u32,
    splits: u32,
    slabs: u32,
    #[comptime] teams: Teams,
) {
    let lanes = comptime!(teams.lanes as u32);
    let rows = comptime!(teams.rows);
    let count = comptime!((THREADS / teams.lanes) as u32);
    let key_quads = comptime!(teams.key_quads);
    let value_quads = comptime!(teams.value_quads);
    let has_tails = comptime!(teams.has_tails);
    let tile_rows = comptime!(rows as u32 * if teams.splits_keys { 1 } else { count });
    let tiles = (problem.rows() + comptime!(tile_rows - 1)) / tile_rows;
    let split = group % splits;
    let slab = group / splits % slabs;
    let first_row = group / splits / slabs % tiles * tile_rows;
    let key_head = group / splits / slabs / tiles;
    problem.slots.check_table(group * CUBE_DIM_X + UNIT_POS_X, groups * CUBE_DIM_X);
    let position = problem.slots.position_of(key_head / problem.key_heads);

    // The loop over the keys has the same bounds for the whole workgroup.
    let first_key = problem.row(key_head, position, first_row).first;
    let end = problem.row(key_head, position, first_row + comptime!(tile_rows - 1)).end;
    let own_team = UNIT_POS_X / lanes;
    let (own_first_row, parts, first_part, own_part) = if comptime!(teams.splits_keys) {
        (first_row, splits * count, split * count, own_team)
    } else {
        (first_row + own_team * comptime!(rows as u32), splits, split, 0u32.runtime())
    };
    let first_column = if comptime!(lanes == 1) { 0u32.runtime() } else { UNIT_POS_X % lanes * 4 };
    let first_value = first_column + slab * comptime!(4 * lanes * value_quads as u32);

    let mut own_rows = Sequence::<Row>::new();
    let mut queries = Sequence::<Quad<F>>::new();
    let mut tops = Array::<F>::new(rows);
    let mut totals = Array::<F>::new(rows);
    let mut sums = Array::<Quad<F>>::new(comptime!(rows * value_quads));
    #[unroll]
    for index in 0..rows {
        let row = problem.row(key_head, position, own_first_row + comptime!(index as u32));
        own_rows.push(row);
        tops[index] = -infinity::<F>();
        totals[index] = zero::<F>();
        let start = Problem::start_of(&problem.q, row);
        #[unroll]
        for quad in 0..key_quads {
            queries.push(columns::<F>(
                &problem.q,
                start,
                first_column + comptime!(4 * lanes * quad as u32),
                has_tails,
            ));
        }
        #[unroll]
        for quad in 0..value_quads {
            sums[comptime!(index * value_quads + quad)] = Quad::<F>::new(zero::<F>());
        }
    }

    for step in range_stepped(first_key + first_part, end, parts) {
        let key = step + own_part;
        let (key_start, value_start) = problem.starts_of_key(key_head, min(key, end - 1));
        let mut keys = Sequence::<Quad<F>>::new();
        #[unroll]
        for quad in 0..key_quads {
            keys.push(columns::<F>(
                &problem.k,
                key_start,
                first_column + comptime!(4 * lanes * quad as u32),
                has_tails,
            ));
        }
        let mut values = Sequence::<Quad<F>>::new();
        #[unroll]
        for quad in 0..value_quads {
            values.push(columns::<F>(
                &problem.v,
                value_start,
                first_value + comptime!(4 * lanes * quad as u32),
                has_tails,
            ));
        }
        #[unroll]
        for index in 0..rows {
            let mut products = Quad::<F>::new(zero::<F>());
            #[unroll]
            for quad in 0..key_quads {
                products = fma(queries[comptime!(index * key_quads + quad)], keys[quad], products);
            }
            if comptime!(key_quads == 0) {
                let start = Problem::start_of(&problem.q, own_rows[index]);
                for column in range_stepped(
                    first_column,
                    problem.q.size(1usize),
                    comptime!(4 * lanes).runtime(),
                ) {
                    products += columns::<F>(&problem.q, start, column, true)
                        * columns::<F>(&problem.k, key_start, column, true);
                }
            }
            let own = (products.extract(0usize) + products.extract(1usize))
                + (products.extract(2usize) + products.extract(3usize));
            let score = problem.score::<F>(own_rows[index], key, team::sum::<F>(own, lanes));

            // Of the weight and the factor for what is summed so far, one is 1, so one `exp` does.
            let top = tops[index];
            let rises = float::less::<F>(top, score);
            let lower = weight_of::<F>(select(rises, top, score), select(rises, score, top));
            let kept = select(rises, lower, one::<F>());
            let weight = select(
                rises,
                select(float::is_finite::<F>(score), one::<F>(), float::nan::<F>()),
                lower,
            );
            tops[index] = select(rises, score, top);
            totals[index] = totals[index] * kept + weight;
            #[unroll]
            for quad in 0..value_quads {
                let at = comptime!(index * value_quads + quad);
                sums[at] =
                    fma(values[quad], Quad::<F>::new(weight), sums[at] * Quad::<F>::new(kept));
            }
        }
    }

    let size = problem.v.size(1usize);
    let is_split = scales.is_given();
    #[unroll]
    for index in 0..rows {
        if own_first_row + comptime!(index as u32) < problem.rows() {
            let row = own_rows[index];
            let entry =
                (row.head * problem.q.size(0usize) + row.query) * parts + first_part + own_part;
            let (start, factor) = if comptime!(is_split) {
                if first_value == 0 {
                    scales.set_real::<F>(2 * entry, tops[index]);
                    scales.set_real::<F>(2 * entry + 1, totals[index]);
                }
                (entry * size, one::<F>())
            } else {
                (Problem::start_of(&out, row), inverse_of::<F>(totals[index]))
            };
            #[unroll]
            for quad in 0..value_quads {
                let column = first_value + comptime!(4 * lanes * quad as u32);
                if column < size {
                    let result =
                        sums[comptime!(index * value_quads + quad)] * Quad::<F>::new(factor);
                    out.set_quad::<F>(start + column, 1u32, size - column, result);
                }
            }
        }
    }
}

/// A team joins the parts of four columns of one row.
#[cube]
fn join_parts<F: Float>(
    id: u32,
    sums: Operand,
    scales: Operand,
    out: Operand,
    parts: u32,
    #[comptime] lanes: u32,
) {
    let size = out.size(1usize);
    let quads = size.div_ceil(4);
    let row = id / lanes / quads;
    let column = id / lanes % quads * 4;
    let (first, end) = (row * parts + id % lanes, (row + 1) * parts);
    let mut own_top = -infinity::<F>();
    for entry in range_stepped(first, end, lanes.runtime()) {
        own_top = float::maximum::<F>(own_top, scales.real::<F>(2 * entry));
    }
    let top = team::maximum::<F>(own_top, lanes);
    // In two levels, so that no running sum has many terms.
    let stretch = comptime!(SHORT_PART as u32 * lanes).runtime();
    let mut total = zero::<F>();
    let mut sum = Quad::<F>::new(zero::<F>());
    for start in range_stepped(first, end, stretch) {
        let mut near_total = zero::<F>();
        let mut near_sum = Quad::<F>::new(zero::<F>());
        for entry in range_stepped(start, min(start + stretch, end), lanes.runtime()) {
            let weight = weight_of::<F>(scales.real::<F>(2 * entry), top);
            near_total += weight * scales.real::<F>(2 * entry + 1);
            near_sum +=
                Quad::<F>::new(weight) * sums.quad::<F>(entry * size + column, 1u32, size - column);
        }
        total += near_total;
        sum += near_sum;
    }
    let result = team::sum::<Quad<F>>(sum, lanes)
        * Quad::<F>::new(inverse_of::<F>(team::sum::<F>(total, lanes)));
    if id.is_multiple_of(lanes) {
        let start = out.place(row / out.size(0usize)) + row % out.size(0usize) * out.stride(0usize);
        out.set_quad::<F>(start + column, 1u32, size - column, result);
    }
}

impl Teams {
    /// How many teams it takes for the columns of values of `size`.
    pub fn slabs(&self, size: usize) -> usize {
        size.div_ceil(4 * self.lanes * self.value_quads)
    }

    /// Teams whose threads hold about `quads` vectors of each of at most `rows`.
    fn plan(
        cx: &Context,
        problem: &Attention,
        quads: usize,
        rows: usize,
        splits_keys: bool,
    ) -> Self {
        let sizes = [problem.q.dims()[3], problem.v.dims()[3]];
        let widest = sizes[0].max(sizes[1]).div_ceil(4);
        let lanes = widest.div_ceil(quads).next_power_of_two().min(cx.gpu.features.subgroup);
        let [key_quads, value_quads] = sizes.map(|size| size.div_ceil(4 * lanes));
        let key_quads = if key_quads > MOST_QUADS { 0 } else { key_quads };
        let value_quads = value_quads.min(MOST_QUADS);
        let fitting = (2 * MOST_QUADS / (key_quads + value_quads)).max(1);
        Self {
            lanes,
            rows: rows.min(fitting),
            key_quads,
            value_quads,
            has_tails: !sizes[0].is_multiple_of(4 * lanes)
                || !sizes[1].is_multiple_of(4 * lanes * value_quads),
            splits_keys,
        }
    }
}

/// Whether its rows are too few to fill the device, as when it decodes or a short prompt follows a
/// long context.
pub fn should_split_keys(problem: &Attention) -> bool {
    let groups = problem.batch * problem.arguments.key_heads * problem.rows().div_ceil(64);
    let keys = problem.keys_seen(1);
    let has_few_rows = problem.queries <= FEW_QUERIES
        || (groups < ENOUGH_GROUPS / 2 && keys >= 16 * problem.queries.max(64));
    has_few_rows && keys > 2 * FEWEST_KEYS && problem.out.numel() <= MOST_PARTIAL_SUMS / 4
}

/// Up to eight rows of a key head read its cache together.
pub fn decode(cx: &mut Context, problem: &Attention) -> Result<()> {
    let teams = Teams::plan(cx, problem, 2, problem.rows().min(8), true);
    attend(cx, problem, teams)
}

pub fn prompt(cx: &mut Context, problem: &Attention, quads: usize, rows: usize) -> Result<()> {
    let teams = Teams::plan(cx, problem, quads, rows, false);
    attend(cx, problem, teams)
}

fn attend(cx: &mut Context, problem: &Attention, teams: Teams) -> Result<()> {
    let size = problem.v.dims()[3];
    let count = THREADS / teams.lanes;
    let (tile_rows, parts_in_group) =
        if teams.splits_keys { (teams.rows, count) } else { (teams.rows * count, 1) };
    let slabs = teams.slabs(size);
    let unsplit =
        problem.batch * problem.arguments.key_heads * problem.rows().div_ceil(tile_rows) * slabs;
    let keys = problem.keys_seen(tile_rows);
    let mut splits = keys.div_ceil(MOST_KEYS * parts_in_group);
    if splits > 1 {
        let fitting = MOST_PARTIAL_SUMS / problem.out.numel();
        let parts = keys.div_ceil(SHORT_PART).min(fitting).min(1 << 16);
        splits = splits.min(8 * fitting).max(parts / parts_in_group).max(1);
    }
    if teams.splits_keys {
        splits = splits.max(ENOUGH_GROUPS.div_ceil(unsplit).min(keys / (FEWEST_KEYS * count)));
    }
    let parts = splits * parts_in_group;
    let groups = unsplit * splits;

    let rereads = if teams.key_quads == 0 {
        teams.rows * problem.q.dims()[3].div_ceil(4 * teams.lanes)
    } else {
        0
    };
    let checks = problem.arguments.slots.entries.div_ceil(groups * THREADS);
    let step_work = (4 * (teams.key_quads + teams.value_quads) + 16) * (teams.rows + 2);
    let grid = Grid::groups(groups, THREADS)
        .looping(keys.div_ceil(parts) * (1 + rereads) + checks, step_work as u64);
    let dtype = widened(problem.q.dtype);
    let mut partial = None;
    if parts > 1 {
        let rows = problem.out.numel() / size;
        partial = Some((
            cx.allocate(&[rows, parts, size], dtype)?,
            cx.allocate(&[rows, parts, 2], dtype)?,
        ));
    }
    let target = partial.as_ref().map_or(&problem.out, |(sums, _)| sums).quads(2)?.written();
    let scales = partial.as_ref().map(|(_, scales)| scales.output(0)).transpose()?;
    launch!(cx, grid, attend_in_teams[dtype](problem.arguments.clone(), target, scales, groups, splits, slabs; teams))?;

    if let Some((sums, scales)) = partial {
        let lanes = cx.gpu.features.subgroup;
        let threads = problem.out.numel() / size * size.div_ceil(4) * lanes;
        let grid = Grid::threads(threads).looping(2 * parts.div_ceil(lanes), 4 * ELEMENT);
        let out = problem.out.quads(2)?.written();
        launch!(cx, grid, join_parts[dtype](sums.quads(0)?, scales.input(0)?, out, parts; lanes as u32))?;
    }
    Ok(())
}
