//! The matmul of a mixture of quantized experts, which reads the chosen experts' blocks as they lie.

use cubecl::prelude::*;
use tensor_ir::{Layout, Meta, Op, Quantization, RangeSubject, Result};

use super::registers::add_part;
use crate::context::Context;
use crate::cube::operand::Operand;
use crate::cube::{Quad, team};
use crate::kernels::quantized::unpack::PART_LEN;
use crate::kernels::{copy, elementwise, index, order, quantized};
use crate::launch::{Binding, Grid, arguments, launch};
use crate::view::View;

/// From this many rows for each expert on average, rows are sorted by their experts.
const SORTED_FROM: usize = 4;
/// How many sorted rows share one pass over an expert.
const SORTED_ROWS: usize = 8;
const THREADS: usize = 64;

/// A workgroup has up to `rows` rows of one expert, and each team of `depth` threads four columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Teams {
    rows: usize,
    depth: usize,
    format: Quantization,
}

impl Teams {
    fn columns(&self) -> usize {
        4 * THREADS / self.depth
    }
}

arguments! {
    /// Which expert each row takes.
    BoundRouting as Routing, RoutingExpand {
        /// The expert at each place.
        index: Binding => Operand,
        /// The row at each place, if they are sorted.
        order: Option<Binding> => Operand,
        experts: usize => u32,
        flag: Option<crate::faults::Flag> => Operand,
    }
}

#[cube]
fn expert_at(routing: &Routing, place: u32) -> u32 {
    routing.flag.checked(routing.index.at(place), routing.experts)
}

#[cube]
fn row_at(routing: &Routing, place: u32) -> u32 {
    let is_sorted = routing.order.is_given();
    if comptime!(is_sorted) { routing.order.at(place).low } else { place }
}

/// How many rows the workgroups of `place` take. Places are cut into tiles at multiples of `rows`
/// and where the expert changes, and the first of a tile takes all of it.
#[cube]
fn tile_len(routing: &Routing, place: u32, places: u32, #[comptime] rows: u32) -> u32 {
    let mut len = 1u32;
    if comptime!(rows > 1) {
        let expert = expert_at(routing, place);
        let within = place % rows;
        for step in 1..min(rows - within, places - place) {
            if (len == step) & (expert_at(routing, place + step) == expert) {
                len += 1;
            }
        }
        if within > 0 {
            len = select(expert_at(routing, place - 1) == expert, 0u32, len);
        }
    }
    len
}

/// `blocks` has the rows of all experts' matrices from `first`. Other launches take those it lacks.
#[cube]
fn multiply_experts(
    group: u32,
    x: Operand,
    blocks: Operand,
    first: u32,
    routing: Routing,
    out: Operand,
    #[comptime] teams: Teams,
) {
    let rows = comptime!(teams.rows);
    let depth = comptime!(teams.depth as u32);
    let (places, n) = (out.size(0usize), out.size(1usize));
    // Neighbouring workgroups have neighbouring places, and so may find the same weights cached.
    let place = group % places;
    let column = group / places * comptime!(teams.columns() as u32) + UNIT_POS_X / depth * 4;
    let layer = UNIT_POS_X % depth;
    let len = tile_len(&routing, place, places, comptime!(rows as u32));
    let matrix = expert_at(&routing, place) * n;

    // Past an edge, a thread reads the last row or column again, and writes nothing.
    let mut row_starts = Sequence::<u32>::new();
    let mut sums = Array::<Quad<f32>>::new(rows);
    #[unroll]
    for row in 0..rows {
        row_starts.push(x.place(row_at(&routing, min(place + comptime!(row as u32), places - 1))));
        sums[row] = Quad::<f32>::new(0f32);
    }
    let held = blocks.size(0usize);
    let mut column_starts = Sequence::<u32>::new();
    #[unroll]
    for lane in 0..4u32 {
        let line = min(matrix + column + lane - first, held - 1);
        column_starts.push(blocks.offset + line * blocks.stride(0usize));
    }
    let is_needed = (len > 0) & (matrix + column + 4 > first) & (matrix + column < first + held);
    let parts = select(is_needed, x.size(0usize) / comptime!(PART_LEN as u32), 0u32);
    for part in range_stepped(layer, parts, depth.runtime()) {
        let format = comptime!(teams.format);
        add_part(
            &x,
            &row_starts,
            x.stride(0usize),
            &blocks,
            &column_starts,
            part,
            &mut sums,
            format,
        );
    }

    // A copy is indexed at run time, so that the sums stay in registers.
    let mut totals = Array::<Quad<f32>>::new(rows);
    #[unroll]
    for row in 0..rows {
        totals[row] = sums[row];
    }
    for row in 0..len {
        let total = team::sum::<Quad<f32>>(totals[row as usize], depth);
        if (layer == 0) & (column < n) {
            let at = row_at(&routing, place + row) * n + column;
            for lane in 0..min(n - column, 4u32) {
                if matrix + column + lane - first < held {
                    out.set_real::<f32>(at + lane, total.extract_dynamic(lane as usize));
                }
            }
        }
    }
}

pub fn multiply(
    cx: &mut Context,
    [x, blocks, index]: [&View; 3],
    format: Quantization,
    out: &Meta,
) -> Result<View> {
    let (experts, n, bytes) = (blocks.dims()[0], blocks.dims()[1], blocks.dims()[2]);
    let (places, k) = (index.numel(), x.dims()[2]);
    if blocks.numel() == 0 {
        index::in_range(cx, "expert_matmul", index, RangeSubject::Index, 0, experts as i64)?;
        return elementwise::full(cx, 0.into(), out);
    }
    let x = quantized::with_quads(cx, x)?.expand(&[out.shape[0], out.shape[1], k]);
    let lines = copy::reshape(cx, blocks, &[experts * n, bytes])?;
    let lines = quantized::with_rows(cx, &lines, format)?;

    let mut index = index.clone();
    let mut order = None;
    if places >= SORTED_FROM * experts {
        let flat = copy::reshape(cx, &index, &[places])?;
        let [sorted, rows] = order::sort(cx, &flat, 0, false, places)?;
        index = sorted;
        order = Some(rows);
    }
    let rows = if order.is_some() { SORTED_ROWS } else { 1 };
    let teams = Teams { rows, depth: cx.gpu.features.subgroup, format };
    let describe = move |value| RangeSubject::Index.error_message(value, 0, experts as i64);
    let flag = Some(cx.flag(Op::QuantizedExpertMatmul { format }.spec(), describe)?);
    // Its view outlives the launch, or the result could get its buffer.
    let order = order.as_ref().map(|rows| rows.input(0)).transpose()?;
    let routing = BoundRouting { index: index.input(0)?, order, experts, flag };

    let result = cx.allocate(&out.shape, out.dtype)?;
    let target = result.with(Layout::packed(&[places, n]));
    let grid = Grid::groups(places * n.div_ceil(teams.columns()), THREADS)
        .looping(k.div_ceil(PART_LEN * teams.depth), (4 * PART_LEN * (rows + 4)) as u64);
    for (first, piece) in lines.pieces(0)? {
        launch!(cx, grid, multiply_experts(
            x.quads(1)?, piece.input(2)?, first, routing.clone(), target.output(2)?; teams
        ))?;
    }
    Ok(result)
}
