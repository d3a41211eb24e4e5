//! Products with many rows, which arithmetic bounds.
//!
//! A block of the right side is widened to `f32` and packed into panels that stay in the
//! second-level cache. Six rows of the left side at a time, read where they lie, then pass along
//! the panels with their sums in registers.

use std::cell::RefCell;

use super::{Matrix, MatrixMut};
use crate::simd::{Simd, Weight, prefetch};

/// The rows of a register tile.
pub const ROWS: usize = 6;
/// The most columns of a packed block: a multiple of every panel width.
pub const WIDTH: usize = 192;
/// The most rows of a packed block.
const DEPTH: usize = 384;
/// The widest panel, in vectors and in elements.
const MAX_TILE: usize = 4;
const MAX_PANEL: usize = 64;

thread_local! {
    /// This thread's packed block.
    pub static PANELS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// `out = a * b`.
///
/// # Safety
/// The processor has `S`'s instructions. The sizes agree and the inner one is not zero. `a` has
/// contiguous rows, and `b` contiguous rows or columns.
#[inline(always)]
pub unsafe fn product<S: Simd, W: Weight>(
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
    panels: &mut Vec<f32>,
) {
    let ([m, k], n, panel) = (a.dims(), out.columns(), S::LANES * S::TILE);
    panels.resize(DEPTH * WIDTH + 16, 0.0);
    let skip = panels.as_ptr().align_offset(64).min(16);
    let panels = &mut panels[skip..][..DEPTH * WIDTH];
    let (step, a_pitch) = (k.div_ceil(k.div_ceil(DEPTH)).next_multiple_of(8), a.strides()[0]);
    let (c, c_pitch) = out.raw();

    for column in (0..n).step_by(WIDTH) {
        let width = WIDTH.min(n - column);
        for start in (0..k).step_by(step) {
            let depth = step.min(k - start);
            // SAFETY: the block is at most DEPTH by WIDTH. Each tile lies within `a`, the packed
            // block and `out`, by the bounds of these loops.
            unsafe {
                pack::<S, W>(b.rows(start, depth).columns(column, width), panels);
                for row in (0..m).step_by(ROWS) {
                    for j in (0..width).step_by(panel) {
                        let tile = RegisterTile {
                            a: a.as_ptr().add(row * a_pitch + start),
                            a_pitch,
                            panel: panels.as_ptr().add(j * depth),
                            depth,
                            c: c.add(row * c_pitch + column + j),
                            c_pitch,
                            width: panel.min(width - j),
                            add: start > 0,
                        };
                        match m - row {
                            1 => tile.run::<S, 1>(),
                            2 => tile.run::<S, 2>(),
                            3 => tile.run::<S, 3>(),
                            4 => tile.run::<S, 4>(),
                            5 => tile.run::<S, 5>(),
                            _ => tile.run::<S, ROWS>(),
                        }
                    }
                }
            }
        }
    }
}

/// Lays `b` out as panels of one tile's width, each row-major, with zeros past the last column.
#[inline(always)]
unsafe fn pack<S: Simd, W: Weight>(b: Matrix<W>, panels: &mut [f32]) {
    let ([depth, width], [down, across], panel) = (b.dims(), b.strides(), S::LANES * S::TILE);
    let panels = &mut panels[..depth * width.next_multiple_of(panel)];
    let place = |k: usize, j: usize| j / panel * panel * depth + k * panel + j % panel;
    let (from, to) = (b.as_ptr(), panels.as_mut_ptr());

    // The part that whole vectors cover.
    let (rows, columns) =
        if b.has_rows() { (depth, width - width % S::LANES) } else { (depth & !7, width & !7) };
    // SAFETY: the loads stay within `rows` by `columns` of `b`, and `place` within `panels`.
    unsafe {
        if b.has_rows() {
            for k in 0..rows {
                for j in (0..columns).step_by(S::LANES) {
                    prefetch(from.wrapping_add((k + 4) * down + j));
                    W::load::<S>(from.add(k * down + j)).store(to.add(place(k, j)));
                }
            }
        } else {
            for j in (0..columns).step_by(8) {
                for k in (0..rows).step_by(8) {
                    // Over eight steps, this asks for all that the next columns will read in them.
                    for line in 0..size_of::<W>() / 2 * 2 {
                        prefetch(from.wrapping_add(
                            (j + 8 + k / 8 % 8) * across + (k & !63) + line * 64 / size_of::<W>(),
                        ));
                    }
                    S::transpose(from.add(j * across + k), across, to.add(place(k, j)), panel);
                }
            }
        }
    }
    for k in 0..depth {
        for j in if k < rows { columns } else { 0 }..width.next_multiple_of(panel) {
            panels[place(k, j)] = if j < width { b.get(k, j).widen() } else { 0.0 };
        }
    }
}

/// Some rows of the left side times one panel.
struct RegisterTile {
    a: *const f32,
    a_pitch: usize,
    panel: *const f32,
    depth: usize,
    c: *mut f32,
    c_pitch: usize,
    /// How many of the panel's columns are real.
    width: usize,
    /// Whether `c` holds the sums of earlier blocks.
    add: bool,
}

#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl RegisterTile {
    /// # Safety
    /// `a` and `c` have `M` rows, of `depth` and `width` elements, and the panel `depth` rows.
    #[inline(always)]
    unsafe fn run<S: Simd, const M: usize>(&self) {
        // SAFETY: the contract covers each access.
        unsafe {
            for i in 0..M {
                prefetch(self.c.add(i * self.c_pitch));
                prefetch(self.c.add(i * self.c_pitch + self.width - 1));
            }
            let mut sums = [[S::splat(0.0); MAX_TILE]; M];
            let mut k = 0;
            while k + 4 <= self.depth {
                for unrolled in 0..4 {
                    self.step::<S, M>(k + unrolled, &mut sums);
                }
                k += 4;
            }
            for k in k..self.depth {
                self.step::<S, M>(k, &mut sums);
            }

            if self.width == S::LANES * S::TILE {
                for i in 0..M {
                    for v in 0..S::TILE {
                        let at = self.c.add(i * self.c_pitch + v * S::LANES);
                        if self.add { sums[i][v].add(S::load(at)) } else { sums[i][v] }.store(at);
                    }
                }
                return;
            }
            let mut edge = [[0.0; MAX_PANEL]; M];
            for i in 0..M {
                for v in 0..S::TILE {
                    sums[i][v].store(edge[i].as_mut_ptr().add(v * S::LANES));
                }
            }
            for i in 0..M {
                for j in 0..self.width {
                    let at = self.c.add(i * self.c_pitch + j);
                    *at = if self.add { *at + edge[i][j] } else { edge[i][j] };
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn step<S: Simd, const M: usize>(&self, k: usize, sums: &mut [[S; MAX_TILE]; M]) {
        // SAFETY: `k` is below `depth`.
        unsafe {
            let mut b = [S::splat(0.0); MAX_TILE];
            for v in 0..S::TILE {
                b[v] = S::load(self.panel.add((k * S::TILE + v) * S::LANES));
            }
            for i in 0..M {
                let a = S::splat(*self.a.add(i * self.a_pitch + k));
                for v in 0..S::TILE {
                    sums[i][v] = sums[i][v].add_product(a, b[v]);
                }
            }
        }
    }
}
