//! Multiplies with vectors of `f32`.
//!
//! A block of the right side is widened and packed into panels that stay in the second-level cache.
//! Six rows of the left side at a time, read where they lie, then pass along the panels with their
//! sums in registers.

use std::mem::MaybeUninit;

use tensor_compute::StopFlag;
use tensor_ir::Result;

use super::ahead::Ahead;
use super::blocked::SMALL;
use super::{Matrix, MatrixMut};
use crate::simd::{Simd, Weight, prefetch};

/// The rows of a register tile.
const ROWS: usize = 6;
/// The steps of a register tile between two turns of prefetching.
const TURN: usize = 24;

/// How many turns of prefetching [`multiply`] takes for the sizes `[m, k, n]`.
#[inline(always)]
pub fn turns<S: Simd>([m, k, n]: [usize; 3]) -> usize {
    m.div_ceil(ROWS) * n.div_ceil(S::LANES * S::TILE) * k.div_ceil(TURN)
}

/// Where a block of the right side lies.
#[derive(Clone, Copy)]
pub enum Right {
    /// As [`pack`] leaves it.
    Packed(*const f32),
    /// In rows of whole vectors that are so far apart.
    InPlace(*const f32, usize),
}

/// Lays `b` out as row-major panels of one tile's width. The last is only as many vectors wide as it
/// needs, with zeros past the last column.
///
/// # Safety
/// The CPU has `S`'s instructions, and `b` has contiguous rows or columns.
#[inline(always)]
pub unsafe fn pack<S: Simd, W: Weight>(b: Matrix<W>, panels: &mut [f32]) {
    let ([depth, width], [down, across], panel) = (b.dims(), b.strides(), S::LANES * S::TILE);
    let used = width.next_multiple_of(S::LANES);
    let panels = &mut panels[..depth * used];
    let pitch = |j: usize| panel.min(used - j / panel * panel);
    let place = |k: usize, j: usize| j / panel * panel * depth + k * pitch(j) + j % panel;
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
                    S::transpose(from.add(j * across + k), across, to.add(place(k, j)), pitch(j));
                }
            }
        }
    }
    for k in 0..depth {
        for j in if k < rows { columns } else { 0 }..used {
            panels[place(k, j)] = if j < width { b.get(k, j).widen() } else { 0.0 };
        }
    }
}

/// How a register tile adds the product of two vectors to a third.
pub trait Product<S> {
    /// # Safety
    /// The CPU has the instructions.
    unsafe fn add(sum: S, a: S, b: S) -> S;
}

/// Lane by lane.
pub struct Floats;

impl<S: Simd> Product<S> for Floats {
    #[inline(always)]
    unsafe fn add(sum: S, a: S, b: S) -> S {
        // SAFETY: the contract is the same.
        unsafe { sum.add_product(a, b) }
    }
}

/// Sets `out` to `a * b`, or if `add`, adds that to it.
///
/// # Safety
/// The CPU has the instructions of `S` and `P`. `a` has the rows of `out` and some columns, and `b`
/// as many rows as that and the columns of `out`.
#[inline(always)]
pub unsafe fn multiply<S: Simd, P: Product<S>>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Right,
    out: &mut MatrixMut<f32>,
    add: bool,
    ahead: &mut Ahead,
) -> Result<()> {
    let ([m, depth], n, panel) = (a.dims(), out.columns(), S::LANES * S::TILE);
    let [a_pitch, a_step] = a.strides();
    let (c, c_pitch) = out.raw();
    for row in (0..m).step_by(ROWS) {
        stop.check()?;
        for j in (0..n).step_by(panel) {
            let width = panel.min(n - j);
            let vectors = width.div_ceil(S::LANES);
            // SAFETY: each tile lies within `a`, `b` and `out`, by the bounds of these loops.
            unsafe {
                let (first, panel_pitch) = match b {
                    Right::Packed(first) => (first.add(j * depth), vectors * S::LANES),
                    Right::InPlace(first, pitch) => (first.add(j), pitch),
                };
                let tile = RegisterTile {
                    a: a.as_ptr().add(row * a_pitch),
                    a_pitch,
                    a_step,
                    panel: first,
                    panel_pitch,
                    depth,
                    c: c.add(row * c_pitch + j),
                    c_pitch,
                    width,
                    add,
                    is_cold: matches!(b, Right::Packed(_)) || m * c_pitch > SMALL,
                };
                match vectors {
                    4 if S::TILE >= 4 => tile.run_rows::<S, P, 4>(m - row, ahead),
                    3 if S::TILE >= 3 => tile.run_rows::<S, P, 3>(m - row, ahead),
                    2 => tile.run_rows::<S, P, 2>(m - row, ahead),
                    _ => tile.run_rows::<S, P, 1>(m - row, ahead),
                }
            }
        }
    }
    Ok(())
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
    /// Whether `c` holds earlier sums.
    add: bool,
    /// Whether `c` is unlikely to be in the first-level cache.
    is_cold: bool,
}

#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl RegisterTile {
    /// Runs up to [`ROWS`] of the `rows` that are left, on a panel of `V` vectors.
    #[inline(always)]
    unsafe fn run_rows<S: Simd, P: Product<S>, const V: usize>(
        &self,
        rows: usize,
        ahead: &mut Ahead,
    ) {
        // SAFETY: the caller keeps the contract of `run` for that many rows.
        unsafe {
            match rows {
                1 => self.run::<S, P, 1, V>(ahead),
                2 => self.run::<S, P, 2, V>(ahead),
                3 => self.run::<S, P, 3, V>(ahead),
                4 => self.run::<S, P, 4, V>(ahead),
                5 => self.run::<S, P, 5, V>(ahead),
                _ => self.run::<S, P, ROWS, V>(ahead),
            }
        }
    }

    /// # Safety
    /// `a` and `c` have `M` rows, of `depth` and `width` elements, and the panel `depth` rows.
    #[inline(always)]
    unsafe fn run<S: Simd, P: Product<S>, const M: usize, const V: usize>(
        &self,
        ahead: &mut Ahead,
    ) {
        // SAFETY: the contract covers each access.
        unsafe {
            if self.is_cold {
                for i in 0..M {
                    for j in (0..V * S::LANES).step_by(16) {
                        prefetch(self.c.wrapping_add(i * self.c_pitch + j));
                    }
                }
            }
            let mut sums = [[S::splat(0.0); V]; M];
            // Were the compiler to see how these are related, it would work each out from the one before,
            // in every step.
            let rows: [_; M] =
                std::hint::black_box(std::array::from_fn(|i| self.a.add(i * self.a_pitch)));
            let (mut k, mut b) = (0, self.panel);
            let mut left = self.depth;
            while left > 0 {
                let steps = if ahead.turn() { left.min(TURN) } else { left };
                left -= steps;
                for _ in 0..steps {
                    self.step::<S, P, M, V>(&rows, k, b, &mut sums);
                    (k, b) = (k + self.a_step, b.wrapping_add(self.panel_pitch));
                }
            }

            // Any more in these loops, and they are not unrolled.
            if self.width == S::LANES * V {
                for i in 0..M {
                    for v in 0..V {
                        let at = self.c.add(i * self.c_pitch + v * S::LANES);
                        if self.add { sums[i][v].add(S::load(at)) } else { sums[i][v] }.store(at);
                    }
                }
                return;
            }
            let mut edge = MaybeUninit::<[[S; V]; M]>::uninit();
            let edge = edge.as_mut_ptr().cast::<f32>();
            for i in 0..M {
                for v in 0..V {
                    sums[i][v].store(edge.add((i * V + v) * S::LANES));
                }
            }
            for j in (0..self.width).step_by(S::LANES) {
                let count = S::LANES.min(self.width - j);
                for i in 0..M {
                    let (sum, at) =
                        (S::load(edge.add(i * V * S::LANES + j)), self.c.add(i * self.c_pitch + j));
                    if self.add { sum.add(S::load_first(at, count)) } else { sum }
                        .store_first(at, count);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn step<S: Simd, P: Product<S>, const M: usize, const V: usize>(
        &self,
        rows: &[*const f32; M],
        k: usize,
        row: *const f32,
        sums: &mut [[S; V]; M],
    ) {
        // SAFETY: the caller gives a column of the left side and a row of the panel.
        unsafe {
            let mut b = [S::splat(0.0); V];
            for v in 0..V {
                b[v] = S::load(row.add(v * S::LANES));
            }
            for i in 0..M {
                let a = S::splat(*rows[i].add(k));
                for v in 0..V {
                    sums[i][v] = P::add(sums[i][v], a, b[v]);
                }
            }
        }
    }
}
