//! Brings the next block of a right side into the second-level cache while this one is multiplied.

use bytemuck::Pod;

use super::Matrix;
use crate::simd::prefetch_far;

const LINE: usize = 64;

/// Runs of memory, asked for a few lines at a time. All at once would stall the kernel.
pub struct Ahead {
    run: *const u8,
    /// The bytes of this run that have been asked for, those of a run, and those from one to the next.
    done: usize,
    len: usize,
    pitch: usize,
    lines_left: usize,
    per_turn: usize,
}

impl Ahead {
    pub const NONE: Self =
        Self { run: std::ptr::null(), done: 0, len: 0, pitch: 0, lines_left: 0, per_turn: 0 };

    /// The elements of `block`, which has contiguous rows or columns.
    pub fn of<T: Pod>(block: Matrix<T>) -> Self {
        let block = if block.has_rows() { block } else { block.transposed() };
        let [len, pitch] = [block.dims()[1], block.strides()[0]].map(|it| it * size_of::<T>());
        let lines_left = block.dims()[0] * len.div_ceil(LINE);
        Self { run: block.as_ptr().cast(), len, pitch, lines_left, ..Self::NONE }
    }

    /// Spreads them over so many calls of [`turn`](Self::turn).
    #[inline(always)]
    pub fn spread(&mut self, turns: usize) {
        /// About what memory delivers in the time of a turn.
        const MOST: usize = 12;
        self.per_turn = self.lines_left.div_ceil(turns.max(1)).min(MOST);
    }

    /// Gives whether any are left.
    #[inline(always)]
    pub fn turn(&mut self) -> bool {
        let lines = self.per_turn.min(self.lines_left);
        self.lines_left -= lines;
        for _ in 0..lines {
            prefetch_far(self.run.wrapping_add(self.done));
            self.done += LINE;
            if self.done >= self.len {
                (self.run, self.done) = (self.run.wrapping_add(self.pitch), 0);
            }
        }
        self.lines_left > 0
    }
}
