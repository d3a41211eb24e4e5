//! Folds and running sums. Each launch shortens the rows, so that no thread's loop is long and
//! the rounding error of a long sum stays small.

use cubecl::prelude::*;
use cubek_reduce::components::instructions::ReduceOperationConfig;
use cubek_reduce::launch::{RoutineStrategy, VectorizationStrategy};
use cubek_reduce::routines::{
    BlueprintStrategy, cube::CubeStrategy, plane::PlaneStrategy, unit::UnitStrategy,
};
use cubek_reduce::{ReduceDtypes, ReduceStrategy};
use tensor_ir::{BinaryOp, DType, Layout, Meta, ReduceOp, Result};

use super::elementwise;
use crate::context::Context;
use crate::cube::bits::{self, Bits};
use crate::cube::dtype::{encode, widened};
use crate::cube::operand::Operand;
use crate::cube::{float, ops, team};
use crate::cubek::{Call, refusal};
use crate::features::element;
use crate::launch::{ELEMENT, Grid, launch};
use crate::tune::{choose, size_class};
use crate::view::View;

/// How many elements one thread takes.
pub const RUN: usize = 64;
/// A sum of fewer elements is not worth tuning.
const FEWEST_TUNED: usize = 1 << 20;
/// cubek may give a row to one thread, whose plain sum loses precision with its length.
const LONGEST_FOR_CUBEK: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Routine {
    Passes,
    /// cubek's, with a thread, a subgroup or a workgroup for each row.
    Unit,
    Plane,
    Cube,
}

pub fn reduce(cx: &mut Context, op: ReduceOp, x: &View, mask: u8, out: &Meta) -> Result<View> {
    let rows = out.shape.numel();
    let len = x.numel() / rows;
    if len == 0 {
        let of_nothing = match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::Any => 0.0,
            ReduceOp::Mean => f64::NAN,
            ReduceOp::Prod | ReduceOp::Min | ReduceOp::All => 1.0,
        };
        return elementwise::full(cx, of_nothing.into(), out);
    }
    let dims = |folded: u8| (0..x.dims().len()).filter(move |dim| mask >> dim & 1 == folded);
    let kept = x.layout.permute(dims(0)).merged();
    // Neighbouring threads should read neighbouring elements.
    let across = rows > 1 && kept.strides().ends_with(&[1]);
    let x = x.permute(dims(0).chain(dims(1)));

    // cubek's maximum and minimum leave NaN to the driver, so only sums go to it.
    let is_tuned = matches!(op, ReduceOp::Sum | ReduceOp::Mean)
        && [x.dtype, out.dtype] == [DType::F32; 2]
        && len <= LONGEST_FOR_CUBEK
        && (FEWEST_TUNED..=(cx.gpu.features.quantum() / ELEMENT) as usize).contains(&x.numel());
    let rivals = [Routine::Passes, Routine::Unit, Routine::Plane, Routine::Cube];
    let class = || format!("sum {} of {} across={across}", size_class(rows), size_class(len));
    let folded = choose(cx, class, &rivals[..if is_tuned { 4 } else { 1 }], &[], |cx, routine| {
        run(cx, routine, op, &x, rows, across, out.dtype)
    })?;
    Ok(folded.with(Layout::packed(&out.shape)))
}

/// Folds the last dimensions of `x`, which leaves `rows`.
fn run(
    cx: &mut Context,
    routine: Routine,
    op: ReduceOp,
    x: &View,
    rows: usize,
    across: bool,
    dtype: DType,
) -> Result<View> {
    let routine = match routine {
        Routine::Passes => return in_passes(cx, op, x.clone(), rows, across, dtype),
        Routine::Unit => RoutineStrategy::Unit(BlueprintStrategy::Inferred(UnitStrategy)),
        Routine::Plane => {
            RoutineStrategy::Plane(BlueprintStrategy::Inferred(PlaneStrategy { independent: true }))
        }
        Routine::Cube => {
            RoutineStrategy::Cube(BlueprintStrategy::Inferred(CubeStrategy { use_planes: false }))
        }
    };
    let len = x.numel() / rows;
    let matrix = x.with(x.layout.reshape(&[rows, len]).ok_or_else(|| refusal("it is no matrix"))?);
    let (matrix, axis, out_dims) =
        if across { (matrix.transposed(), 0, [1, rows]) } else { (matrix, 1, [rows, 1]) };
    if !matrix.layout.is_contiguous() {
        return Err(refusal("it is not contiguous"));
    }
    let out = cx.allocate(&out_dims, dtype)?;
    let (input, output) = (matrix.binding()?, out.binding()?);
    let kernel = format!("{op:?} {routine:?} {axis} {} {}", size_class(rows), size_class(len));
    let strategy = ReduceStrategy {
        routine,
        vectorization: VectorizationStrategy { parallel_output_vectorization: false },
        autotune_level: Default::default(),
    };
    let operation =
        if op == ReduceOp::Mean { ReduceOperationConfig::Mean } else { ReduceOperationConfig::Sum };
    let types = ReduceDtypes {
        input: element(x.dtype),
        output: element(dtype),
        accumulation: element(DType::F32),
    };
    let call =
        Call { kernel, out: &out, work: x.numel() as u64 * ELEMENT, uses_tensor_cores: false };
    cx.call_cubek(call, |client| {
        cubek_reduce::reduce(client, input, output, axis, strategy, operation, types)
    })?;
    Ok(out)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Fold {
    join: BinaryOp,
    /// The threads of a team.
    lanes: u32,
    /// Whether it ends a mean.
    divides: bool,
}

/// Each of a row's `parts` teams folds its share of the row.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments are its parameters")]
fn fold_rows<F: Float>(
    id: u32,
    x: Operand,
    out: Operand,
    across: u32,
    rows: u32,
    len: u32,
    parts: u32,
    neutral: Bits,
    count: Bits,
    #[comptime] fold: Fold,
) {
    let dtype = comptime!(out.key.dtype);
    let lanes = comptime!(fold.lanes);
    let join = comptime!(fold.join);
    let team = id / lanes;
    let row = select(across == 1, team % rows, team / parts);
    let part = select(across == 1, team / rows, team % parts);
    let mut index = part * lanes + id % lanes;
    // A thread that has no element starts a maximum or a minimum from the last one.
    let mut total = x.at(row * len + min(index, len - 1));
    if comptime!(matches!(join, BinaryOp::Add | BinaryOp::Mul)) {
        total = bits::choose(index < len, total, neutral);
    }
    index += parts * lanes;
    let mut excess = float::zero::<F>();
    while index < len {
        let term = x.at(row * len + index);
        if comptime!(join == BinaryOp::Add && dtype.is_float()) {
            let (sum, left) = float::add_compensated::<F>(
                float::of_bits::<F>(total),
                excess,
                float::of_bits::<F>(term),
            );
            total = float::bits_of::<F>(sum);
            excess = left;
        } else {
            total = ops::binary(total, term, join, dtype);
        }
        index += parts * lanes;
    }
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        total = ops::binary(
            total,
            team::exchange(total, comptime!(1u32 << step).runtime()),
            join,
            dtype,
        );
    }
    if comptime!(fold.divides) {
        total = ops::binary(total, count, BinaryOp::Div, dtype);
    }
    if id.is_multiple_of(lanes) {
        out.set(row * parts + part, total);
    }
}

/// How many threads share a part of a row of `len`, which lies along its buffer unless `across`.
pub fn team_size(cx: &Context, len: usize, across: bool) -> usize {
    if across || len <= RUN { 1 } else { cx.gpu.features.subgroup }
}

fn in_passes(
    cx: &mut Context,
    op: ReduceOp,
    mut x: View,
    rows: usize,
    mut across: bool,
    dtype: DType,
) -> Result<View> {
    let join = match op {
        ReduceOp::Sum | ReduceOp::Mean => BinaryOp::Add,
        ReduceOp::Prod => BinaryOp::Mul,
        ReduceOp::Max | ReduceOp::Any => BinaryOp::Maximum,
        ReduceOp::Min | ReduceOp::All => BinaryOp::Minimum,
    };
    let neutral = encode(i64::from(join == BinaryOp::Mul), dtype);
    let mut len = x.numel() / rows;
    let count = encode(len, dtype);
    loop {
        let lanes = team_size(cx, len, across);
        let parts = len.div_ceil(RUN * lanes);
        let folded =
            cx.allocate(&[rows, parts], if parts == 1 { dtype } else { widened(dtype) })?;
        let fold = Fold { join, lanes: lanes as u32, divides: op == ReduceOp::Mean && parts == 1 };
        let grid =
            Grid::threads(rows * parts * lanes).looping(len.div_ceil(parts * lanes), ELEMENT);
        launch!(cx, grid, fold_rows[dtype](x.input(0)?, folded.output(0)?, across, rows, len, parts, neutral, count; fold))?;
        if parts == 1 {
            return Ok(folded);
        }
        (x, len, across) = (folded, parts, false);
    }
}

/// Sums one block of a row, and writes its total if `is_total`, or else each of its running sums.
#[cube]
fn scan_block(
    id: u32,
    x: Operand,
    before: Operand,
    out: Operand,
    len: u32,
    blocks: u32,
    #[comptime] is_total: bool,
) {
    let run = comptime!(RUN as u32);
    let block = id % blocks;
    let start = id / blocks * len + block * run;
    let mut total = bits::unsigned(0u32);
    let has_before = before.is_given();
    if comptime!(has_before) {
        total = bits::choose(block > 0, before.at(max(id, 1u32) - 1), total);
    }
    for step in 0..min(len - block * run, run) {
        total = ops::binary(total, x.at(start + step), BinaryOp::Add, comptime!(out.key.dtype));
        if comptime!(!is_total) {
            out.set(start + step, total);
        }
    }
    if is_total {
        out.set(id, total);
    }
}

/// The running sums along the last dimension, as `dtype`.
pub fn cumsum(cx: &mut Context, x: &View, dtype: DType) -> Result<View> {
    let len = x.dims()[x.dims().len() - 1];
    let rows = x.numel() / len;
    let blocks = len.div_ceil(RUN);
    let scan = |cx: &mut Context, before: Option<&View>, out: &View, is_total: bool| {
        let grid = Grid::threads(rows * blocks).looping(RUN.min(len), 2 * ELEMENT);
        let before = before.map(|it| it.input(0)).transpose()?;
        launch!(cx, grid, scan_block(x.input(0)?, before, out.output(0)?, len, blocks; is_total))
    };
    let mut before = None;
    if blocks > 1 {
        let totals = cx.allocate(&[rows, blocks], widened(dtype))?;
        scan(cx, None, &totals, true)?;
        before = Some(cumsum(cx, &totals, totals.dtype)?);
    }
    let out = cx.allocate(x.dims(), dtype)?;
    scan(cx, before.as_ref(), &out, false)?;
    Ok(out)
}
