//! Our own matmul, whose threads keep a tile of the result in registers. It reads weights as they
//! are stored, quantized ones too, and for up to 16 rows it reads each of them once.

use cubecl::prelude::*;
use tensor_ir::{BinaryOp, DType, Quantization, Result};

use super::{Product, THIN};
use crate::context::Context;
use crate::cube::bits::{self, Bits};
use crate::cube::dtype::{self, widened};
use crate::cube::operand::{Operand, first_or};
use crate::cube::{Quad, float, ops, quad_of, team};
use crate::features::Features;
use crate::kernels::quantized::unpack::{self, PART_LEN};
use crate::launch::{ELEMENT, Grid, launch};
use crate::view::View;

/// With fewer workgroups than this, threads share the inner dimension too.
const ENOUGH_GROUPS: usize = 256;

/// How a workgroup's threads share its tile, which is `rows` by `4 * quads * spans`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub rows: usize,
    /// The threads side by side, each with four columns.
    pub quads: usize,
    /// How many such rows of threads' columns each thread takes.
    pub spans: usize,
    /// The threads that share the inner dimension of the same columns.
    pub depth: usize,
    /// Whether neighbouring elements of `b` are neighbouring columns. Neighbouring threads then take
    /// neighbouring columns, and otherwise neighbouring steps of the inner dimension.
    is_along_columns: bool,
    /// Whether the inner dimension may end within a step of four.
    has_tail: bool,
    format: Option<Quantization>,
}

impl Tiling {
    fn plan(features: &Features, product: &Product, spans: usize) -> Self {
        let [batch, m, n, k] = product.sizes();
        let strides = &product.b.layout.strides()[product.rows()..];
        let is_along_columns = product.format.is_none() && strides[1] == 1 && n > 1;
        let rows = m.min(THIN).next_power_of_two();
        let is_wide = batch * m.div_ceil(rows) * n.div_ceil(4 * 64) >= ENOUGH_GROUPS;
        let spans = if product.format.is_some() { 1 } else { spans };
        let (quads, depth) = if spans > 1 {
            (8, 1)
        } else if k < 64 || (is_wide && is_along_columns) {
            (64, 1)
        } else if is_along_columns {
            (8, 16)
        } else {
            ((64 / features.subgroup).max(4), features.subgroup)
        };
        Self {
            rows,
            quads,
            spans,
            depth,
            is_along_columns,
            has_tail: k % 4 != 0,
            format: product.format,
        }
    }

    pub fn columns(&self) -> usize {
        4 * self.quads * self.spans
    }
}

/// Four steps of the inner dimension for four columns, with one vector for each step.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Block {
    first: Quad<f32>,
    second: Quad<f32>,
    third: Quad<f32>,
    fourth: Quad<f32>,
}

crate::cube::copied_by_value!(BlockExpand);

#[cube]
fn across(columns: &Sequence<Quad<f32>>, #[comptime] step: usize) -> Quad<f32> {
    quad_of::<f32>(
        columns[0].extract(step),
        columns[1].extract(step),
        columns[2].extract(step),
        columns[3].extract(step),
    )
}

#[cube]
impl Block {
    /// From one vector for each column.
    fn of_columns(columns: &Sequence<Quad<f32>>) -> Block {
        Block {
            first: across(columns, 0usize),
            second: across(columns, 1usize),
            third: across(columns, 2usize),
            fourth: across(columns, 3usize),
        }
    }

    /// `sum`, plus the row `left` times the block.
    fn add_to(&self, sum: Quad<f32>, left: Quad<f32>) -> Quad<f32> {
        let sum = fma(self.first, Quad::<f32>::new(left.extract(0usize)), sum);
        let sum = fma(self.second, Quad::<f32>::new(left.extract(1usize)), sum);
        let sum = fma(self.third, Quad::<f32>::new(left.extract(2usize)), sum);
        fma(self.fourth, Quad::<f32>::new(left.extract(3usize)), sum)
    }
}

/// Where column `column + lane` of the matrix at `start` begins. Past the edge, the last stands in.
#[cube]
fn column_start(b: &Operand, start: u32, column: u32, #[comptime] lane: u32) -> u32 {
    start + min(column + lane, b.size(1usize) - 1) * b.stride(1usize)
}

/// The block of a matrix of floats from `column` and step `inner`, with zeros past the last step.
#[cube]
fn block_of(b: &Operand, start: u32, column: u32, inner: u32, #[comptime] tiling: Tiling) -> Block {
    let left = if comptime!(tiling.has_tail) { b.size(0usize) - inner } else { 4u32.runtime() };
    let mut quads = Sequence::new();
    #[unroll]
    for lane in 0..4u32 {
        if comptime!(tiling.is_along_columns) {
            let at = start + (inner + min(lane, left - 1)) * b.stride(0usize) + column;
            let quad = b.quad::<f32>(at, 1u32, b.size(1usize) - column);
            quads.push(if comptime!(tiling.has_tail) {
                first_or::<f32>(quad, select(lane < left, 4u32, 0u32), 0f32)
            } else {
                quad
            });
        } else {
            let at = column_start(b, start, column, lane) + inner * b.stride(0usize);
            quads.push(b.quad_or::<f32>(at, b.stride(0usize), left, 0f32));
        }
    }
    if comptime!(tiling.is_along_columns) {
        Block { first: quads[0], second: quads[1], third: quads[2], fourth: quads[3] }
    } else {
        Block::of_columns(&quads)
    }
}

/// Adds to the `sums` of each row of `a` its products with one `part` of four columns of `blocks`.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's values cannot be grouped for free")]
pub fn add_part(
    a: &Operand,
    row_starts: &Sequence<u32>,
    stride: u32,
    blocks: &Operand,
    column_starts: &Sequence<u32>,
    part: u32,
    sums: &mut Array<Quad<f32>>,
    #[comptime] format: Quantization,
) {
    let first = unpack::values_of(blocks, column_starts[0], part, format);
    let second = unpack::values_of(blocks, column_starts[1], part, format);
    let third = unpack::values_of(blocks, column_starts[2], part, format);
    let fourth = unpack::values_of(blocks, column_starts[3], part, format);
    #[unroll]
    for quad in 0..4usize {
        let mut columns = Sequence::new();
        columns.push(first[quad]);
        columns.push(second[quad]);
        columns.push(third[quad]);
        columns.push(fourth[quad]);
        let block = Block::of_columns(&columns);
        let inner = unpack::quad_start(part, quad, format) * stride;
        #[unroll]
        for row in 0..row_starts.len() {
            sums[row] =
                block.add_to(sums[row], a.quad::<f32>(row_starts[row] + inner, stride, 4u32));
        }
    }
}

/// Writes one element with what is added to it, each sum rounded as the op that it stands for would.
#[cube]
fn finish(
    sum: Bits,
    addends: &Sequence<Operand>,
    out: &Operand,
    batch: u32,
    row: u32,
    column: u32,
) {
    let dtype = comptime!(out.key.dtype);
    let mut value = sum;
    #[unroll]
    for index in 0..addends.len() {
        let addend = &addends[index];
        let at = addend.place(batch) + row * addend.stride(0usize) + column * addend.stride(1usize);
        value = ops::binary(dtype::rounded(value, dtype), addend.get(at), BinaryOp::Add, dtype);
    }
    out.set(out.place(batch) + row * out.stride(0usize) + column * out.stride(1usize), value);
}

#[cube]
fn multiply_tile(
    group: u32,
    a: Operand,
    b: Operand,
    addends: Sequence<Operand>,
    out: Operand,
    #[comptime] tiling: Tiling,
) {
    let rows = comptime!(tiling.rows);
    let spans = comptime!(tiling.spans);
    let quads = comptime!(tiling.quads as u32);
    let depth = comptime!(tiling.depth as u32);
    let (m, n, k) = (out.size(0usize), out.size(1usize), a.size(1usize));
    let (quad, layer) = if comptime!(tiling.is_along_columns || depth == 1) {
        (UNIT_POS_X % quads, UNIT_POS_X / quads)
    } else {
        (UNIT_POS_X / depth, UNIT_POS_X % depth)
    };
    let layer = if comptime!(depth == 1) { 0u32.runtime() } else { layer };
    let width = comptime!(tiling.columns() as u32);
    let row_tiles = (m + comptime!(rows as u32 - 1)) / comptime!(rows as u32);
    let column_tiles = (n + comptime!(width - 1)) / width;
    let first_row = group % row_tiles * comptime!(rows as u32);
    let first_column = group / row_tiles % column_tiles * width + 4 * quad;
    let batch = group / row_tiles / column_tiles;

    // Past the edge, a thread reads the last row or vector again, and writes nothing.
    let b_start = b.place(batch);
    let mut row_starts = Sequence::<u32>::new();
    #[unroll]
    for row in 0..rows {
        row_starts.push(
            a.place(batch) + min(first_row + comptime!(row as u32), m - 1) * a.stride(0usize),
        );
    }
    let mut columns = Sequence::<u32>::new();
    #[unroll]
    for span in 0..spans {
        columns.push(min(first_column + comptime!(4 * quads * span as u32), (n - 1) / 4 * 4));
    }
    let mut sums = Array::<Quad<f32>>::new(comptime!(rows * spans));
    #[unroll]
    for index in 0..comptime!(rows * spans) {
        sums[index] = Quad::<f32>::new(0f32);
    }

    let stride = a.stride(1usize);
    if comptime!(tiling.format.is_some()) {
        let format = comptime!(tiling.format.unwrap_or(Quantization::Q8_0));
        let mut column_starts = Sequence::<u32>::new();
        #[unroll]
        for lane in 0..4u32 {
            column_starts.push(column_start(&b, b_start, columns[0], lane));
        }
        for part in range_stepped(layer, k / comptime!(PART_LEN as u32), depth.runtime()) {
            add_part(&a, &row_starts, stride, &b, &column_starts, part, &mut sums, format);
        }
    } else {
        for inner in range_stepped(4 * layer, k, comptime!(4 * depth).runtime()) {
            let mut blocks = Sequence::<Block>::new();
            #[unroll]
            for span in 0..spans {
                blocks.push(block_of(&b, b_start, columns[span], inner, tiling));
            }
            let left = if comptime!(tiling.has_tail) { k - inner } else { 4u32.runtime() };
            #[unroll]
            for row in 0..rows {
                let values = a.quad_or::<f32>(row_starts[row] + inner * stride, stride, left, 0f32);
                #[unroll]
                for span in 0..spans {
                    let index = comptime!(row * spans + span);
                    sums[index] = blocks[span].add_to(sums[index], values);
                }
            }
        }
    }

    // From here on the code is one loop, and so it is short however large the tile is.
    let mut totals = Array::<Quad<f32>>::new(comptime!(rows * spans));
    #[unroll]
    for index in 0..comptime!(rows * spans) {
        totals[index] = sums[index];
    }
    for index in 0..comptime!((rows * spans) as u32) {
        let total = sum_layers(totals[index as usize], tiling);
        let row = first_row + index / comptime!(spans as u32);
        let column = first_column + index % comptime!(spans as u32) * comptime!(4 * quads);
        if (layer == 0) & (row < m) & (column < n) {
            for lane in 0..min(n - column, 4u32) {
                let sum = float::bits_of::<f32>(total.extract_dynamic(lane as usize));
                finish(sum, &addends, &out, batch, row, column + lane);
            }
        }
    }
}

/// For a thread of the first layer, the sum over the threads that share its columns.
#[cube]
fn sum_layers(own: Quad<f32>, #[comptime] tiling: Tiling) -> Quad<f32> {
    if comptime!(tiling.is_along_columns && tiling.depth > 1) {
        let quads = comptime!(tiling.quads);
        let mut partial = Shared::<[Quad<f32>]>::new_slice(comptime!(quads * tiling.depth));
        partial[UNIT_POS_X as usize] = own;
        sync_cube();
        let mut total = own;
        if (UNIT_POS_X as usize) < quads {
            for layer in 1..comptime!(tiling.depth) {
                total += partial[layer * quads + UNIT_POS_X as usize];
            }
        }
        sync_cube();
        total
    } else {
        team::sum::<Quad<f32>>(own, comptime!(tiling.depth as u32))
    }
}

/// For integers and `f64`, with a thread for each element.
#[cube]
fn multiply_plainly(
    id: u32,
    a: Operand,
    b: Operand,
    addends: Sequence<Operand>,
    out: Operand,
    #[comptime] _config: (),
) {
    let dtype = comptime!(out.key.dtype);
    let column = id % out.size(1usize);
    let row = id / out.size(1usize) % out.size(0usize);
    let batch = id / out.size(1usize) / out.size(0usize);
    let left = a.place(batch) + row * a.stride(0usize);
    let right = b.place(batch) + column * b.stride(1usize);
    let mut sum = bits::unsigned(0u32);
    for step in 0..a.size(1usize) {
        let factor = b.get(right + step * b.stride(0usize));
        let term = ops::binary(a.get(left + step * a.stride(1usize)), factor, BinaryOp::Mul, dtype);
        sum = ops::binary(sum, term, BinaryOp::Add, dtype);
    }
    finish(sum, &addends, &out, batch, row, column);
}

pub fn multiply(cx: &mut Context, product: &Product, addends: &[View], out: &View) -> Result<()> {
    multiply_spans(cx, product, addends, out, 1)
}

/// With several `spans` a thread has more sums than a GPU has registers, which suits a CPU.
pub fn multiply_spans(
    cx: &mut Context,
    product: &Product,
    addends: &[View],
    out: &View,
    spans: usize,
) -> Result<()> {
    let [batch, m, n, k] = product.sizes();
    let Product { a, b, .. } = product;
    let addends = addends.iter().map(|addend| addend.input(2)).collect::<Result<Vec<_>>>()?;
    if widened(out.dtype) != DType::F32 {
        let grid = Grid::threads(out.numel()).looping(k, 2 * ELEMENT);
        return launch!(cx, grid, multiply_plainly(a.input(2)?, b.input(2)?, addends, out.output(2)?; ())).map(drop);
    }
    let tiling = Tiling::plan(&cx.gpu.features, product, spans);
    let b = match tiling.format {
        Some(_) => b.input(2)?,
        None => b.quads_along(product.rows() + usize::from(tiling.is_along_columns), 2)?,
    };
    let groups = batch * m.div_ceil(tiling.rows) * n.div_ceil(tiling.columns());
    let step_work = (16 * tiling.spans * (tiling.rows + 4)) as u64;
    let grid = Grid::groups(groups, tiling.quads * tiling.depth)
        .looping(k.div_ceil(4 * tiling.depth), step_work);
    launch!(cx, grid, multiply_tile(a.quads(2)?, b, addends, out.output(2)?; tiling)).map(drop)
}
