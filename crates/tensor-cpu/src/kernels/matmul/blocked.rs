//! Matmuls with many rows, which arithmetic bounds.
//!
//! A block of the right side is widened to `f32` and packed into panels that stay in the
//! second-level cache. Six rows of the left side at a time, read where they lie, then pass along
//! the panels with their sums in registers.

use std::cell::RefCell;

use tensor_compute::StopFlag;
use tensor_ir::Result;

use super::{Matrix, MatrixMut};
use crate::simd::{Simd, Weight, prefetch};

/// The rows of a register tile.
pub const ROWS: usize = 6;
/// The most columns of a packed block: a multiple of every panel width.
pub const WIDTH: usize = 192;
/// The most rows of a packed block.
const DEPTH: usize = 384;
/// The elements of a side that is small enough to be read as it lies.
pub const SMALL: usize = 8 << 10;
/// The elements of the widest panel. A tile that is half as wide takes half the work.
pub const MAX_PANEL: usize = 64;
/// The bytes of a packed block.
pub const PANEL_BYTES: u64 = (DEPTH * WIDTH * size_of::<f32>()) as u64;

thread_local! {
    /// This thread's packed block.
    pub static PANELS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// `out = a * b`.
///
/// # Safety
/// The CPU has `S`'s instructions. The sizes agree and the inner one is not zero. `b` has
/// contiguous rows or columns.
#[inline(always)]
pub unsafe fn matmul<S: Simd, W: Weight>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
    panels: &mut Vec<f32>,
) -> Result<()> {
    let ([m, k], n, panel) = (a.dims(), out.columns(), S::LANES * S::TILE);
    panels.resize(DEPTH * WIDTH + 16, 0.0);
    let skip = panels.as_ptr().align_offset(64).min(16);
    let panels = &mut panels[skip..][..DEPTH * WIDTH];
    let (step, [a_pitch, a_step]) =
        (k.div_ceil(k.div_ceil(DEPTH)).next_multiple_of(8), a.strides());
    // Whole panels of `f32` that fit the first-level cache are read where they lie.
    let b_pitch = b.strides()[0];
    let in_place =
        size_of::<W>() == 4 && b.has_rows() && n.is_multiple_of(panel) && k * b_pitch <= SMALL;
    let (c, c_pitch) = out.raw();

    for column in (0..n).step_by(WIDTH) {
        let width = WIDTH.min(n - column);
        for start in (0..k).step_by(step) {
            let depth = step.min(k - start);
            // SAFETY: the block is at most DEPTH by WIDTH. Each tile lies within `a`, the packed
            // block and `out`, by the bounds of these loops.
            unsafe {
                let block = b.rows(start, depth).columns(column, width);
                if !in_place {
                    pack::<S, W>(block, panels);
                }
                for row in (0..m).step_by(ROWS) {
                    stop.check()?;
                    for j in (0..width).step_by(panel) {
                        let (first, panel_pitch) = match in_place {
                            true => (block.as_ptr().cast::<f32>().add(j), b_pitch),
                            false => (panels.as_ptr().add(j * depth), panel),
                        };
                        let tile = RegisterTile {
                            a: a.as_ptr().add(row * a_pitch + start * a_step),
                            a_pitch,
                            a_step,
                            panel: first,
                            panel_pitch,
                            depth,
                            c: c.add(row * c_pitch + column + j),
                            c_pitch,
                            width: panel.min(width - j),
                            add: start > 0,
                        };
                        match (S::TILE, 2 * tile.width <= panel) {
                            (4, false) => tile.run_rows::<S, 4>(m - row),
                            (4, true) | (2, false) => tile.run_rows::<S, 2>(m - row),
                            (2, true) => tile.run_rows::<S, 1>(m - row),
                            _ => unreachable!("a tile is two or four vectors wide"),
                        }
                    }
                }
            }
        }
    }
    Ok(())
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
    let used = width.next_multiple_of(panel / 2);
    for k in 0..depth {
        for j in if k < rows { columns } else { 0 }..used {
            panels[place(k, j)] = if j < width { b.get(k, j).widen() } else { 0.0 };
        }
    }
}

/// Some rows of the left side times one panel.
struct RegisterTile {
    a: *const f32,
    a_pitch: usize,
    a_step: usize,
    panel: *const f32,
    panel_pitch: usize,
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
    /// Runs up to [`ROWS`] of the `rows` that are left, on the first `V` vectors of the panel.
    #[inline(always)]
    unsafe fn run_rows<S: Simd, const V: usize>(&self, rows: usize) {
        // SAFETY: the caller keeps the contract of `run` for that many rows.
        unsafe {
            match rows {
                1 => self.run::<S, 1, V>(),
                2 => self.run::<S, 2, V>(),
                3 => self.run::<S, 3, V>(),
                4 => self.run::<S, 4, V>(),
                5 => self.run::<S, 5, V>(),
                _ => self.run::<S, ROWS, V>(),
            }
        }
    }

    /// # Safety
    /// `a` and `c` have `M` rows, of `depth` and `width` elements, and the panel `depth` rows.
    #[inline(always)]
    unsafe fn run<S: Simd, const M: usize, const V: usize>(&self) {
        // SAFETY: the contract covers each access.
        unsafe {
            for i in 0..M {
                prefetch(self.c.add(i * self.c_pitch));
                prefetch(self.c.add(i * self.c_pitch + self.width - 1));
            }
            let mut sums = [[S::splat(0.0); V]; M];
            let mut k = 0;
            while k + 4 <= self.depth {
                for unrolled in 0..4 {
                    self.step::<S, M, V>(k + unrolled, &mut sums);
                }
                k += 4;
            }
            for k in k..self.depth {
                self.step::<S, M, V>(k, &mut sums);
            }

            if self.width == S::LANES * V {
                for i in 0..M {
                    for v in 0..V {
                        let at = self.c.add(i * self.c_pitch + v * S::LANES);
                        if self.add { sums[i][v].add(S::load(at)) } else { sums[i][v] }.store(at);
                    }
                }
                return;
            }
            let mut edge = [[0.0; MAX_PANEL]; M];
            for i in 0..M {
                for v in 0..V {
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
    unsafe fn step<S: Simd, const M: usize, const V: usize>(
        &self,
        k: usize,
        sums: &mut [[S; V]; M],
    ) {
        // SAFETY: `k` is below `depth`.
        unsafe {
            let mut b = [S::splat(0.0); V];
            for v in 0..V {
                b[v] = S::load(self.panel.add(k * self.panel_pitch + v * S::LANES));
            }
            for i in 0..M {
                let a = S::splat(*self.a.add(i * self.a_pitch + k * self.a_step));
                for v in 0..V {
                    sums[i][v] = sums[i][v].add_product(a, b[v]);
                }
            }
        }
    }
}
