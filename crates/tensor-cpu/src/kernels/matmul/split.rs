//! Multiplies with the instructions for `bf16`, on factors that are split into parts of that type.
//!
//! An `f32` is exactly the sum of three parts, and an `f16` of two. A product of parts is exact, and
//! is summed as `f32`. Of the nine that two `f32` have, the three smallest are left out: together they
//! are about a quarter of the last bit. AMX does the other six in less time than vectors take for one.

mod parts;

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use tensor_compute::StopFlag;
use tensor_ir::{DType, Precision, Result};

use self::parts::STEP;
use super::ahead::Ahead;
use super::panels::{self, Product, Right};
use super::{Matrix, MatrixMut, THIN};
use crate::simd::amx::Tiles;
use crate::simd::x86::Avx512;
use crate::simd::{Isa, Level, Simd, Weight, prefetch};

/// The rows and the columns of two by two tiles.
const SIDE: usize = 32;
/// The words between the rows of a [`Strip`]. The odd line spreads them over the cache's sets.
const PITCH: usize = Split::MAX_BLOCK[0] / 2 + 16;
/// The words between its parts.
const PART: usize = SIDE * PITCH;

/// The parts of the left and the right side that are multiplied. One changes at a time, so the other
/// stays in its tiles.
const PRODUCTS: [[usize; 2]; 6] = [[2, 0], [1, 0], [1, 1], [0, 1], [0, 2], [0, 0]];

/// [`SIDE`] rows of the left side: for each part, rows of pairs.
#[repr(align(64))]
struct Strip(MaybeUninit<[f32; 3 * PART]>);

/// Into how many parts each side is split. There is one only if the CPU has the instructions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    left: usize,
    right: usize,
    /// AMX, and not AVX-512's dot products.
    has_tiles: bool,
}

impl Split {
    pub const MAX_BLOCK: [usize; 2] = [256, 512];

    /// One for factors of `dtypes` and the sizes `[m, k, n]`, if it beats vectors of `f32`.
    #[inline]
    pub fn choose(
        isa: Isa,
        dtypes: [DType; 2],
        precision: Precision,
        [m, k, n]: [usize; 3],
    ) -> Option<Self> {
        let parts = |dtype| match (dtype, precision) {
            (DType::BF16, _) | (DType::F32, Precision::Medium) => Some(1),
            (DType::F16, _) | (DType::F32, Precision::High) => Some(2),
            (DType::F32, Precision::Highest) => Some(3),
            _ => None,
        };
        let (left, right) = (parts(dtypes[0])?, parts(dtypes[1])?);
        // Splitting a value has to be repaid by the products that it is in.
        let is_worth = match (isa.level(), right) {
            (Level::Amx, 1) => m > 2 * THIN && n >= 32 && k >= 32,
            (Level::Amx, _) => m >= 96 && n >= 96 && k >= 96,
            (Level::Avx512Bf16, 1) => left == 1 && m > THIN && n >= 32 && k >= 32,
            _ => false,
        };
        is_worth.then_some(Self { left, right, has_tiles: isa.level() == Level::Amx })
    }

    fn products(self) -> impl Iterator<Item = [usize; 2]> {
        PRODUCTS.into_iter().filter(move |[i, j]| *i < self.left && *j < self.right)
    }

    pub fn is_for_f32(self) -> bool {
        [self.left, self.right] == [3; 2]
    }

    /// The columns of a whole panel.
    fn panel(self) -> usize {
        if self.has_tiles { SIDE } else { Avx512::LANES * Avx512::TILE }
    }

    /// The words of a row of a panel that has `width` columns.
    fn pitch(self, width: usize) -> usize {
        if self.has_tiles { SIDE } else { width.next_multiple_of(Avx512::LANES) }
    }

    /// The words of a packed block.
    pub fn words(self, depth: usize, width: usize) -> usize {
        self.right * depth.next_multiple_of(STEP) / 2 * width.next_multiple_of(SIDE)
    }

    /// Lays `b` out as panels, each with rows of pairs for one part after another. False if it has a
    /// value that its parts cannot stand for.
    pub fn pack<W: Weight>(self, b: Matrix<W>, room: &mut [f32]) -> bool {
        let [depth, width] = b.dims();
        assert!(depth <= Self::MAX_BLOCK[0] && self.words(depth, width) <= room.len());
        let pairs = depth.next_multiple_of(STEP) / 2;
        (0..width).step_by(self.panel()).all(|column| {
            let b = b.columns(column, self.panel().min(width - column));
            let pitch = self.pitch(b.dims()[1]);
            let to = room[column * pairs * self.right..].as_mut_ptr();
            // SAFETY: both kinds of split need AVX-512, and the panel lies within the room.
            unsafe {
                match self.right {
                    1 => parts::pack_panel::<W, 1>(b, to, pitch),
                    2 => parts::pack_panel::<W, 2>(b, to, pitch),
                    _ => parts::pack_panel::<W, 3>(b, to, pitch),
                }
            }
        })
    }

    /// Sets `out` to `a` times what [`pack`](Self::pack) has left in `b`, or if `add`, adds that.
    pub fn multiply(
        self,
        stop: &StopFlag,
        a: Matrix<f32>,
        b: &[f32],
        out: &mut MatrixMut<f32>,
        add: bool,
        mut ahead: Ahead,
    ) -> Result<()> {
        let [m, depth] = a.dims();
        assert!(a.has_rows() && depth <= Self::MAX_BLOCK[0] && m == out.rows());
        assert!(self.words(depth, out.columns()) <= b.len());
        let pairs = depth.next_multiple_of(STEP) / 2;
        let ahead = &mut ahead;
        ahead.spread(match self.has_tiles {
            true => {
                m.div_ceil(SIDE)
                    * out.columns().div_ceil(SIDE)
                    * depth.div_ceil(STEP)
                    * self.products().count()
            }
            false => panels::turns::<Avx512>([m, pairs, out.columns()]),
        });
        // Four register tiles have 24 rows.
        let height = if self.has_tiles { SIDE } else { 24 };
        let mut strip = Strip(MaybeUninit::uninit());
        let strip = strip.0.as_mut_ptr().cast::<f32>();
        // SAFETY: `choose` has found the instructions. The assertions bound the block and the strip, of
        // which only what `split_rows` has written is read.
        unsafe {
            let tiles = self.has_tiles.then(|| Tiles::new());
            for row in (0..m).step_by(height) {
                stop.check()?;
                let rows = a.rows(row, height.min(m - row));
                let out = &mut out.rows_mut(row, rows.dims()[0]);
                let left_out = self.split_rows(rows, strip);
                match &tiles {
                    Some(tiles) => {
                        self.with_tiles(tiles, strip, b.as_ptr(), pairs, out, add, ahead)
                    }
                    None => with_dot_products(stop, strip, b.as_ptr(), pairs, out, add, ahead)?,
                }
                for i in (0..out.rows()).filter(|i| left_out >> i & 1 == 1) {
                    for (column, sums) in
                        (0..).step_by(self.panel()).zip(out.row(i).chunks_mut(self.panel()))
                    {
                        let panel = b[column * pairs * self.right..].as_ptr();
                        parts::add_row(
                            rows.row(i),
                            panel,
                            [self.right, self.pitch(sums.len())],
                            sums,
                        );
                    }
                }
            }
        }
        Ok(())
    }

    /// Fills a [`Strip`] with `rows`, and with zeros up to a multiple of 16. Gives a bit for each row that
    /// cannot be split, and has zeros too.
    unsafe fn split_rows(self, rows: Matrix<f32>, strip: *mut f32) -> u32 {
        let ([count, depth], ahead) = (rows.dims(), 4 * rows.strides()[0]);
        let split =
            [parts::split_row::<1>, parts::split_row::<2>, parts::split_row::<3>][self.left - 1];
        let mut left_out = 0;
        for i in 0..count.next_multiple_of(16) {
            // SAFETY: the caller gives a strip that has these rows.
            unsafe {
                let to = strip.add(i * PITCH);
                if i >= count || !split(rows.row(i), ahead, to, PART) {
                    left_out |= 1 << i;
                    (0..3).for_each(|part| {
                        to.add(part * PART).write_bytes(0, depth.next_multiple_of(STEP) / 2)
                    });
                }
            }
        }
        left_out
    }

    /// # Safety
    /// The strip has the rows of `out` up to a multiple of 16, and `b` its columns, with `pairs` each.
    #[target_feature(enable = "avx512f")]
    #[allow(clippy::too_many_arguments, reason = "they are a matmul's operands")]
    unsafe fn with_tiles(
        self,
        tiles: &Tiles,
        strip: *const f32,
        b: *const f32,
        pairs: usize,
        out: &mut MatrixMut<f32>,
        add: bool,
        ahead: &mut Ahead,
    ) {
        #[repr(align(64))]
        struct Sums(MaybeUninit<[f32; SIDE * SIDE]>);

        let mut sums = Sums(MaybeUninit::uninit());
        let sums = sums.0.as_mut_ptr().cast::<f32>();
        let (m, n) = (out.rows(), out.columns());
        let (c, pitch) = out.raw();
        for column in (0..n).step_by(SIDE) {
            let width = SIDE.min(n - column);
            // SAFETY: the caller vouches for both sides, and the loops keep within `out`.
            unsafe {
                let (panel, c) = (b.add(column * pairs * self.right), c.add(column));
                for i in 0..m {
                    prefetch(c.add(i * pitch));
                    prefetch(c.add(i * pitch + width - 1));
                }
                match (m > 16, width > 16) {
                    (true, true) => {
                        self.sum_tiles::<true, true>(tiles, strip, panel, pairs, sums, ahead)
                    }
                    (true, false) => {
                        self.sum_tiles::<true, false>(tiles, strip, panel, pairs, sums, ahead)
                    }
                    (false, true) => {
                        self.sum_tiles::<false, true>(tiles, strip, panel, pairs, sums, ahead)
                    }
                    _ => self.sum_tiles::<false, false>(tiles, strip, panel, pairs, sums, ahead),
                }
                for j in (0..width).step_by(16) {
                    let count = 16.min(width - j);
                    for i in 0..m {
                        let (sum, at) =
                            (Avx512::load(sums.add(i * SIDE + j)), c.add(i * pitch + j));
                        if add { sum.add(Avx512::load_first(at, count)) } else { sum }
                            .store_first(at, count);
                    }
                }
            }
        }
    }

    /// Puts the product of the strip and one panel in `sums`. Tiles 0 to 3 hold it, 4 and 5 the left
    /// side, and 6 and 7 the right. Without `TALL` or `WIDE` it has 16 rows or columns.
    #[inline(always)]
    unsafe fn sum_tiles<const TALL: bool, const WIDE: bool>(
        self,
        tiles: &Tiles,
        strip: *const f32,
        panel: *const f32,
        pairs: usize,
        sums: *mut f32,
        ahead: &mut Ahead,
    ) {
        tiles.zero::<0>();
        tiles.zero::<1>();
        tiles.zero::<2>();
        tiles.zero::<3>();
        // SAFETY: the caller vouches for the strip, the panel and the sums.
        unsafe {
            for pair in (0..pairs).step_by(STEP / 2) {
                let mut held = [usize::MAX; 2];
                for [i, j] in self.products() {
                    let a = strip.add(i * PART + pair);
                    let b = panel.add((j * pairs + pair) * SIDE);
                    // A load waits for the products that read its tile, so each comes just before its first.
                    if held[0] != i {
                        tiles.load::<4>(a, PITCH);
                    }
                    if held[1] != j {
                        tiles.load::<6>(b, SIDE);
                    }
                    tiles.add_product::<0, 4, 6>();
                    if WIDE {
                        if held[1] != j {
                            tiles.load::<7>(b.add(16), SIDE);
                        }
                        tiles.add_product::<1, 4, 7>();
                    }
                    if TALL {
                        if held[0] != i {
                            tiles.load::<5>(a.add(16 * PITCH), PITCH);
                        }
                        tiles.add_product::<2, 5, 6>();
                    }
                    if TALL && WIDE {
                        tiles.add_product::<3, 5, 7>();
                    }
                    held = [i, j];
                    ahead.turn();
                }
            }
            tiles.store::<0>(sums, SIDE);
            tiles.store::<1>(sums.add(16), SIDE);
            tiles.store::<2>(sums.add(16 * SIDE), SIDE);
            tiles.store::<3>(sums.add(16 * SIDE + 16), SIDE);
        }
    }
}

/// Each lane has two `bf16`, and adds both products.
struct Pairs;

impl Product<Avx512> for Pairs {
    #[inline(always)]
    unsafe fn add(sum: Avx512, a: Avx512, b: Avx512) -> Avx512 {
        let pairs = bytemuck::cast::<__m512, __m512bh>;
        // SAFETY: the contract is the same.
        Avx512(unsafe { _mm512_dpbf16_ps(sum.0, pairs(a.0), pairs(b.0)) })
    }
}

/// # Safety
/// As for [`Split::with_tiles`].
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn with_dot_products(
    stop: &StopFlag,
    strip: *const f32,
    b: *const f32,
    pairs: usize,
    out: &mut MatrixMut<f32>,
    add: bool,
    ahead: &mut Ahead,
) -> Result<()> {
    // SAFETY: the caller vouches for both sides.
    unsafe {
        let words = std::slice::from_raw_parts(strip, (out.rows() - 1) * PITCH + pairs);
        let a = Matrix::new(words, [out.rows(), pairs], [PITCH, 1]);
        panels::multiply::<Avx512, Pairs>(stop, a, Right::Packed(b), out, add, ahead)
    }
}
