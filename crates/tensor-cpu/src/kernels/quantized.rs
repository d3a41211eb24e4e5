//! Quantized weights: making blocks, reading them back, and matmuls that read them as they lie.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dots;
#[cfg(target_arch = "aarch64")]
mod neon;
mod tuned;

use tensor_ir::{DType, Meta, Precision, Quantization, Result};

pub use self::dots::{Q4_0, Q8_0};
pub use self::tuned::tuned_matmul;
use super::copy;
use super::matmul::{Format, Matrix, Tiles, gemm};
use crate::context::{Context, SLICE};
use crate::tensor::CpuTensor;

/// The weight's rows that one task dequantizes.
const STRIP: usize = 48;

pub fn quantize(
    cx: &Context,
    x: &CpuTensor,
    format: Quantization,
    out: &Meta,
) -> Result<CpuTensor> {
    let x = copy::contiguous(cx, x)?;
    let mut buffer = cx.buffer(out.shape.numel(), DType::U8)?;
    let len = format.block_len();
    cx.share(buffer.bytes_mut(), format.block_bytes(), 4 * len, &|first, blocks| {
        format.quantize(&x.elements()[first * len..], blocks);
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, DType::U8))
}

/// Fills `values` from the first of `blocks`.
fn unpack(cx: &Context, format: Quantization, blocks: &[u8], values: &mut [f32]) -> Result<()> {
    let count = SLICE / format.block_len();
    let slices = values.chunks_mut(count * format.block_len());
    for (values, blocks) in slices.zip(blocks.chunks(count * format.block_bytes())) {
        cx.stop.check()?;
        cx.isa.vectorize(
            #[inline(always)]
            || format.dequantize(blocks, values),
        );
    }
    Ok(())
}

pub fn dequantize(
    cx: &Context,
    x: &CpuTensor,
    format: Quantization,
    out: &Meta,
) -> Result<CpuTensor> {
    let x = copy::contiguous(cx, x)?;
    let len = format.block_len();
    cx.rows::<f32>(&out.shape, len, len, &|first, values| {
        unpack(cx, format, &x.elements()[first * format.block_bytes()..], values)
    })
}

/// The matmul for any format: each task dequantizes a strip of the weight, and multiplies in `f32`.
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
    let a = copy::contiguous(cx, a)?;
    let weight = copy::contiguous(cx, weight)?;
    let (n, row_bytes) = (weight.dims()[0], weight.dims()[1]);
    let m = out.shape.numel() / n;
    let k = a.layout.numel() / m;
    let a = Matrix::new(a.elements::<f32>(), [m, k], [k, 1]);
    let packing = Format::choose(cx.isa, [DType::F32; 2], Precision::Highest, [m, k, n]);
    // Each task splits the left side again, which more columns have to repay.
    let strip = if packing == Format::Floats { STRIP } else { 4 * STRIP };

    let mut buffer = cx.buffer(m * n, DType::F32)?;
    let tiles = Tiles::new(buffer.as_mut::<f32>(), [m, n], [m, strip]);
    cx.tasks(tiles.len(), (m * n).saturating_mul(k) / 8, &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let mut strip = cx.buffer(tile.out.columns() * k, DType::F32)?;
        unpack(cx, format, &weight.elements()[tile.column * row_bytes..], strip.as_mut())?;
        let b = Matrix::new(strip.as_mut::<f32>(), [k, tile.out.columns()], [1, k]);
        gemm(cx, packing, a, b, &mut tile.out)
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, DType::F32))
}
