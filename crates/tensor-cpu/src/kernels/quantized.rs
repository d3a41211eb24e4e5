//! Quantized weights: making blocks, reading them back, and matmuls that read them as they lie.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod formats;
mod lanes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod panel;
mod product;
mod rounded;
mod sums;

use tensor_ir::{DType, Meta, Quantization, Result};

pub use self::product::multiply;
use super::copy;
use crate::context::{Context, SLICE};
use crate::tensor::CpuTensor;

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
    let n = weight.dims()[0];
    let m = out.shape.numel() / n;
    let k = a.layout.numel() / m;
    let mut buffer = cx.buffer(m * n, DType::F32)?;
    let spans = std::iter::once((0, m));
    multiply(cx, format, (a.elements(), weight.elements()), [n, k], spans, buffer.as_mut())?;
    Ok(CpuTensor::new(buffer, &out.shape, DType::F32))
}

#[cfg(test)]
mod tests;
