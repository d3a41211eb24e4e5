//! Matmuls with many rows, which arithmetic bounds. They go a packed block of the right side at a
//! time, in the [`Format`] of the instructions that multiply it.

use std::cell::RefCell;
use std::ops::Range;

use tensor_ir::{DType, Precision, Result};

use super::ahead::Ahead;
use super::panels::{self, Floats, Right};
#[cfg(target_arch = "x86_64")]
use super::split::Split;
use super::{Matrix, MatrixMut, THIN};
use crate::context::Context;
use crate::simd::{Isa, MAX_LANES, Weight, with_simd};

/// The elements of a side that is small enough to be read as it lies.
pub const SMALL: usize = 8 << 10;
/// A packed block can be cut at multiples of this many columns.
pub const PANEL: usize = 64;

thread_local! {
    /// This thread's packed block.
    static ROOM: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// How a right side is packed and multiplied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// As vectors of the compute type.
    Floats,
    /// As `bf16` parts.
    #[cfg(target_arch = "x86_64")]
    Split(Split),
}

impl Format {
    /// The fastest for factors whose values are of `dtypes`, and the sizes `[m, k, n]`.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, reason = "there is only one"))]
    #[inline]
    pub fn choose(isa: Isa, dtypes: [DType; 2], precision: Precision, sizes: [usize; 3]) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(split) = Split::choose(isa, dtypes, precision, sizes) {
            return Self::Split(split);
        }
        Self::Floats
    }

    /// The most rows and columns of a block, with which it stays in the second-level cache.
    pub fn max_block(self) -> [usize; 2] {
        match self {
            Self::Floats => [384, 192],
            #[cfg(target_arch = "x86_64")]
            Self::Split(_) => Split::MAX_BLOCK,
        }
    }

    /// Whether it keeps all the bits of two `f32` factors.
    pub fn is_for_f32(self) -> bool {
        match self {
            Self::Floats => true,
            #[cfg(target_arch = "x86_64")]
            Self::Split(split) => split.is_for_f32(),
        }
    }

    /// The rows of each block of a right side of `depth` rows. They fix the order of the sums.
    pub fn blocks(self, depth: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let count = depth.div_ceil(self.max_block()[0]).max(1);
        let step = depth.div_ceil(count).next_multiple_of(32).max(1);
        (0..depth.div_ceil(step)).map(move |index| index * step..depth.min((index + 1) * step))
    }

    /// The words that [`Block::pack`] needs.
    pub fn room(self, [depth, width]: [usize; 2]) -> usize {
        let floats = depth * width.next_multiple_of(MAX_LANES);
        match self {
            Self::Floats => floats,
            #[cfg(target_arch = "x86_64")]
            Self::Split(split) => floats.max(split.words(depth, width)),
        }
    }
}

/// The bytes that a thread keeps once it has run a blocked matmul.
pub fn room_bytes(isa: Isa) -> u64 {
    let widest = Format::choose(isa, [DType::F32; 2], Precision::Highest, [usize::MAX; 3]);
    (widest.room(widest.max_block()) * size_of::<f32>()) as u64
}

/// A packed block of a right side.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    format: Format,
    words: &'a [f32],
    dims: [usize; 2],
}

impl<'a> Block<'a> {
    /// Packs `b`, which has contiguous rows or columns, into `room`. Values that `format` cannot
    /// hold make it a block of [`Format::Floats`].
    pub fn pack<W: Weight>(isa: Isa, format: Format, b: Matrix<W>, room: &'a mut [f32]) -> Self {
        assert!(b.has_rows() || b.transposed().has_rows());
        let is_packed = match format {
            Format::Floats => false,
            #[cfg(target_arch = "x86_64")]
            Format::Split(split) => split.pack(b, room),
        };
        if is_packed {
            return Self::packed(format, room, b.dims());
        }
        // SAFETY: `with_simd` gives a vector type that this CPU has.
        unsafe { with_simd!(isa, S => panels::pack::<S, W>(b, room)) };
        Self::packed(Format::Floats, room, b.dims())
    }

    /// The block that [`pack`](Self::pack) has left in `words`.
    pub fn packed(format: Format, words: &'a [f32], dims: [usize; 2]) -> Self {
        assert!(format.room(dims) <= words.len() && dims[0] > 0);
        Self { format, words, dims }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// The words of `columns`, for another block to prefetch.
    pub fn ahead(&self, columns: Range<usize>) -> Ahead {
        let [start, end] = [columns.start, columns.end].map(|column| match self.format {
            Format::Floats => column * self.dims[0],
            #[cfg(target_arch = "x86_64")]
            Format::Split(split) => split.words(self.dims[0], column),
        });
        Ahead::of(Matrix::at(self.words, start, [1, end - start], [0, 1]))
    }

    /// Sets `out` to `a` times the columns from `first`, or if `add`, adds that to it. Both ends of
    /// the columns are multiples of [`PANEL`], or the block's end.
    pub fn multiply(
        &self,
        cx: &Context,
        a: Matrix<f32>,
        first: usize,
        out: &mut MatrixMut<f32>,
        add: bool,
        ahead: Ahead,
    ) -> Result<()> {
        let [depth, width] = self.dims;
        let end = first + out.columns();
        assert!(a.dims() == [out.rows(), depth] && first.is_multiple_of(PANEL));
        assert!(end == width || (end < width && end.is_multiple_of(PANEL)));
        match self.format {
            Format::Floats => {
                // SAFETY: the assertions put these panels within the block.
                unsafe {
                    floats(
                        cx,
                        a,
                        Right::Packed(self.words[first * depth..].as_ptr()),
                        out,
                        add,
                        ahead,
                    )
                }
            }
            #[cfg(target_arch = "x86_64")]
            Format::Split(split) => split.multiply(
                &cx.stop,
                a,
                &self.words[split.words(depth, first)..],
                out,
                add,
                ahead,
            ),
        }
    }
}

/// # Safety
/// As for [`panels::multiply`], but for the instructions.
unsafe fn floats(
    cx: &Context,
    a: Matrix<f32>,
    b: Right,
    out: &mut MatrixMut<f32>,
    add: bool,
    mut ahead: Ahead,
) -> Result<()> {
    // SAFETY: `with_simd` gives a vector type that this CPU has.
    unsafe {
        with_simd!(cx.isa, S => {
            ahead.spread(panels::turns::<S>([out.rows(), a.dims()[1], out.columns()]));
            panels::multiply::<S, Floats>(&cx.stop, a, b, out, add, &mut ahead)
        })
    }
}

/// Sets `out` to `a * b`, or if `add`, adds that to it. The inner size is not zero.
pub fn matmul<W: Weight>(
    cx: &Context,
    format: Format,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
    add: bool,
) -> Result<()> {
    let ([k, n], pitch) = (b.dims(), b.strides()[0]);
    // Whole vectors of `f32` that fit the first-level cache are read where they lie.
    let has_vectors = b.reach() >= (k - 1) * pitch + n.next_multiple_of(MAX_LANES);
    let is_small = size_of::<W>() == 4 && has_vectors && k * pitch <= SMALL;
    if format == Format::Floats && is_small && b.has_rows() {
        return format.blocks(k).try_for_each(|rows| {
            let b = Right::InPlace(b.rows(rows.start, rows.len()).as_ptr().cast(), pitch);
            let a = a.columns(rows.start, rows.len());
            // SAFETY: the caller has checked the sizes.
            unsafe { floats(cx, a, b, out, add || rows.start > 0, Ahead::NONE) }
        });
    }
    cx.panels.get_or_init(|| cx.allocator.count_overhead(room_bytes(cx.isa)));
    let [max_depth, max_width] = format.max_block();
    ROOM.with_borrow_mut(|room| {
        let len = format.room([k.min(max_depth), n.min(max_width)]) + MAX_LANES;
        if room.len() < len {
            *room = vec![0.0; len];
        }
        let skip = room.as_ptr().align_offset(64).min(MAX_LANES);
        let part = |(column, rows): &(usize, Range<usize>)| {
            b.rows(rows.start, rows.len()).columns(*column, max_width.min(n - column))
        };
        let columns = (0..n).step_by(max_width);
        let mut all =
            columns.flat_map(|it| format.blocks(k).map(move |rows| (it, rows))).peekable();
        while let Some(own) = all.next() {
            let block = Block::pack(cx.isa, format, part(&own), &mut room[skip..]);
            let (column, rows) = own;
            let out = &mut out.columns_mut(column, block.dims[1]);
            let ahead = all.peek().map_or(Ahead::NONE, |next| Ahead::of(part(next)));
            block.multiply(
                cx,
                a.columns(rows.start, rows.len()),
                0,
                out,
                add || rows.start > 0,
                ahead,
            )?;
        }
        Ok(())
    })
}

/// The rows and columns of each task, for `[m, n]` that `threads` threads share. The columns are a
/// multiple of `grain`. They change no sum, but for which columns share a block that cannot be split.
pub fn task_size(format: Format, [m, n]: [usize; 2], threads: usize, grain: usize) -> [usize; 2] {
    /// With these, a task's sums stay in the second-level cache too.
    const MAX_ROWS: usize = 512;
    // Each task prepares its own part of both sides, which takes as long as so many more rows and columns.
    let [more_rows, more_columns] = if format == Format::Floats { [24, 6] } else { [64, 32] };
    let height = if format == Format::Floats { 6 } else { 32 };
    let widest = format.max_block()[1].min(n.next_multiple_of(grain));
    if threads == 1 && m <= MAX_ROWS && n <= widest {
        return [m, n];
    }
    let mut best = ([m, n], usize::MAX);
    for columns in (1..=widest / grain).rev().map(|count| count * grain) {
        let across = n.div_ceil(columns);
        let fewest = m.div_ceil(MAX_ROWS);
        let evenly = (1..=3).map(|turns| (turns * threads).div_ceil(across).max(fewest));
        for down in evenly.chain([fewest, fewest + 1]) {
            let mut rows = m.div_ceil(down).next_multiple_of(height).min(m);
            // A last task of few rows would take another kernel, which sums in another order.
            while rows < m && (1..=THIN).contains(&(m % rows)) {
                rows = (rows + height).min(m);
            }
            let task = (rows + more_rows) * (columns.min(n) + more_columns);
            // Threads differ in speed, so the others wait for a part of the last task.
            let quarters =
                4 * (m.div_ceil(rows) * across).div_ceil(threads) + usize::from(threads > 1);
            if task.saturating_mul(quarters) < best.1 {
                best = ([rows, columns], task.saturating_mul(quarters));
            }
        }
    }
    best.0
}
