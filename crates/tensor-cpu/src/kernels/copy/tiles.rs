//! Copies between views in tiles that use whole cache lines of both, whatever their strides.
#![allow(unsafe_code, reason = "threads write interleaved tiles of one buffer")]

use bytemuck::Pod;
use tensor_ir::{Layout, MAX_RANK, Result};

use crate::context::{Context, SLICE};
use crate::simd::{Isa, Simd, with_simd};

/// The most bytes in a tile. Both sides of one fit the first-level cache.
const TILE_BYTES: usize = 16 << 10;
/// The side of a block that `Simd::transpose` takes.
const SIDE: usize = 8;
/// The fewest elements in a task.
const TASK_ELEMENTS: usize = 32 << 10;

/// A dimension, with its strides in the source and in the target.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    from: usize,
    to: usize,
}

/// Innermost in the target first, and filled up with dimensions of size 1.
type Axes = [Axis; MAX_RANK];

/// The first element of a tile, in the source and in the target.
#[derive(Clone, Copy)]
struct Corner<T> {
    from: *const T,
    to: *mut T,
}

// SAFETY: threads only read the source, and each tile of the target is written by one of them.
unsafe impl<T: Send + Sync> Sync for Corner<T> {}

impl<T> Corner<T> {
    #[inline(always)]
    fn step(&self, axis: Axis, count: usize) -> Self {
        let from = self.from.wrapping_add(count * axis.from);
        Self { from, to: self.to.wrapping_add(count * axis.to) }
    }
}

/// The dimensions of two views of one shape, merged where both allow it.
fn merged(source: &Layout, target: &Layout) -> Axes {
    let mut axes = [Axis { size: 1, from: 0, to: 0 }; MAX_RANK];
    let mut rank = 0;
    for ((size, from), (_, to)) in source.axes().zip(target.axes()).rev() {
        match axes[..rank].last_mut() {
            _ if size == 1 => {}
            Some(inner) if from == inner.size * inner.from && to == inner.size * inner.to => {
                inner.size *= size;
            }
            _ => {
                axes[rank] = Axis { size, from, to };
                rank += 1;
            }
        }
    }
    axes
}

fn volume(axes: &Axes) -> usize {
    axes.iter().map(|axis| axis.size).product()
}

/// Halves the dimension that reaches farthest in the view where it is densest, until at most
/// `most` elements are left. That keeps the runs of both views long.
fn tile_of(mut axes: Axes, most: usize) -> Axes {
    let reach = |it: &&mut Axis| it.size * if it.from == 0 { it.to } else { it.from.min(it.to) };
    while volume(&axes) > most
        && let Some(axis) = axes.iter_mut().filter(|axis| axis.size > 1).max_by_key(reach)
    {
        let multiple = if axis.size > 2 * SIDE { 2 * SIDE } else { 1 };
        axis.size = axis.size.div_ceil(2).next_multiple_of(multiple);
    }
    axes
}

/// Writes the view `layout` of `source`, which is not empty, into the packed tensor of `dims` that
/// `out` holds, at `starts`.
pub fn write<T: Pod + Send + Sync>(
    cx: &Context,
    source: &[T],
    layout: &Layout,
    out: &mut [T],
    dims: &[usize],
    starts: &[usize],
) -> Result<()> {
    let numel = layout.numel();
    let target = super::region(dims, starts, layout.dims());
    assert!(
        layout.dims().len() == dims.len() && layout.dims().iter().zip(dims).all(|(a, b)| a <= b)
    );
    let from = source[layout.offset..=layout.offset_of(numel - 1)].as_ptr();
    let to = out[target.offset..=target.offset_of(numel - 1)].as_mut_ptr();
    let origin = &Corner { from, to };

    let axes = merged(layout, &target);
    let whole = tile_of(axes, TILE_BYTES / size_of::<T>());
    let counts: [usize; MAX_RANK] = std::array::from_fn(|d| axes[d].size.div_ceil(whole[d].size));
    let tiles: usize = counts.iter().product();
    // The planes of a tile span the target's innermost dimension and this one.
    let is_transposed = |axis: Axis| axis.from == 1 && axis.size >= SIDE;
    let rows = (1..MAX_RANK).max_by_key(|&d| (is_transposed(whole[d]), whole[d].size)).unwrap_or(1);

    let in_task = (numel / (8 * cx.threads.threads())).clamp(TASK_ELEMENTS, SLICE) / volume(&whole);
    cx.tasks(tiles.div_ceil(in_task), numel, &|task| {
        for mut index in task * in_task..tiles.min((task + 1) * in_task) {
            let mut corner = *origin;
            let mut tile = whole;
            for d in (0..MAX_RANK).filter(|&d| counts[d] > 1) {
                let start = index % counts[d] * whole[d].size;
                index /= counts[d];
                corner = corner.step(axes[d], start);
                tile[d].size = whole[d].size.min(axes[d].size - start);
            }
            tile.swap(1, rows);
            // SAFETY: the tile is part of both views, whose ends were checked above. A region of a
            // packed tensor has no element twice, so no other tile writes these.
            unsafe { copy_tile(cx.isa, corner, &tile) };
        }
        Ok(())
    })
}

/// Copies each plane of the first two of `axes`. Their elements must be valid to read and to
/// write, as for all that this calls.
unsafe fn copy_tile<T: Pod>(isa: Isa, corner: Corner<T>, axes: &[Axis]) {
    let [columns, rows] = [axes[0], axes[1]];
    let is_wide = columns.to == 1 && columns.size >= SIDE;
    // SAFETY: each plane is part of the tile, and `with_simd` gives the instructions. Any four
    // bytes are an `f32`, whose bits a transposition keeps.
    unsafe {
        if let Some(outer) = axes[2..].iter().rposition(|axis| axis.size > 1).map(|d| d + 2) {
            for index in 0..axes[outer].size {
                copy_tile(isa, corner.step(axes[outer], index), &axes[..outer]);
            }
        } else if is_wide && columns.from <= 1 {
            for row in 0..rows.size {
                let Corner { from, to } = corner.step(rows, row);
                match columns.from {
                    0 => std::slice::from_raw_parts_mut(to, columns.size).fill(*from),
                    _ => to.copy_from_nonoverlapping(from, columns.size),
                }
            }
        } else if is_wide && size_of::<T>() == 4 && rows.from == 1 && rows.size >= SIDE {
            let corner = Corner { from: corner.from.cast(), to: corner.to.cast() };
            with_simd!(isa, S => transpose::<S>(corner, rows, columns));
        } else if columns.size >= rows.size.min(2 * SIDE) {
            copy_elements(corner, rows, columns);
        } else {
            copy_elements(corner, columns, rows);
        }
    }
}

/// Copies a plane whose `rows` lie side by side in the source, and `columns` in the target. At its
/// edges the blocks overlap, so that none is partial.
#[inline(always)]
unsafe fn transpose<S: Simd>(corner: Corner<f32>, rows: Axis, columns: Axis) {
    for row in 0..rows.size.div_ceil(SIDE) {
        let band = corner.step(rows, (row * SIDE).min(rows.size - SIDE));
        for column in 0..columns.size.div_ceil(SIDE) {
            let Corner { from, to } = band.step(columns, (column * SIDE).min(columns.size - SIDE));
            // SAFETY: the block is part of the plane.
            unsafe { S::transpose::<f32>(from, columns.from, to, rows.to) };
        }
    }
}

#[inline(always)]
unsafe fn copy_elements<T: Pod>(corner: Corner<T>, outer: Axis, inner: Axis) {
    for line in 0..outer.size {
        let first = corner.step(outer, line);
        for index in 0..inner.size {
            let Corner { from, to } = first.step(inner, index);
            // SAFETY: the element is part of the plane.
            unsafe { *to = *from };
        }
    }
}
