//! The matmul of a few rows with a format that has integer dot products.

use bytemuck::cast_slice_mut;
use tensor_ir::{DType, Error, Meta, Result};

use super::dots::{BLOCK, GROUP, Rounded, Tuned, dots};
use super::matmul;
use crate::context::Context;
use crate::kernels::copy;
use crate::kernels::matmul::{MAX_TERMS, Tiles, streamed_share};
use crate::tensor::CpuTensor;

/// Up to this many rows, integer dot products beat dequantizing the weight.
const THIN: usize = 12;
/// How many groups of a long row one call of [`dots`] sums.
const SLICE_GROUPS: usize = 64;

pub fn tuned_matmul<F: Tuned>(
    cx: &Context,
    a: &CpuTensor,
    weight: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    const { assert!(F::FORMAT.block_len() == BLOCK) };
    let (n, row_bytes) = (weight.dims()[0], weight.dims()[1]);
    let m = out.shape.numel() / n;
    let k = a.layout.numel() / m;
    if m > THIN || k == 0 {
        return matmul(cx, a, weight, F::FORMAT, out);
    }
    let a = copy::contiguous(cx, a)?;
    let weight = copy::contiguous(cx, weight)?;
    let blocks = weight.elements::<u8>();

    let groups = (k / BLOCK).div_ceil(GROUP);
    let mut rounded = cx.buffer(m * groups * size_of::<Rounded>(), DType::U8)?;
    let rounded: &mut [Rounded] = cast_slice_mut(rounded.bytes_mut());
    cx.isa.vectorize(
        #[inline(always)]
        || {
            for (out, row) in rounded.chunks_mut(groups).zip(a.elements::<f32>().chunks(k)) {
                for (out, blocks) in out.iter_mut().zip(row.as_chunks().0.chunks(GROUP)) {
                    cx.stop.check()?;
                    *out = Rounded::new(blocks);
                }
            }
            Ok::<_, Error>(())
        },
    )?;

    let mut buffer = cx.buffer(m * n, DType::F32)?;
    let share = streamed_share(n, row_bytes, cx.threads.threads());
    let tiles = Tiles::new(buffer.as_mut::<f32>(), [m, n], [m, share]);
    cx.tasks(tiles.len(), m.saturating_mul(blocks.len()), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let stored = &blocks[tile.column * row_bytes..][..tile.out.columns() * row_bytes];
        for (i, x) in rounded.chunks(groups).enumerate() {
            if k / BLOCK <= MAX_TERMS {
                dots::<F>(cx.isa, x, stored, tile.out.row(i));
            } else {
                for (sum, row) in tile.out.row(i).iter_mut().zip(stored.chunks(row_bytes)) {
                    *sum = long_dot::<F>(cx, x, row)?;
                }
            }
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, DType::F32))
}

/// The dot product of `x` with one `row` of blocks, too long for sums in `f32`.
fn long_dot<F: Tuned>(cx: &Context, x: &[Rounded], row: &[u8]) -> Result<f32> {
    let slices = row.chunks(SLICE_GROUPS * GROUP * F::BYTES);
    let mut total = 0.0;
    for (x, blocks) in x.chunks(SLICE_GROUPS).zip(slices) {
        cx.stop.check()?;
        let mut sum = [0.0];
        dots::<F>(cx.isa, x, blocks, &mut sum);
        total += f64::from(sum[0]);
    }
    Ok(total as f32)
}
