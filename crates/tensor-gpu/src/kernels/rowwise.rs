//! Ops that turn each row into a new one: softmax and the norms.

use cubecl::prelude::*;
use tensor_ir::{BinaryOp, DType, Meta, NormOp, Op, ReduceOp, Result, SoftmaxOp, UnaryOp};

use super::elementwise::{self, cast};
use super::reduce::reduce;
use crate::context::Context;
use crate::cube::bits::Bits;
use crate::cube::dtype::{encode, widened};
use crate::cube::float::{self, infinity, one, zero};
use crate::cube::operand::{Operand, first_or};
use crate::cube::{Quad, functions, quad_of, team};
use crate::launch::{ELEMENT, Grid, launch};
use crate::view::View;

/// A longer row is too much for one workgroup, and takes several launches.
const LONGEST: usize = 1 << 18;

/// The threads that share a row: part of a subgroup, or a whole workgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Team {
    threads: u32,
    subgroup: u32,
}

/// The team for the rows of `x`, and the launch in which it passes three times over each.
fn plan(cx: &Context, x: &View) -> (Team, Grid) {
    let len = x.dims()[x.dims().len() - 1];
    let rows = x.numel() / len;
    let subgroup = cx.gpu.features.subgroup;
    let (threads, grid) = if len <= 64 * subgroup {
        (subgroup, Grid::threads(rows * subgroup))
    } else {
        (256, Grid::groups(rows, 256))
    };
    let team = Team { threads: threads as u32, subgroup: subgroup as u32 };
    (team, grid.looping(3 * len.div_ceil(4 * threads), 8 * ELEMENT))
}

/// The row of a thread or of its workgroup, and the thread's first column.
#[cube]
fn row_and_column(number: u32, #[comptime] team: Team) -> (u32, u32) {
    let threads = comptime!(team.threads);
    if comptime!(team.threads > team.subgroup) {
        (number, 4 * UNIT_POS_X)
    } else {
        (number / threads, 4 * (number % threads))
    }
}

#[cube]
fn sum<F: Float>(quad: Quad<F>, #[comptime] team: Team) -> F {
    let own = (quad.extract(0usize) + quad.extract(1usize))
        + (quad.extract(2usize) + quad.extract(3usize));
    team::fold::<F>(own, false, comptime!(team.threads), comptime!(team.subgroup))
}

/// The four elements from `column` of the row at `start`.
#[cube]
fn columns<F: Float>(x: &Operand, start: u32, column: u32) -> Quad<F> {
    x.quad::<F>(start + column * x.stride(0usize), x.stride(0usize), x.size(0usize) - column)
}

#[cube]
fn exp_of<F: Float>(x: Quad<F>) -> Quad<F> {
    quad_of::<F>(
        functions::exp::<F>(x.extract(0usize)),
        functions::exp::<F>(x.extract(1usize)),
        functions::exp::<F>(x.extract(2usize)),
        functions::exp::<F>(x.extract(3usize)),
    )
}

#[cube]
fn softmax_row<F: Float>(number: u32, x: Operand, out: Operand, #[comptime] config: (Team, bool)) {
    let team = comptime!(config.0);
    let step = comptime!(4 * team.threads).runtime();
    let (row, first) = row_and_column(number, team);
    let start = x.place(row);
    let len = x.size(0usize);
    let mut own_top = -infinity::<F>();
    for column in range_stepped(first, len, step) {
        let quad = columns::<F>(&x, start, column);
        #[unroll]
        for lane in 0..4usize {
            own_top = float::maximum::<F>(own_top, quad.extract(lane));
        }
    }
    let top = Quad::<F>::new(team::fold::<F>(
        own_top,
        true,
        comptime!(team.threads),
        comptime!(team.subgroup),
    ));
    let mut totals = Quad::<F>::new(zero::<F>());
    for column in range_stepped(first, len, step) {
        totals += first_or::<F>(
            exp_of::<F>(columns::<F>(&x, start, column) - top),
            len - column,
            zero::<F>(),
        );
    }
    let total = sum::<F>(totals, team);
    let log_total = functions::log::<F>(total);
    for column in range_stepped(first, len, step) {
        let below = columns::<F>(&x, start, column) - top;
        let result = if comptime!(config.1) {
            // A compiler would add the two subtrahends first, and lose the smaller.
            quad_of::<F>(
                float::opaque::<F>(below.extract(0usize)),
                float::opaque::<F>(below.extract(1usize)),
                float::opaque::<F>(below.extract(2usize)),
                float::opaque::<F>(below.extract(3usize)),
            ) - Quad::<F>::new(log_total)
        } else {
            exp_of::<F>(below) / Quad::<F>::new(total)
        };
        out.set_quad::<F>(row * len + column, 1u32, len - column, result);
    }
}

pub fn softmax(cx: &mut Context, op: SoftmaxOp, x: &View, dim: usize) -> Result<View> {
    let is_log = match op {
        SoftmaxOp::Softmax => false,
        SoftmaxOp::LogSoftmax => true,
    };
    let is_long = x.dims()[dim] > LONGEST;
    let x = x.rows_along(dim);
    let out = cx.allocate(x.dims(), x.dtype)?;
    if is_long {
        let top = fold(cx, ReduceOp::Max, &x)?;
        let below = cast(cx, &x, widened(x.dtype))?;
        elementwise::binary_into(cx, BinaryOp::Sub, [&below, &top], &below)?;
        let powers = unary(cx, UnaryOp::Exp, &below)?;
        let total = fold(cx, ReduceOp::Sum, &powers)?;
        if is_log {
            let log_total = unary(cx, UnaryOp::Log, &total)?;
            elementwise::binary_into(cx, BinaryOp::Sub, [&below, &log_total], &out)?;
        } else {
            elementwise::binary_into(cx, BinaryOp::Div, [&powers, &total], &out)?;
        }
    } else {
        let (team, grid) = plan(cx, &x);
        launch!(cx, grid, softmax_row[x.dtype](x.quads(1)?, out.quads(1)?.written(); (team, is_log)))?;
    }
    Ok(out.rows_back_to(dim))
}

#[cube]
fn norm_row<F: Float>(
    number: u32,
    x: Operand,
    weight: Operand,
    bias: Operand,
    out: Operand,
    eps: Bits,
    #[comptime] config: (Team, bool),
) {
    let team = comptime!(config.0);
    let step = comptime!(4 * team.threads).runtime();
    let (row, first) = row_and_column(number, team);
    let start = x.place(row);
    let len = x.size(0usize);
    let mut mean = Quad::<F>::new(zero::<F>());
    if comptime!(config.1) {
        for column in range_stepped(first, len, step) {
            mean += first_or::<F>(columns::<F>(&x, start, column), len - column, zero::<F>());
        }
        mean = Quad::<F>::new(sum::<F>(mean, team) / F::cast_from(len));
    }
    let mut squares = Quad::<F>::new(zero::<F>());
    for column in range_stepped(first, len, step) {
        let centred =
            first_or::<F>(columns::<F>(&x, start, column) - mean, len - column, zero::<F>());
        squares += centred * centred;
    }
    let variance = sum::<F>(squares, team) / F::cast_from(len);
    let scale =
        Quad::<F>::new(one::<F>() / functions::sqrt::<F>(variance + float::of_bits::<F>(eps)));
    for column in range_stepped(first, len, step) {
        let mut result = (columns::<F>(&x, start, column) - mean)
            * scale
            * columns::<F>(&weight, weight.offset, column);
        let has_bias = bias.is_given();
        if comptime!(has_bias) {
            result += columns::<F>(&bias, bias.offset, column);
        }
        out.set_quad::<F>(row * len + column, 1u32, len - column, result);
    }
}

pub fn norm(
    cx: &mut Context,
    op: NormOp,
    x: &View,
    weight: &View,
    bias: Option<&View>,
    eps: f64,
) -> Result<View> {
    let is_centred = match op {
        NormOp::Layer => true,
        NormOp::Rms => false,
    };
    let out = cx.allocate(x.dims(), x.dtype)?;
    if weight.numel() <= LONGEST {
        let (team, grid) = plan(cx, x);
        let bias = bias.map(|bias| bias.quads(1)).transpose()?;
        let eps = encode(eps, x.dtype);
        launch!(cx, grid, norm_row[x.dtype](
            x.quads(1)?, weight.quads(1)?, bias, out.quads(1)?.written(), eps; (team, is_centred)
        ))?;
        return Ok(out);
    }
    let values = cast(cx, x, widened(x.dtype))?;
    if is_centred {
        let mean = fold(cx, ReduceOp::Mean, &values)?;
        elementwise::binary_into(cx, BinaryOp::Sub, [&values, &mean], &values)?;
    }
    let squares = cx.allocate(values.dims(), values.dtype)?;
    elementwise::binary_into(cx, BinaryOp::Mul, [&values, &values], &squares)?;
    let variance = fold(cx, ReduceOp::Mean, &squares)?;
    let add_eps = Op::BinaryScalar { op: BinaryOp::Add, scalar: eps.into(), reversed: false };
    elementwise::apply(cx, &add_eps, std::slice::from_ref(&variance), &variance, None)?;
    let scale = unary(cx, UnaryOp::Rsqrt, &variance)?;
    elementwise::binary_into(cx, BinaryOp::Mul, [&values, &scale], &values)?;
    elementwise::binary_into(
        cx,
        BinaryOp::Mul,
        [&values, weight],
        if bias.is_some() { &values } else { &out },
    )?;
    if let Some(bias) = bias {
        elementwise::binary_into(cx, BinaryOp::Add, [&values, bias], &out)?;
    }
    Ok(out)
}

/// Folds each row into one element that is not rounded to half precision.
fn fold(cx: &mut Context, op: ReduceOp, x: &View) -> Result<View> {
    let last = x.dims().len() - 1;
    let dtype: DType = widened(x.dtype);
    reduce(cx, op, x, 1 << last, &Meta::new(x.narrow(last, 0, 1).dims(), dtype)?)
}

fn unary(cx: &mut Context, op: UnaryOp, x: &View) -> Result<View> {
    elementwise::unfused(
        cx,
        &Op::Unary { op },
        std::slice::from_ref(x),
        &Meta::new(x.dims(), x.dtype)?,
    )
}
