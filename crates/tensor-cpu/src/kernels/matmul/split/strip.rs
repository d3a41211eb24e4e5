//! A few rows of the left side, split into parts.

use std::mem::MaybeUninit;

use super::parts::{STEP, split_row};
use super::{SIDE, Split};
use crate::kernels::matmul::Matrix;

/// The words between rows. The odd line spreads them over the cache's sets.
pub const PITCH: usize = Split::MAX_BLOCK[0] / 2 + 16;
/// The words between parts.
pub const PART: usize = SIDE * PITCH;

#[repr(align(64))]
pub struct Room(MaybeUninit<[f32; 3 * PART]>);

impl Room {
    #[inline(always)]
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }
}

/// For each part, rows of pairs, and then rows of zeros up to a multiple of 16. They are split a few at a
/// time, since vectors can do that while AMX multiplies the strip before.
pub struct Strip<'a> {
    pub rows: Matrix<'a, f32>,
    parts: usize,
    room: &'a mut Room,
    done: usize,
    /// A bit for each row that cannot be split, and has zeros.
    pub left_out: u32,
}

impl<'a> Strip<'a> {
    pub fn new(rows: Matrix<'a, f32>, parts: usize, room: &'a mut Room) -> Self {
        let mut strip = Self { rows, parts, room, done: 0, left_out: 0 };
        strip.reuse(rows);
        strip
    }

    /// Splits rows until there are `count`, or all.
    ///
    /// # Safety
    /// The CPU has AVX-512.
    #[inline]
    pub unsafe fn split_up_to(&mut self, count: usize) {
        let [rows, depth] = self.rows.dims();
        let ahead = 2 * self.rows.strides()[0];
        while self.done < count.min(rows.next_multiple_of(16)) {
            // SAFETY: `reuse` has checked that the room has this row in each part.
            unsafe {
                let to = self.room.0.as_mut_ptr().cast::<f32>().add(self.done * PITCH);
                let is_split = self.done < rows
                    && match self.parts {
                        1 => split_row::<1>(self.rows.row(self.done), ahead, to, PART),
                        2 => split_row::<2>(self.rows.row(self.done), ahead, to, PART),
                        _ => split_row::<3>(self.rows.row(self.done), ahead, to, PART),
                    };
                if !is_split {
                    self.left_out |= 1 << self.done;
                    (0..3).for_each(|part| {
                        to.add(part * PART).write_bytes(0, depth.next_multiple_of(STEP) / 2)
                    });
                }
            }
            self.done += 1;
        }
    }

    /// Splits the rest, and gives the first word.
    ///
    /// # Safety
    /// The CPU has AVX-512.
    pub unsafe fn finish(&mut self) -> *const f32 {
        // SAFETY: the contract is the same.
        unsafe { self.split_up_to(SIDE) };
        self.room.0.as_ptr().cast()
    }

    /// Starts again with other `rows`.
    pub fn reuse(&mut self, rows: Matrix<'a, f32>) {
        assert!(rows.has_rows() && rows.dims()[0] <= SIDE && rows.dims()[1] <= Split::MAX_BLOCK[0]);
        (self.rows, self.done, self.left_out) = (rows, 0, 0);
    }
}
