//! Attention's gradients as five matmuls, which run on tensor cores where the forward pass does.
//! The scores are worked out again for a block of rows at a time, so memory does not grow with
//! the square of the length.

use cubecl::prelude::*;
use tensor_ir::{AttentionParams, BinaryOp, DType, Layout, Meta, Result, ScatterOp};

use super::problem::{Attention, Problem, inverse_of, weight_of};
use crate::context::Context;
use crate::cube::dtype::widened;
use crate::cube::float::{self, infinity, one, zero};
use crate::cube::operand::Operand;
use crate::cube::{functions, team};
use crate::kernels::matmul::{self, Product};
use crate::kernels::{copy, elementwise, index};
use crate::launch::{ELEMENT, Grid, launch};
use crate::view::View;

/// The most scores at a time, where the device has room for them.
const MOST_SCORES: usize = 1 << 24;
/// The most rows of a key head among them.
const BLOCK_ROWS: usize = 512;

/// Copies the keys or the values of each sequence to `out`, which is `[key heads, keys, size]`, with
/// zeros for those that no query sees: those may hold anything.
#[cube]
fn gather_cache<F: Float>(id: u32, problem: Problem, out: Operand, #[comptime] takes_values: bool) {
    let column = id % out.size(0usize);
    let key = id / out.size(0usize) % problem.keys;
    let key_head = id / out.size(0usize) / problem.keys;
    let position = problem.slots.position_of(key_head / problem.key_heads);
    let (key_start, value_start) = problem.starts_of_key(key_head, key);
    let first = problem.row(key_head, position, 0u32).first;
    let end = problem.row(key_head, position, problem.rows()).end;
    let value = if takes_values {
        problem.v.real::<F>(value_start + column * problem.v.stride(1usize))
    } else {
        problem.k.real::<F>(key_start + column * problem.k.stride(1usize))
    };
    out.set_real::<F>(id, select((key >= first) & (key < end), value, zero::<F>()));
}

/// A team takes one row of a block, which starts at `first_row` of `first_head`. From the dot
/// `products` and the gradients of the weights, it gives the `weights` and the gradients of the products.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's arguments are its parameters")]
fn softmax_gradient<F: Float>(
    id: u32,
    problem: Problem,
    products: Operand,
    weight_gradients: Operand,
    weights: Operand,
    product_gradients: Operand,
    first_head: u32,
    first_row: u32,
    #[comptime] lanes: u32,
) {
    let (rows, keys) = (products.size(0usize), products.size(1usize));
    let key_head = first_head + id / lanes / rows;
    let position = problem.slots.position_of(key_head / problem.key_heads);
    let row = problem.row(key_head, position, first_row + id / lanes % rows);
    let start = id / lanes * keys;
    let mut own_top = -infinity::<F>();
    for key in range_stepped(id % lanes, keys, lanes.runtime()) {
        own_top = float::maximum::<F>(
            own_top,
            problem.score::<F>(row, key, products.real::<F>(start + key)),
        );
    }
    let top = team::maximum::<F>(own_top, lanes);
    let mut total = zero::<F>();
    let mut weighted = zero::<F>();
    for key in range_stepped(id % lanes, keys, lanes.runtime()) {
        let weight =
            weight_of::<F>(problem.score::<F>(row, key, products.real::<F>(start + key)), top);
        total += weight;
        weighted += weight * weight_gradients.real::<F>(start + key);
    }
    let inverse = inverse_of::<F>(team::sum::<F>(total, lanes));
    let mean = team::sum::<F>(weighted, lanes) * inverse;
    for key in range_stepped(id % lanes, keys, lanes.runtime()) {
        let product = products.real::<F>(start + key);
        let weight = weight_of::<F>(problem.score::<F>(row, key, product), top) * inverse;
        let scale = float::of_bits::<F>(problem.scale);
        let mut slope = scale;
        #[unroll]
        for index in 0..problem.softcap.len() {
            let capped =
                functions::tanh::<F>(product * scale / float::of_bits::<F>(problem.softcap[index]));
            slope *= one::<F>() - capped * capped;
        }
        weights.set_real::<F>(start + key, weight);
        product_gradients.set_real::<F>(
            start + key,
            weight * (weight_gradients.real::<F>(start + key) - mean) * slope,
        );
    }
}

/// The gradients of the queries, the keys and the values.
pub fn gradients(
    cx: &mut Context,
    [q, k, v]: [&View; 3],
    gradient: &View,
    rest: &[View],
    params: &AttentionParams,
) -> Result<[View; 3]> {
    let zeros = |cx: &mut Context, dims: &[usize], dtype| {
        elementwise::full(cx, 0.into(), &Meta::new(dims, dtype)?)
    };
    if gradient.numel() == 0
        || v.numel() == 0
        || params.optional(rest)[2].is_some_and(|table| table.numel() == 0)
    {
        return Ok([
            zeros(cx, q.dims(), q.dtype)?,
            zeros(cx, k.dims(), k.dtype)?,
            zeros(cx, v.dims(), v.dtype)?,
        ]);
    }
    let problem = Attention::new(cx, "attention_grad", [q, k, v], rest, params, gradient.clone())?;
    let Attention { batch, queries, keys, .. } = problem;
    let (key_heads, group) = (batch * problem.arguments.key_heads, problem.arguments.group);
    let (dtype, wide) = (q.dtype, widened(q.dtype));
    let by_rows = |cx: &mut Context, x: &View| {
        let size = x.dims()[3];
        let grouped =
            copy::reshape(cx, x, &[key_heads, group, queries, size])?.permute([0, 2, 1, 3]);
        copy::reshape(cx, &grouped, &[key_heads, problem.rows(), size])
    };
    let (q_rows, gradient_rows) = (by_rows(cx, q)?, by_rows(cx, gradient)?);
    let gathered = |cx: &mut Context, x: &View, takes_values: bool| {
        let out = cx.allocate(&[key_heads, keys, x.dims()[3]], dtype)?;
        let grid = Grid::threads(out.numel());
        launch!(cx, grid, gather_cache[dtype](problem.arguments.clone(), out.output(1)?; takes_values)).map(|_| out)
    };
    let (k_rows, v_rows) = (gathered(cx, k, false)?, gathered(cx, v, true)?);
    let multiply = |cx: &mut Context, a: &View, b: &View, dtype: DType| {
        let out = Meta::new(&[a.dims()[0], a.dims()[1], b.dims()[2]], dtype)?;
        if out.shape.contains(&0) {
            return cx.allocate(&out.shape, dtype);
        }
        matmul::matmul(
            cx,
            Product { a: a.clone(), b: b.clone(), format: None, precision: params.precision },
            &[],
            &out,
        )
    };

    let q_gradient = cx.allocate(q_rows.dims(), dtype)?;
    let k_gradient = zeros(cx, k_rows.dims(), wide)?;
    let v_gradient = zeros(cx, v_rows.dims(), wide)?;
    // Few heads with many rows, since thin matmuls would take no tensor cores.
    let fitting = cx.fitting(MOST_SCORES * wide.size(), keys * wide.size());
    let at_once = fitting.min(BLOCK_ROWS).min(problem.rows());
    let heads_at_once = fitting / at_once;
    let firsts = (0..problem.rows()).step_by(at_once);
    let blocks = (0..key_heads).step_by(heads_at_once);
    for (first_head, first) in blocks.flat_map(|head| firsts.clone().map(move |row| (head, row))) {
        let heads = heads_at_once.min(key_heads - first_head);
        let of_heads = |x: &View| x.narrow(0, first_head, heads);
        let count = at_once.min(problem.rows() - first);
        let mut seen = keys;
        if params.causal && !params.positioned {
            seen = seen.min((first + count).div_ceil(group).next_multiple_of(128));
        }
        let [q_block, gradient_block] =
            [&q_rows, &gradient_rows].map(|x| of_heads(x).narrow(1, first, count));
        let [k_block, v_block] = [&k_rows, &v_rows].map(|x| of_heads(x).narrow(1, 0, seen));
        let products = multiply(cx, &q_block, &k_block.transposed(), wide)?;
        let weight_gradients = multiply(cx, &gradient_block, &v_block.transposed(), wide)?;
        let weights = cx.allocate(products.dims(), dtype)?;
        let product_gradients = cx.allocate(products.dims(), dtype)?;
        let lanes = cx.gpu.features.subgroup;
        let grid =
            Grid::threads(heads * count * lanes).looping(3 * seen.div_ceil(lanes), 4 * ELEMENT);
        launch!(cx, grid, softmax_gradient[dtype](
            problem.arguments.clone(), products.input(2)?, weight_gradients.input(0)?,
            weights.output(0)?, product_gradients.output(0)?, first_head, first; lanes as u32
        ))?;
        drop((products, weight_gradients));

        let part = multiply(cx, &product_gradients, &k_block, dtype)?;
        copy::assign(cx, &of_heads(&q_gradient).narrow(1, first, count), &part)?;
        for (total, a, b) in
            [(&k_gradient, &product_gradients, &q_block), (&v_gradient, &weights, &gradient_block)]
        {
            let (total, part) =
                (of_heads(total).narrow(1, 0, seen), multiply(cx, &a.transposed(), b, wide)?);
            elementwise::binary_into(cx, BinaryOp::Add, [&total, &part], &total)?;
        }
    }

    let by_head = q_gradient
        .with(Layout::packed(&[key_heads, queries, group, q.dims()[3]]))
        .permute([0, 2, 1, 3]);
    let table = params.optional(rest)[2];
    Ok([
        copy::reshape(cx, &by_head, q.dims())?,
        in_cache(cx, &k_gradient, k, table)?,
        in_cache(cx, &v_gradient, v, table)?,
    ])
}

/// The gradient of `cache`, from that of each sequence's keys. Blocks that sequences share get the sum.
fn in_cache(cx: &mut Context, gradient: &View, cache: &View, table: Option<&View>) -> Result<View> {
    let [_, heads, len, size] = [0, 1, 2, 3].map(|dim| cache.dims()[dim]);
    let summed = match table {
        None => gradient.with(Layout::packed(cache.dims())),
        Some(table) => {
            let by_entry = Layout::packed(&[table.dims()[0], heads, table.dims()[1], len, size])
                .permute([0, 2, 1, 3, 4]);
            let source =
                copy::reshape(cx, &gradient.with(by_entry), &[table.numel(), heads, len, size])?;
            let blocks = copy::reshape(cx, table, &[table.numel(), 1, 1, 1])?.expand(source.dims());
            let zeros = elementwise::full(cx, 0.into(), &Meta::new(cache.dims(), gradient.dtype)?)?;
            index::scatter(cx, ScatterOp::Add, &zeros, &blocks, &source, 0)?
        }
    };
    if summed.dtype == cache.dtype {
        Ok(summed)
    } else {
        elementwise::cast(cx, &summed, cache.dtype)
    }
}
