//! Quantized weights: making blocks, reading them back, and products that read them as they lie.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dots;

use bytemuck::{Pod, cast_slice_mut};
use tensor_ir::{DType, Error, Meta, Quantization, Result};

use self::dots::{GROUP, Rounded, dots};
use super::copy;
use super::matmul::{MAX_TERMS, Matrix, Tiles, product, streamed_share};
use crate::context::Context;
use crate::simd::Isa;
use crate::tensor::CpuTensor;

const BLOCK: usize = Quantization::BLOCK;
/// Up to this many rows, integer dot products beat widening the weight for an `f32` product.
const THIN: usize = 12;
/// The weight's rows that one task widens.
const STRIP: usize = 48;
/// How many groups of a long row one call of [`dots`] sums.
const SLICE_GROUPS: usize = 64;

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
            let stored = rows(tile.column, tile.out.columns());
            cx.slices(strip.as_mut(), |start, values| {
                widen(cx.isa, format, &stored[start / BLOCK * format.block_bytes()..], values);
            })?;
            let b = Matrix::new(strip.as_mut::<f32>(), [k, tile.out.columns()], [1, k]);
            product(cx, Matrix::new(a, [m, k], [k, 1]), b, &mut tile.out)
        })?;
    } else {
        let groups = (k / BLOCK).div_ceil(GROUP);
        let mut rounded = cx.buffer(m * groups * size_of::<Rounded>(), DType::U8)?;
        let rounded: &mut [Rounded] = cast_slice_mut(rounded.bytes_mut());
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (out, row) in rounded.chunks_mut(groups).zip(a.chunks(k)) {
                    for (out, blocks) in out.iter_mut().zip(row.as_chunks().0.chunks(GROUP)) {
                        cx.stop.check()?;
                        *out = Rounded::new(blocks);
                    }
                }
                Ok::<_, Error>(())
            },
        )?;
        let share = streamed_share(n, row_bytes, cx.threads.threads());
        let tiles = Tiles::new(buffer.as_mut::<f32>(), [m, n], [m, share]);
        cx.tasks(tiles.len(), m.saturating_mul(blocks.len()), &|_| {
            let Some(mut tile) = tiles.next() else { return Ok(()) };
            let stored = rows(tile.column, tile.out.columns());
            for (i, x) in rounded.chunks(groups).enumerate() {
                if k / BLOCK <= MAX_TERMS {
                    dots(cx.isa, format, x, stored, tile.out.row(i));
                } else {
                    for (sum, row) in tile.out.row(i).iter_mut().zip(stored.chunks(row_bytes)) {
                        *sum = long_dot(cx, format, x, row)?;
                    }
                }
            }
            Ok(())
        })?;
    }
    Ok(CpuTensor::new(buffer, &out.shape, DType::F32))
}

/// The dot product of `x` with one `row` of blocks, too long for sums in `f32`.
fn long_dot(cx: &Context, format: Quantization, x: &[Rounded], row: &[u8]) -> Result<f32> {
    let slices = row.chunks(SLICE_GROUPS * GROUP * format.block_bytes());
    let mut total = 0.0;
    for (x, blocks) in x.chunks(SLICE_GROUPS).zip(slices) {
        cx.stop.check()?;
        let mut sum = [0.0];
        dots(cx.isa, format, x, blocks, &mut sum);
        total += f64::from(sum[0]);
    }
    Ok(total as f32)
}
