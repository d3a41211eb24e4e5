//! Flash attention on tensor cores, with all that cubek's lacks: `bf16`, positions, grouped heads,
//! block tables, windows, soft caps and masks.
//!
//! A workgroup takes a tile of rows through the keys. Its subgroups multiply tiles that lie in shared
//! memory, and between the two matmuls a team of threads does the softmax of each row.

use cubecl::prelude::*;
use half::{bf16, f16};
use tensor_ir::{DType, Error, ErrorKind, Result};

use super::problem::{Attention, Problem, inverse_of, weight_of};
use crate::context::Context;
use crate::cube::float::{self, infinity};
use crate::cube::operand::Operand;
use crate::cube::{Quad, team};
use crate::features::Features;
use crate::launch::{Grid, launch};

const THREADS: usize = 128;
/// The keys of one step.
const KEYS: usize = 32;
/// What lengthens each row in shared memory, so that the rows start in different banks.
const PADDING: usize = 8;
/// With more keys, one workgroup would run too long, and its sums would lose precision.
const MOST_KEYS: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// The side of the tiles that tensor cores take.
    side: usize,
    pub rows: usize,
    key_size: usize,
    value_size: usize,
}

impl Tiles {
    /// The largest of at most `rows` that fits the device.
    fn plan(features: &Features, problem: &Attention, rows: usize) -> Option<Self> {
        let Attention { q, k, v, arguments, .. } = problem;
        let side = features.tile(q.dtype)?;
        let (key_size, value_size) = (q.dims()[3], v.dims()[3]);
        let suits = [k.dtype, v.dtype] == [q.dtype; 2]
            && [&arguments.q, &arguments.k, &arguments.v].iter().all(|it| it.has_quads)
            && key_size > 0
            && (key_size | value_size).is_multiple_of(side)
            && problem.keys_seen(rows) <= MOST_KEYS;
        let fits = |it: &Self| {
            it.shared_bytes() <= features.shared_bytes && it.lanes() <= features.subgroup
        };
        let smaller = [rows, rows / 2, rows / 4].into_iter().filter(|rows| suits && *rows >= 16);
        smaller.map(|rows| Self { side, rows, key_size, value_size }).find(fits)
    }

    /// The threads that share a row's softmax.
    fn lanes(&self) -> usize {
        THREADS / self.rows
    }

    /// How far apart the rows of the keys are, and those of the values, which take their place.
    fn staged_pitch(&self) -> usize {
        self.key_size.max(self.value_size) + PADDING
    }

    fn shared_bytes(&self) -> usize {
        let halves = self.rows * (self.key_size + KEYS + 2 * PADDING) + KEYS * self.staged_pitch();
        2 * halves + 4 * self.rows * (self.value_size + KEYS + 2 * PADDING)
    }
}

pub fn suits(features: &Features, problem: &Attention) -> bool {
    Tiles::plan(features, problem, 32).is_some()
}

#[cube]
fn stage_quad<H: Float>(staged: &mut [H], at: u32, quad: Quad<f32>) {
    #[unroll]
    for lane in 0..4usize {
        staged[at as usize + lane] = H::cast_from(quad.extract(lane));
    }
}

/// Brings the keys or the values of one step to shared memory, with zeros from key `end` on.
#[cube]
#[allow(clippy::too_many_arguments, reason = "it is part of a kernel")]
fn stage_keys<H: Float>(
    problem: &Problem,
    staged: &mut [H],
    key_head: u32,
    first: u32,
    end: u32,
    #[comptime] takes_values: bool,
    #[comptime] tiles: Tiles,
) {
    let quads = comptime!([tiles.key_size, tiles.value_size][usize::from(takes_values)] as u32 / 4);
    for index in range_stepped(UNIT_POS_X, comptime!(KEYS as u32 * quads).runtime(), CUBE_DIM_X) {
        let (key, column) = (first + index / quads, index % quads * 4);
        let mut quad = Quad::<f32>::new(0f32);
        if key < end {
            let (key_start, value_start) = problem.starts_of_key(key_head, key);
            if takes_values {
                quad = problem.v.quad::<f32>(value_start + column, 1u32, 4u32);
            } else {
                quad = problem.k.quad::<f32>(key_start + column, 1u32, 4u32);
            }
        }
        stage_quad::<H>(
            staged,
            index / quads * comptime!(tiles.staged_pitch() as u32) + column,
            quad,
        );
    }
}

/// The shape of a matmul in shared memory, and how far apart the rows of its operands are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Step {
    columns: usize,
    inner: usize,
    pitches: [usize; 3],
    /// If so, the right side is transposed and the result replaces what is there.
    is_scores: bool,
}

/// The subgroups share out the tiles of the result, whatever their size turns out to be.
#[cube]
fn multiply<H: Float>(
    left: &[H],
    right: &[H],
    result: &mut [f32],
    #[comptime] step: Step,
    #[comptime] tiles: Tiles,
) {
    let side = comptime!(tiles.side);
    let across = comptime!(step.columns / side);
    let left_pitch = comptime!(step.pitches[0]);
    let right_pitch = comptime!(step.pitches[1]);
    let pitch = comptime!(step.pitches[2]);
    let count = comptime!(tiles.rows / side * across).runtime();
    for tile in range_stepped(PLANE_POS as usize, count, (CUBE_DIM_X / PLANE_DIM) as usize) {
        let (row, column) = (tile / across * side, tile % across * side);
        let start = row * pitch + column;
        let end = start + comptime!((side - 1) * pitch + side);
        let mut sum = cmma::Matrix::<f32>::from_value(
            cmma::MatrixIdent::Accumulator,
            side,
            side,
            side,
            cmma::MatrixLayout::Undefined,
            0f32,
        );
        if comptime!(!step.is_scores) {
            cmma::load_with_layout(
                &mut sum,
                &result[start..end],
                comptime!(pitch as u32),
                cmma::MatrixLayout::RowMajor,
            );
        }
        #[unroll]
        for index in 0..comptime!(step.inner / side) {
            let inner = comptime!(index * side);
            let at = row * left_pitch + inner;
            let rows = &left[at..at + comptime!((side - 1) * left_pitch + side)];
            let a = cmma::Matrix::<H>::from_slice(
                cmma::MatrixIdent::A,
                side,
                side,
                side,
                cmma::MatrixLayout::RowMajor,
                rows,
                comptime!(left_pitch as u32),
            );
            let at = if comptime!(step.is_scores) {
                column * right_pitch + inner
            } else {
                column + comptime!(inner * right_pitch)
            };
            let columns = &right[at..at + comptime!((side - 1) * right_pitch + side)];
            let layout = comptime!(if step.is_scores {
                cmma::MatrixLayout::ColMajor
            } else {
                cmma::MatrixLayout::RowMajor
            });
            let b = cmma::Matrix::<H>::from_slice(
                cmma::MatrixIdent::B,
                side,
                side,
                side,
                layout,
                columns,
                comptime!(right_pitch as u32),
            );
            cmma::execute(&a, &b, &sum, &sum);
        }
        cmma::store(
            &mut result[start..end],
            &sum,
            comptime!(pitch as u32),
            cmma::MatrixLayout::RowMajor,
        );
    }
}

#[cube]
fn attend_in_tiles<H: Float>(
    group: u32,
    problem: Problem,
    out: Operand,
    groups: u32,
    #[comptime] tiles: Tiles,
) {
    let rows = comptime!(tiles.rows as u32);
    let lanes = comptime!(tiles.lanes() as u32);
    let query_pitch = comptime!(tiles.key_size + PADDING);
    let score_pitch = comptime!(KEYS + PADDING);
    let sum_pitch = comptime!(tiles.value_size + PADDING);
    let mut queries =
        Shared::<[H]>::new_aligned_slice(comptime!(tiles.rows * query_pitch), 32usize);
    let mut staged =
        Shared::<[H]>::new_aligned_slice(comptime!(KEYS * tiles.staged_pitch()), 32usize);
    let mut scores =
        Shared::<[f32]>::new_aligned_slice(comptime!(tiles.rows * score_pitch), 32usize);
    let mut weights =
        Shared::<[H]>::new_aligned_slice(comptime!(tiles.rows * score_pitch), 32usize);
    let mut sums = Shared::<[f32]>::new_aligned_slice(comptime!(tiles.rows * sum_pitch), 32usize);

    // Later rows see more keys, so they start first.
    let count = (problem.rows() + comptime!(rows - 1)) / rows;
    let first_row = (count - 1 - group % count) * rows;
    let key_head = group / count;
    problem.slots.check_table(group * CUBE_DIM_X + UNIT_POS_X, groups * CUBE_DIM_X);
    let position = problem.slots.position_of(key_head / problem.key_heads);
    let first_key = problem.row(key_head, position, first_row).first;
    let end = problem.row(key_head, position, first_row + comptime!(rows - 1)).end;

    let (line, lane) = (UNIT_POS_X / lanes, UNIT_POS_X % lanes);
    let row = problem.row(key_head, position, first_row + line);
    let own_scores = line * comptime!(score_pitch as u32);
    let own_sums = line * comptime!(sum_pitch as u32);
    let value_size = comptime!(tiles.value_size as u32).runtime();
    for column in range_stepped(
        4 * lane,
        comptime!(tiles.key_size as u32).runtime(),
        comptime!(4 * lanes).runtime(),
    ) {
        let quad = problem.q.quad::<f32>(Problem::start_of(&problem.q, row) + column, 1u32, 4u32);
        stage_quad::<H>(&mut queries, line * comptime!(query_pitch as u32) + column, quad);
    }
    for column in range_stepped(lane, value_size, lanes.runtime()) {
        sums[(own_sums + column) as usize] = 0f32;
    }

    let mut top = -infinity::<f32>();
    let mut total = 0f32;
    for first in range_stepped(first_key, end, comptime!(KEYS as u32).runtime()) {
        stage_keys::<H>(&problem, &mut staged, key_head, first, end, false, tiles);
        sync_cube();
        let pitches = comptime!([query_pitch, tiles.staged_pitch(), score_pitch]);
        let step =
            comptime!(Step { columns: KEYS, inner: tiles.key_size, pitches, is_scores: true });
        multiply::<H>(&queries, &staged, &mut scores, step, tiles);
        sync_cube();

        stage_keys::<H>(&problem, &mut staged, key_head, first, end, true, tiles);
        let mut highest = top;
        for column in range_stepped(lane, comptime!(KEYS as u32).runtime(), lanes.runtime()) {
            let at = (own_scores + column) as usize;
            let score = problem.score::<f32>(row, first + column, scores[at]);
            scores[at] = score;
            highest = float::maximum::<f32>(highest, score);
        }
        highest = team::maximum::<f32>(highest, lanes);
        let kept = weight_of::<f32>(top, highest);
        top = highest;
        total *= kept;
        for column in range_stepped(lane, comptime!(KEYS as u32).runtime(), lanes.runtime()) {
            let at = (own_scores + column) as usize;
            let weight = weight_of::<f32>(scores[at], top);
            weights[at] = H::cast_from(weight);
            total += weight;
        }
        if !float::equal::<f32>(kept, 1f32) {
            for column in range_stepped(lane, value_size, lanes.runtime()) {
                sums[(own_sums + column) as usize] *= kept;
            }
        }
        sync_cube();
        let pitches = comptime!([score_pitch, tiles.staged_pitch(), sum_pitch]);
        let step =
            comptime!(Step { columns: tiles.value_size, inner: KEYS, pitches, is_scores: false });
        multiply::<H>(&weights, &staged, &mut sums, step, tiles);
        sync_cube();
    }

    let inverse = inverse_of::<f32>(team::sum::<f32>(total, lanes));
    if first_row + line < problem.rows() {
        let start = Problem::start_of(&out, row);
        for column in range_stepped(lane, value_size, lanes.runtime()) {
            out.set_real::<f32>(start + column, sums[(own_sums + column) as usize] * inverse);
        }
    }
}

pub fn attend(cx: &mut Context, problem: &Attention, rows: usize) -> Result<()> {
    let features = &cx.gpu.features;
    let unfit = || Error::new(ErrorKind::Unsupported, "its tiles do not fit the tensor cores");
    let tiles = Tiles::plan(features, problem, rows).ok_or_else(unfit)?;
    let groups = problem.batch * problem.arguments.key_heads * problem.rows().div_ceil(tiles.rows);
    // Each step has loops of its own, of about so many iterations in all.
    let loops = (tiles.key_size + tiles.value_size) / 2;
    let step_work = tiles.rows * KEYS * (tiles.key_size + tiles.value_size) / THREADS;
    let work = (step_work / loops) as u64 / features.tensor_core_gain().min(2);
    let iterations = problem.keys_seen(tiles.rows).div_ceil(KEYS) * loops;
    let checks = problem.arguments.slots.entries.div_ceil(groups * THREADS);
    let grid = Grid::groups(groups, THREADS).looping(iterations + checks, work).on_tensor_cores();
    let (arguments, out) = (problem.arguments.clone(), problem.out.output(2)?);
    if problem.q.dtype == DType::BF16 {
        launch!(cx, grid, attend_in_tiles<bf16>(arguments, out, groups; tiles)).map(drop)
    } else {
        launch!(cx, grid, attend_in_tiles<f16>(arguments, out, groups; tiles)).map(drop)
    }
}
