//! Ops that give the places of elements by their order: `argmax`, `argmin`, sorts and top-k.

use cubecl::prelude::*;
use tensor_ir::{ArgReduceOp, DType, Layout, Meta, Result};

use super::index;
use super::reduce::{RUN, team_size};
use crate::context::Context;
use crate::cube::bits::{self, Bits};
use crate::cube::operand::Operand;
use crate::cube::{ops, team};
use crate::launch::{Binding, ELEMENT, Grid, arguments, launch};
use crate::view::View;

/// Up to this many of a sort are kept in few launches, each of which merges many runs.
const FEW: usize = 1024;

arguments! {
    /// The rows of a tensor, in the order of the `places` that an earlier launch has left.
    RowsArguments as Rows, RowsExpand {
        x: Binding => Operand,
        places: Option<Binding> => Operand,
        /// The entries of each row.
        len: usize => u32,
        descending: bool => u32,
        nan_first: bool => u32,
    }
}

#[derive(CubeType, CubeTypeMut, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Entry {
    place: u32,
    value: Bits,
}

#[cube]
impl Rows {
    /// Entry `index` of `row`, which starts at `start` of `x`.
    fn entry(&self, row: u32, start: u32, index: u32) -> Entry {
        let has_places = self.places.is_given();
        let place =
            if comptime!(has_places) { self.places.at(row * self.len + index).low } else { index };
        Entry { place, value: self.x.get(start + place * self.x.stride(0usize)) }
    }

    /// Equal values keep the order of their places.
    fn precedes(&self, a: Entry, b: Entry) -> bool {
        let dtype = comptime!(self.x.key.dtype);
        let a_is_nan = u32::cast_from(ops::is_nan(a.value, dtype));
        let b_is_nan = u32::cast_from(ops::is_nan(b.value, dtype));
        let is_tie = (a_is_nan == 1) | ops::equal(a.value, b.value, dtype);
        let by_value = u32::cast_from(ops::less(b.value, a.value, dtype)) == self.descending;
        select(
            a_is_nan != b_is_nan,
            a_is_nan == self.nan_first,
            select(is_tie, a.place < b.place, by_value),
        )
    }

    fn first_of(&self, a: Entry, b: Entry) -> Entry {
        let is_first = self.precedes(a, b);
        Entry {
            place: select(is_first, a.place, b.place),
            value: bits::choose(is_first, a.value, b.value),
        }
    }
}

/// Each of a row's `parts` teams finds the first of its share of the row.
#[cube]
fn find_first(id: u32, rows: Rows, out: Operand, parts: u32, #[comptime] lanes: u32) {
    let row = id / lanes / parts;
    let start = rows.x.place(row);
    let mut index = id % (parts * lanes);
    let mut best = rows.entry(row, start, min(index, rows.len - 1));
    index += parts * lanes;
    while index < rows.len {
        best = rows.first_of(best, rows.entry(row, start, index));
        index += parts * lanes;
    }
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        let mask = comptime!(1u32 << step).runtime();
        let other = Entry {
            place: plane_shuffle_xor(best.place, mask),
            value: team::exchange(best.value, mask),
        };
        best = rows.first_of(best, other);
    }
    if id.is_multiple_of(lanes) {
        out.set(id / lanes, bits::unsigned(best.place));
    }
}

pub fn arg_reduce(
    cx: &mut Context,
    op: ArgReduceOp,
    x: &View,
    dim: usize,
    out: &Meta,
) -> Result<View> {
    let descending = match op {
        ArgReduceOp::Max => true,
        ArgReduceOp::Min => false,
    };
    let count = out.shape.numel();
    let mut len = x.dims()[dim];
    let mut places: Option<View> = None;
    loop {
        let lanes = team_size(cx, len, places.is_none() && x.layout.strides()[dim] > 1);
        let parts = len.div_ceil(RUN * lanes);
        let best = cx.allocate(&[count, parts], DType::I64)?;
        let rows = RowsArguments {
            x: x.rows_along(dim).input(1)?,
            places: places.map(|it| it.input(0)).transpose()?,
            len,
            descending,
            nan_first: true,
        };
        let grid =
            Grid::threads(count * parts * lanes).looping(len.div_ceil(parts * lanes), 2 * ELEMENT);
        launch!(cx, grid, find_first(rows, best.output(0)?, parts; lanes as u32))?;
        if parts == 1 {
            return Ok(best.with(Layout::packed(&out.shape)));
        }
        (places, len) = (Some(best), parts);
    }
}

/// Merges each `ways` sorted runs of `run` entries into one, of which it keeps `kept`. An entry's
/// place there is its place in its own run, plus how many of each other run precede it.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments are its parameters")]
fn merge_runs(
    id: u32,
    rows: Rows,
    out: Operand,
    run: u32,
    ways: u32,
    kept: u32,
    #[comptime] _config: (),
) {
    let row = id / rows.len;
    let index = id % rows.len;
    let start = rows.x.place(row);
    let own = rows.entry(row, start, index);
    let merged = index / run / ways;
    let mut rank = index % run;
    for way in 0..ways {
        let other = merged * ways + way;
        if (other != index / run) & (other <= (rows.len - 1) / run) & (rank < kept) {
            let mut low = other * run;
            let mut high = min(low + run, rows.len);
            while low < high {
                let middle = low + (high - low) / 2;
                let precedes = rows.precedes(rows.entry(row, start, middle), own);
                low = select(precedes, middle + 1, low);
                high = select(precedes, high, middle);
            }
            rank += low - other * run;
        }
    }
    if rank < kept {
        out.set(out.place(row) + merged * kept + rank, bits::unsigned(own.place));
    }
}

/// The first `k` values of a stable sort, and their places. No merge keeps more than `k` of a run.
pub fn sort(
    cx: &mut Context,
    x: &View,
    dim: usize,
    descending: bool,
    k: usize,
) -> Result<[View; 2]> {
    let ways = if k <= FEW { 16 } else { 4 };
    let mut dims = x.rows_along(dim).dims().to_vec();
    let last = dims.len() - 1;
    let mut run = 1;
    let mut places: Option<View> = None;
    loop {
        let len = dims[last];
        let count = x.numel() / x.dims()[dim] * len;
        let kept = k.min(ways * run);
        dims[last] = len / (ways * run) * kept + kept.min(len % (ways * run));
        let merged = cx.allocate(&dims, DType::I64)?;
        let rows = RowsArguments {
            x: x.rows_along(dim).input(1)?,
            places: places.map(|it| it.input(0)).transpose()?,
            len,
            descending,
            nan_first: descending,
        };
        let grid = Grid::threads(count).looping(ways * (run.ilog2() as usize + 2), 2 * ELEMENT);
        launch!(cx, grid, merge_runs(rows, merged.output(1)?, run, ways, kept; ()))?;
        if ways * run >= len {
            let first = merged.rows_back_to(dim);
            return Ok([index::gather(cx, x, &first, dim)?, first]);
        }
        (places, run) = (Some(merged), kept);
    }
}
