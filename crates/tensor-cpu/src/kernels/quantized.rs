//! Quantized weights: making blocks, reading them back, and products that read them as they lie.
#![allow(unsafe_code, reason = "vector kernels need instructions that are detected at run time")]

#[cfg(target_arch = "x86_64")]
mod avx2;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use tensor_ir::{DType, Meta, Quantization, Result};

use super::copy;
use super::matmul::{Factor, Matrix, Tiles};
use crate::context::Context;
use crate::simd::Isa;
#[cfg(target_arch = "x86_64")]
use crate::simd::Level;
use crate::tensor::CpuTensor;

const BLOCK: usize = Quantization::BLOCK;
/// Up to this many rows, integer dot products beat widening the weight for an `f32` product.
const THIN: usize = 12;
/// The weight's rows that one task widens.
const STRIP: usize = 48;

/// 32 activations, rounded to bytes for integer dot products.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rounded {
    integers: [i8; BLOCK],
    /// Eight times the sum of each pair: what the bias of `q4_0`'s nibbles adds to a product.
    biases: [i16; BLOCK / 2],
    scale: f32,
}

// SAFETY: its fields are plain numbers, and their sizes leave no padding.
unsafe impl Zeroable for Rounded {}
// SAFETY: as above.
unsafe impl Pod for Rounded {}

impl Rounded {
    #[inline(always)]
    fn new(values: &[f32; BLOCK]) -> Self {
        // Compared as bits, a NaN is the largest, and reaches the result through the scale.
        let scale =
            f32::from_bits(values.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0)) / 127.0;
        let inverse = if scale < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale };
        // Adding 1.5 times 2^23 leaves the nearest integer in the low bits.
        let integers = values.map(|x| (x * inverse + 12_582_912.0).to_bits() as i8);
        let biases = std::array::from_fn(|i| {
            8 * (i16::from(integers[2 * i]) + i16::from(integers[2 * i + 1]))
        });
        Self { integers, biases, scale }
    }
}

/// The elements of a tensor that lie side by side.
fn elements<T: Pod>(x: &CpuTensor) -> &[T] {
    &x.storage()[x.layout.offset..][..x.layout.numel()]
}

pub fn quantize(
    cx: &Context,
    x: &CpuTensor,
    format: Quantization,
    out: &Meta,
) -> Result<CpuTensor> {
    let (x, mut buffer) = (copy::contiguous(cx, x)?, cx.buffer(out.shape.numel(), DType::U8)?);
    cx.share(buffer.bytes_mut(), format.block_bytes(), 4 * BLOCK, &|first, blocks| {
        format.quantize(&elements(&x)[first * BLOCK..], blocks);
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, DType::U8))
}

fn widen(isa: Isa, format: Quantization, blocks: &[u8], out: &mut [f32]) {
    #[inline(always)]
    fn each(format: Quantization, blocks: &[u8], out: &mut [f32]) {
        for (block, out) in
            blocks.chunks_exact(format.block_bytes()).zip(out.as_chunks_mut::<BLOCK>().0)
        {
            let (scale, integers) = format.unpack(block);
            out.iter_mut()
                .zip(integers)
                .for_each(|(out, integer)| *out = scale * f32::from(integer));
        }
    }
    // With the format a constant, each loop is compiled by itself.
    isa.vectorize(
        #[inline(always)]
        || match format {
            Quantization::Q8_0 => each(Quantization::Q8_0, blocks, out),
            Quantization::Q4_0 => each(Quantization::Q4_0, blocks, out),
            other => each(other, blocks, out),
        },
    );
}

pub fn dequantize(
    cx: &Context,
    x: &CpuTensor,
    format: Quantization,
    out: &Meta,
) -> Result<CpuTensor> {
    let x = copy::contiguous(cx, x)?;
    cx.rows::<f32>(&out.shape, BLOCK, BLOCK, &|first, values| {
        widen(cx.isa, format, &elements(&x)[first * format.block_bytes()..], values);
        Ok(())
    })
}

pub fn matmul(
    cx: &Context,
    a: &CpuTensor,
    weight: &CpuTensor,
    format: Quantization,
    out: &Meta,
) -> Result<CpuTensor> {
    if a.layout.numel() == 0 {
        return cx.zeros(out);
    }
    let (a, weight) = (copy::contiguous(cx, a)?, copy::contiguous(cx, weight)?);
    let (a, blocks, n) = (elements::<f32>(&a), elements::<u8>(&weight), weight.dims()[0]);
    let (m, row_bytes) = (out.shape.numel() / n, blocks.len() / n);
    let (k, mut buffer) = (a.len() / m, cx.buffer(m * n, DType::F32)?);
    let rows = |first: usize, count: usize| &blocks[first * row_bytes..][..count * row_bytes];
    if m > THIN {
        let tiles = Tiles::new(buffer.as_mut::<f32>(), [m, n], [m, STRIP]);
        cx.tasks(tiles.len(), (m * n).saturating_mul(k) / 8, &|_| {
            let Some(mut tile) = tiles.next() else { return Ok(()) };
            let mut strip = cx.buffer(tile.out.columns() * k, DType::F32)?;
            widen(cx.isa, format, rows(tile.column, tile.out.columns()), strip.as_mut());
            let b = Matrix::new(strip.as_mut::<f32>(), [k, tile.out.columns()], [1, k]);
            f32::product(cx.isa, Matrix::new(a, [m, k], [k, 1]), b, &mut tile.out);
            Ok(())
        })?;
    } else {
        let mut rounded = cx.buffer(a.len() / BLOCK * size_of::<Rounded>(), DType::U8)?;
        let rounded: &mut [Rounded] = cast_slice_mut(rounded.bytes_mut());
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (out, values) in rounded.iter_mut().zip(a.as_chunks().0) {
                    *out = Rounded::new(values);
                }
            },
        );
        // Small shares of whole rows, so that the threads finish together.
        let share = ((32 << 10) / row_bytes).max(1).next_multiple_of(4);
        let tiles = Tiles::new(buffer.as_mut::<f32>(), [m, n], [m, share]);
        cx.tasks(tiles.len(), m.saturating_mul(blocks.len()), &|_| {
            let Some(mut tile) = tiles.next() else { return Ok(()) };
            for (i, x) in rounded.chunks(k / BLOCK).enumerate() {
                dots(cx.isa, format, x, rows(tile.column, tile.out.columns()), tile.out.row(i));
            }
            Ok(())
        })?;
    }
    Ok(CpuTensor::new(buffer, &out.shape, DType::F32))
}

/// Sets each of `out` to the dot product of `x` with the next row of `blocks`.
fn dots(isa: Isa, format: Quantization, x: &[Rounded], blocks: &[u8], out: &mut [f32]) {
    match (isa.level(), format) {
        // SAFETY: an `Isa` names only what this processor has, and each level includes AVX2.
        #[cfg(target_arch = "x86_64")]
        (Level::Avx2 | Level::Avx512, Quantization::Q8_0) => unsafe {
            avx2::dots::<34>(x, blocks, out)
        },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        (Level::Avx2 | Level::Avx512, Quantization::Q4_0) => unsafe {
            avx2::dots::<18>(x, blocks, out)
        },
        _ => {
            let dot = |(block, x): (&[u8], &Rounded)| {
                let (scale, integers) = format.unpack(block);
                let sum: i32 = integers
                    .iter()
                    .zip(x.integers)
                    .map(|(w, x)| i32::from(*w) * i32::from(x))
                    .sum();
                scale * x.scale * sum as f32
            };
            for (out, row) in out.iter_mut().zip(blocks.chunks(x.len() * format.block_bytes())) {
                *out = row.chunks(format.block_bytes()).zip(x).map(dot).sum();
            }
        }
    }
}
