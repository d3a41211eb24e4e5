//! Winograd's F(2×2, 3×3): a tile of 2×2 outputs takes 16 products for each pair of channel and filter,
//! in place of 36. Its factors are 0, ±1 and ½, so it rounds about as little as the direct sum, and is
//! exact for small integers. Larger tiles would save more, and round several times as much.
//!
//! Each of the 16 is a matmul of tiles by channels. A task goes through them a row of four at a time.
//! An infinite value would become NaN, so a result that is not finite is computed again directly.

mod transforms;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensor_ir::{DType, Layout, Meta, Result};

use self::transforms::Grid;
use super::image::Image;
use super::weight_grad::{PLACES, blocks, even_piece, parts, sum_parts};
use super::{Element, Problem};
use crate::context::Context;
use crate::kernels::copy;
use crate::kernels::matmul::{
    Factor, Format, MAX_TERMS, Matrix, MatrixMut, PANEL, Packed, Tiles, task_size,
};
use crate::math::fold;
use crate::tensor::CpuTensor;

/// The grid of tiles, and the format of their matmuls, if they repay the transforms.
fn plan<'a, C: Element>(
    image: &Image<'a, C>,
    filters: usize,
    format: impl Fn(usize) -> Format,
) -> Option<(Grid<'a>, Format)> {
    let fits = image.axes.iter().all(|it| it.taps == 3 && it.stride == 1 && it.step.abs() == 1)
        && C::DTYPE == DType::F32
        && image.groups == 1
        && (32..=MAX_TERMS).contains(&image.channels)
        && filters >= 32;
    let grid = fits.then(|| Grid::new(image.as_f32()))?;
    let format = format(grid.len());
    // Transformed values need all their bits, so factors that were cheaper than `f32` would lose that.
    // The weight grows by 16/9, and few tiles would spend their time reading it. Half of a tile is wasted
    // along a side of one place.
    let is_worth = format.is_for_f32() && grid.len() >= 48 && 12 * grid.len() <= 5 * image.places();
    let format = if grid.len() < 160 { Format::Floats } else { format };
    is_worth.then_some((grid, format))
}

/// Whether a block has only finite values.
fn is_finite(cx: &Context, values: &[f32]) -> bool {
    cx.isa.vectorize(
        #[inline(always)]
        || fold(values, 0.0, |value| value * 0.0, |a, b| a + b) == 0.0,
    )
}

/// Computes the convolution, or gives false if it has to be done directly.
pub fn forward<C: Element>(cx: &Context, problem: &Problem<C>) -> Result<bool> {
    /// The words of a task's transformed tiles and their products, which stay in the second-level cache.
    const ROOM: usize = 96 << 10;
    let Problem { image, weight, out, .. } = problem;
    let (channels, filters) = (image.channels, out.filters);
    let choose = |tiles| problem.format(cx, [tiles, channels, filters]);
    let Some((grid, format)) = plan(image, filters, choose) else { return Ok(false) };
    let flips = image.axes.map(|axis| axis.step < 0);
    let variant = 1 + u8::from(flips[0]) + 2 * u8::from(flips[1]);
    let packed = Packed::new(cx, format, weight, variant, [16, channels, filters], || {
        transforms::weight(cx, &copy::widened::<f32>(cx, weight)?, flips)
    })?;

    let work = (grid.len() * filters).saturating_mul(2 * channels);
    let [height, width] = task_size(format, [grid.len(), filters], cx.threads_for(work), PANEL);
    let most = (ROOM / 4 / (channels + width)).max(PANEL);
    let (down, across) = (grid.len().div_ceil(height), filters.div_ceil(width));
    let has_failed = AtomicBool::new(false);
    cx.tasks(down * across, work, &|index| {
        let (start, column) = (index / across * height, index % across * width);
        let (end, own) = (grid.len().min(start + height), &(column..filters.min(column + width)));
        let step = even_piece(end - start, most);
        let n = own.len();
        let mut room = cx.buffer(4 * step * (channels + n), DType::F32)?;
        let (inputs, products) = room.as_mut::<f32>().split_at_mut(4 * step * channels);
        for tiles in (start..end).step_by(step).map(|first| first..end.min(first + step)) {
            let m = tiles.len();
            for row in 0..4 {
                grid.transform_input(cx, row, tiles.clone(), 0..channels, inputs);
                for (column, products) in products.chunks_mut(m * n).take(4).enumerate() {
                    let sums = &mut MatrixMut::new(products, [m, n]);
                    for (number, block) in packed.blocks() {
                        let first = column * m * channels + block.start;
                        let a = Matrix::at(inputs, first, [m, block.len()], [channels, 1]);
                        packed.multiply(
                            cx,
                            a,
                            [4 * row + column, number],
                            own.start,
                            sums,
                            true,
                        )?;
                    }
                }
                // SAFETY: each task has tiles or filters of its own.
                unsafe { grid.add_to_output(cx, row, tiles.clone(), own, products, out) };
            }
            grid.output_rows(tiles, |corner, count| {
                // SAFETY: as above.
                let mut part = unsafe { out.part(corner, count, own) };
                part.cast::<f32>().runs(|_, sums| {
                    if !is_finite(cx, sums) {
                        has_failed.store(true, Relaxed);
                    }
                    Ok(())
                })?;
                out.finish(cx, corner, own, &mut part)
            })?;
        }
        Ok(())
    })?;
    Ok(!has_failed.into_inner())
}

/// The weight's gradient as `[filters, 3, 3, channels]`, or none if it has to be found directly.
pub fn weight_grad<C: Element>(
    cx: &Context,
    image: &Image<C>,
    given: &CpuTensor,
    format: &dyn Fn([usize; 3]) -> Format,
) -> Result<Option<CpuTensor>> {
    let (channels, filters) = (image.channels, given.dims()[3]);
    let choose = |tiles| format([filters, tiles, channels]);
    let Some((grid, format)) = plan(image, filters, choose) else { return Ok(None) };
    // A task has one row's four products, side by side, for some filters and channels.
    let [height, width] = [filters, channels].map(|len| even_piece(len, 128));
    let across = channels.div_ceil(width);
    let parts = parts(grid.len(), 4 * filters.div_ceil(height) * across);
    let out = Meta::new(&[parts.len(), 4, filters, across * 4 * width], DType::F32)?;
    let mut buffer = cx.buffer(out.shape.numel(), DType::F32)?;
    let tiles = Tiles::new(buffer.as_mut::<f32>(), [filters, out.shape[3]], [height, 4 * width]);
    cx.tasks(tiles.len(), (grid.len() * filters).saturating_mul(2 * channels), &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let Some(part) = parts.clone().nth(tile.matrix / 4) else { return Ok(()) };
        let (row, first) = (tile.matrix % 4, tile.column / 4);
        let [m, n] = [tile.out.rows(), width.min(channels - first)];
        let most = PLACES.min(part.len());
        let mut room = cx.buffer((5 * m + 4 * n) * most, DType::F32)?;
        let (inputs, room) = room.as_mut::<f32>().split_at_mut(4 * n * most);
        let (gradients, transposed) = room.split_at_mut(4 * m * most);
        (0..m).for_each(|filter| tile.out.row(filter).fill(0.0));
        for tiles in blocks(part) {
            let k = tiles.len();
            grid.transform_input(cx, row, tiles.clone(), first..first + n, inputs);
            grid.transform_gradient(cx, row, tiles, given, tile.row..tile.row + m, gradients);
            for column in 0..4 {
                let a = &mut MatrixMut::new(&mut transposed[..m * k], [m, k]);
                Matrix::at(gradients, column * k * m, [k, m], [m, 1]).transpose_to(cx.isa, a);
                let a = Matrix::new(transposed, [m, k], [k, 1]);
                let b = Matrix::at(inputs, column * k * n, [k, n], [n, 1]);
                let sums = &mut tile.out.columns_mut(column * width, n);
                f32::kernel(cx, format, a, b, sums, true)?;
            }
        }
        Ok(())
    })?;
    let sums = sum_parts::<f32>(cx, &CpuTensor::new(buffer, &out.shape, DType::F32))?;
    let sums = sums.view(Layout::packed(&[4, filters, across, 4, width]));
    let found = transforms::weight_gradient(cx, &sums, channels)?;
    Ok(is_finite(cx, found.elements()).then_some(found))
}
