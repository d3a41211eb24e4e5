//! A convolution as an implicit matmul: blocks of the patch matrix, unfolded as they are needed, times
//! the packed weight. The patch matrix of a 1×1 convolution is its image.

use tensor_ir::{DType, Result};

use super::image::coordinates;
use super::weight_grad::even_piece;
use super::{Element, Problem};
use crate::context::Context;
use crate::kernels::copy;
use crate::kernels::matmul::{
    Format, MAX_TERMS, Matrix, MatrixMut, PANEL, Packed, sum_of, task_size,
};

/// The most rows of an unfolded block, with which it stays in the second-level cache.
const ROWS: usize = 192;

pub fn forward<C: Element>(cx: &Context, problem: &Problem<C>) -> Result<()> {
    let Problem { image, weight, out, .. } = problem;
    let (places, depth, groups) = (image.places(), image.depth(), image.groups);
    let filters = out.filters / groups;
    // Packing pads few filters to a whole vector, and its sums are not for very many terms.
    let is_packed = C::DTYPE == DType::F32 && depth <= 8 * MAX_TERMS && filters >= 8;
    let format =
        if is_packed { problem.format(cx, [places, depth, filters]) } else { Format::Floats };
    let arrange = || copy::widened::<C>(cx, weight);
    let sizes = [groups, depth, filters];
    let packed =
        is_packed.then(|| Packed::new(cx, format, weight, 0, sizes, arrange)).transpose()?;
    let plain = (!is_packed).then(arrange).transpose()?;

    let work = (places * out.filters).saturating_mul(depth) / 8;
    let threads = cx.threads_for(work).div_ceil(groups);
    let [height, width] = task_size(format, [places, filters], threads, PANEL);
    let (down, across) = (places.div_ceil(height), filters.div_ceil(width));
    cx.tasks(down * groups * across, work, &|index| {
        let (first, column) = (index / across / groups * height, index % across * width);
        let group = index / across % groups;
        let [m, n] = [height.min(places - first), width.min(filters - column)];
        let step = even_piece(m, ROWS);
        let unfolded = if image.is_patch_matrix() { 0 } else { step.min(m) };
        let mut room = cx.buffer(unfolded * depth.min(format.max_block()[0]), C::DTYPE)?;

        // Sums the columns of the patch matrix that `terms` has.
        let mut sum = |terms: std::ops::Range<usize>, sums: &mut MatrixMut<C>| {
            for (number, block) in format.blocks(terms.len()).enumerate() {
                let columns = terms.start + block.start..terms.start + block.end;
                for row in (0..m).step_by(step) {
                    let count = step.min(m - row);
                    let rows = first + row..first + row + count;
                    let (patches, pitch) =
                        image.patches(group, rows, columns.clone(), room.as_mut());
                    let a = Matrix::new(patches, [count, block.len()], [pitch, 1]);
                    let sums = &mut sums.rows_mut(row, count);
                    if let Some(packed) = &packed {
                        let is_last = row + count == m;
                        packed.multiply(
                            cx,
                            a.cast(),
                            [group, number],
                            column,
                            &mut sums.cast(),
                            is_last,
                        )?;
                    } else if let Some(plain) = &plain {
                        let start = (group * depth + columns.start) * filters + column;
                        let b = Matrix::at(plain.elements(), start, [block.len(), n], [filters, 1]);
                        C::kernel(cx, format, a, b, sums, number > 0)?;
                    }
                }
            }
            Ok(())
        };
        let mut sum_all = |sums: &mut MatrixMut<C>| {
            if is_packed || depth <= MAX_TERMS {
                return sum(0..depth, sums);
            }
            let slices = (0..depth).step_by(256).map(|start| start..depth.min(start + 256));
            sum_of(cx, slices, sums, &mut sum)
        };

        let own = &(group * filters + column..group * filters + column + n);
        if out.is_matrix() {
            let corner = coordinates(first..first + 1, out.size).next().unwrap_or_default();
            // SAFETY: each task has places or filters of its own.
            let mut part = unsafe { out.part(corner, m, own) };
            sum_all(&mut part)?;
            return out.finish(cx, corner, own, &mut part);
        }
        let mut sums = cx.buffer(m * n, C::DTYPE)?;
        let sums = sums.as_mut::<C>();
        sum_all(&mut MatrixMut::new(sums, [m, n]))?;
        out.rows(first..first + m, |done, corner, count| {
            // SAFETY: as above.
            let mut part = unsafe { out.part(corner, count, own) };
            (0..count)
                .for_each(|row| part.row(row).copy_from_slice(&sums[(done + row) * n..][..n]));
            out.finish(cx, corner, own, &mut part)
        })
    })
}
