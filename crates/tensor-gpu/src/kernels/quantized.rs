//! Quantized weights: making blocks, and reading them as they lie.

use cubecl::prelude::*;
use tensor_ir::{DType, Meta, Quantization, Result};

use super::copy;
use crate::context::Context;
use crate::cube::float::{divide_exactly, opaque};
use crate::cube::operand::Operand;
use crate::cube::{Quad, bits, dtype, quad_of};
use crate::launch::{ELEMENT, Grid, launch};
use crate::view::View;

/// A format whose blocks the kernels read and write. Each holds 32 values, after an `f16` scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Q8_0,
    Q4_0,
}

pub const BLOCK_LEN: usize = 32;

impl Format {
    pub fn of(quantization: Quantization) -> Option<Self> {
        [Self::Q8_0, Self::Q4_0].into_iter().find(|format| format.quantization() == quantization)
    }

    fn quantization(self) -> Quantization {
        match self {
            Self::Q8_0 => Quantization::Q8_0,
            Self::Q4_0 => Quantization::Q4_0,
        }
    }

    pub fn block_bytes(self) -> usize {
        self.quantization().block_bytes()
    }
}

/// The four bytes from `at`, which need not be aligned.
#[cube]
fn word_at(blocks: &Operand, at: u32) -> u32 {
    bits::funnel_right(blocks.word(at.div_ceil(4)), blocks.word(at / 4), at % 4 * 8)
}

/// The bits `mask` of each byte of `word`.
#[cube]
fn bytes_of(word: u32, mask: u32) -> Quad<f32> {
    Quad::<f32>::cast_from(
        (Quad::<u32>::new(word) >> quad_of::<u32>(0u32, 8u32, 16u32, 24u32))
            & Quad::<u32>::new(mask),
    )
}

/// Eight values of the block that starts `at`: the four from `4 * quarter`, and those 16 further on.
#[cube]
pub fn eight_of(
    blocks: &Operand,
    at: u32,
    quarter: u32,
    #[comptime] format: Format,
) -> (Quad<f32>, Quad<f32>) {
    let scale = Quad::<f32>::new(dtype::unpack_f16(
        word_at(blocks, at),
        comptime!(blocks.key.has_f16_casts),
    ));
    let word = word_at(blocks, at + 2 + 4 * quarter);
    match format {
        Format::Q8_0 => {
            // With its top bit turned, a signed byte is 128 more.
            let middle = Quad::<f32>::new(128f32);
            let further = word_at(blocks, at + 18 + 4 * quarter);
            let low = bytes_of(word ^ 0x8080_8080, 255u32) - middle;
            (low * scale, (bytes_of(further ^ 0x8080_8080, 255u32) - middle) * scale)
        }
        Format::Q4_0 => {
            let middle = Quad::<f32>::new(8f32);
            (
                (bytes_of(word, 15u32) - middle) * scale,
                (bytes_of(word >> 4, 15u32) - middle) * scale,
            )
        }
    }
}

#[cube]
fn dequantize_eight(id: u32, blocks: Operand, out: Operand, #[comptime] format: Format) {
    let start = blocks.place(id / 4 * comptime!(format.block_bytes() as u32));
    let (low, high) = eight_of(&blocks, start, id % 4, format);
    let at = id / 4 * 32 + id % 4 * 4;
    out.set_quad::<f32>(at, 1u32, 4u32, low);
    out.set_quad::<f32>(at + 16, 1u32, 4u32, high);
}

/// `blocks`, with the bytes of each row side by side.
pub fn with_rows(cx: &mut Context, blocks: &View) -> Result<View> {
    if blocks.layout.strides().last() == Some(&1) {
        Ok(blocks.clone())
    } else {
        copy::pack(cx, blocks)
    }
}

pub fn dequantize(cx: &mut Context, blocks: &View, format: Format, out: &Meta) -> Result<View> {
    let blocks = with_rows(cx, blocks)?;
    let out = cx.allocate(&out.shape, out.dtype)?;
    let grid = Grid::threads(out.numel() / 8).looping(1, 8 * ELEMENT);
    launch!(cx, grid, dequantize_eight(blocks.input(0)?, out.quads(0)?.written(); format))?;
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

/// Makes one block, with the bits that the CPU gives.
#[cube]
fn quantize_block(id: u32, x: Operand, out: Operand, #[comptime] format: Format) {
    let first = id * 32;
    let mut extreme = x.at(first).low;
    for index in 1..32u32 {
        let value = x.at(first + index).low;
        extreme = select((value & 0x7fff_ffff) > (extreme & 0x7fff_ffff), value, extreme);
    }
    let scale = match format {
        Format::Q8_0 => divide_exactly(f32::reinterpret(extreme & 0x7fff_ffff), 127f32),
        Format::Q4_0 => f32::reinterpret(extreme ^ 0x8000_0000) * 0.125f32,
    };
    let inverse = select(scale == 0f32, 0f32, divide_exactly(1f32, scale));
    let bytes = comptime!(format.block_bytes() as u32);
    let packed = dtype::pack_f16(u32::reinterpret(scale));
    out.set(id * bytes, bits::unsigned(packed));
    out.set(id * bytes + 1, bits::unsigned(packed >> 8));
    for index in 0..comptime!(bytes - 2) {
        let value = scaled(&x, first + index, inverse);
        let byte = match format {
            Format::Q8_0 => {
                let away = f32::reinterpret(
                    comptime!(0.5f32.next_down().to_bits())
                        | (u32::reinterpret(value) & 0x8000_0000),
                );
                u32::reinterpret(i32::cast_from(value + away))
            }
            Format::Q4_0 => nibble(value) | (nibble(scaled(&x, first + index + 16, inverse)) << 4),
        };
        out.set(id * bytes + 2 + index, bits::unsigned(byte));
    }
}

pub fn quantize(cx: &mut Context, x: &View, format: Format, out: &Meta) -> Result<View> {
    let out = cx.allocate(&out.shape, DType::U8)?;
    let grid = Grid::threads(x.numel() / BLOCK_LEN).looping(4 * BLOCK_LEN, ELEMENT);
    launch!(cx, grid, quantize_block(x.input(0)?, out.output(0)?; format))?;
    Ok(out)
}
