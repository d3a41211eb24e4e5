//! Quantized weights: making blocks, and reading them as they lie.

pub mod unpack;

use cubecl::prelude::*;
use tensor_ir::{DType, Meta, Quantization, Result};

use self::unpack::PART_LEN;
use super::copy;
use crate::context::Context;
use crate::cube::float::{divide_exactly, opaque};
use crate::cube::operand::Operand;
use crate::cube::{bits, dtype};
use crate::launch::{ELEMENT, Grid, launch};
use crate::view::View;

#[cube]
fn dequantize_part(id: u32, blocks: Operand, out: Operand, #[comptime] format: Quantization) {
    let parts = blocks.size(0usize) / comptime!(format.block_bytes() as u32)
        * comptime!((format.block_len() / PART_LEN) as u32);
    let quads = unpack::values_of(&blocks, blocks.place(id / parts), id % parts, format);
    #[unroll]
    for quad in 0..4usize {
        out.set_quad::<f32>(unpack::quad_start(id, quad, format), 1u32, 4u32, quads[quad]);
    }
}

/// `blocks`, with the bytes of each row side by side, and aligned as kernels read them.
pub fn with_rows(cx: &mut Context, blocks: &View, format: Quantization) -> Result<View> {
    let is_aligned = |place: usize| place.is_multiple_of(unpack::alignment(format));
    let mut above = blocks.layout.axes().rev().skip(1);
    if blocks.layout.strides().ends_with(&[1])
        && is_aligned(blocks.layout.offset)
        && above.all(|(size, stride)| size == 1 || is_aligned(stride))
    {
        Ok(blocks.clone())
    } else {
        copy::pack(cx, blocks)
    }
}

/// The rows that blocks multiply, as aligned vectors. So each format has few kernels to compile.
pub fn with_quads(cx: &mut Context, x: &View) -> Result<View> {
    if x.has_quads_along(x.dims().len() - 1) { Ok(x.clone()) } else { copy::pack(cx, x) }
}

pub fn dequantize(
    cx: &mut Context,
    blocks: &View,
    format: Quantization,
    out: &Meta,
) -> Result<View> {
    let blocks = with_rows(cx, blocks, format)?;
    let out = cx.allocate(&out.shape, out.dtype)?;
    let grid = Grid::threads(out.numel() / PART_LEN).looping(1, PART_LEN as u64 * ELEMENT);
    launch!(cx, grid, dequantize_part(blocks.input(1)?, out.quads(0)?.written(); format))?;
    Ok(out)
}

/// Element `index` times `inverse`. A fused multiply-add would round otherwise than the CPU.
#[cube]
fn scaled(x: &Operand, index: u32, inverse: f32) -> f32 {
    opaque::<f32>(x.real::<f32>(x.place(index)) * inverse)
}

#[cube]
fn nibble(scaled: f32) -> u32 {
    u32::cast_from(clamp(scaled + 8.5f32, 0f32, 15f32))
}

/// Makes one block of `q8_0` or `q4_0`, with the bits that the CPU gives.
#[cube]
fn quantize_block(id: u32, x: Operand, out: Operand, #[comptime] format: Quantization) {
    let first = id * 32;
    let mut extreme = x.at(first).low;
    for index in 1..32u32 {
        let value = x.at(first + index).low;
        extreme = select((value & 0x7fff_ffff) > (extreme & 0x7fff_ffff), value, extreme);
    }
    let scale = if comptime!(format == Quantization::Q8_0) {
        divide_exactly(f32::reinterpret(extreme & 0x7fff_ffff), 127f32)
    } else {
        f32::reinterpret(extreme ^ 0x8000_0000) * 0.125f32
    };
    let inverse = select(scale == 0f32, 0f32, divide_exactly(1f32, scale));
    let bytes = comptime!(format.block_bytes() as u32);
    let packed = dtype::pack_f16(u32::reinterpret(scale));
    out.set(id * bytes, bits::unsigned(packed));
    out.set(id * bytes + 1, bits::unsigned(packed >> 8));
    for index in 0..comptime!(bytes - 2) {
        let value = scaled(&x, first + index, inverse);
        let byte = if comptime!(format == Quantization::Q8_0) {
            let away = f32::reinterpret(
                comptime!(0.5f32.next_down().to_bits()) | (u32::reinterpret(value) & 0x8000_0000),
            );
            u32::reinterpret(i32::cast_from(value + away))
        } else {
            nibble(value) | (nibble(scaled(&x, first + index + 16, inverse)) << 4)
        };
        out.set(id * bytes + 2 + index, bits::unsigned(byte));
    }
}

pub fn quantize(cx: &mut Context, x: &View, format: Quantization, out: &Meta) -> Result<View> {
    let out = cx.allocate(&out.shape, DType::U8)?;
    let len = format.block_len();
    let grid = Grid::threads(x.numel() / len).looping(4 * len, ELEMENT);
    launch!(cx, grid, quantize_block(x.input(0)?, out.output(0)?; format))?;
    Ok(out)
}
