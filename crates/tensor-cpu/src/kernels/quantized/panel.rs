//! The integer matmul on one thread. It goes through the weight in panels of a row for each lane.
//!
//! Every path does the same arithmetic in the same order, so a row's result has the same bits
//! however many rows go with it.
#![allow(unsafe_code, reason = "vector kernels need instructions that are detected at run time")]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;

use super::formats::{Block, Format, GROUP, Sink};
use super::lanes::{Lanes, Rows};
use super::rounded::{BAND, Rounded, add_up};
use super::sums::{Ahead, Unpacked, add_band};
use crate::kernels::matmul::{Matrix, MatrixMut};
use crate::simd::{Isa, Simd};

/// The most rows of activations for one call. Their sums stay in the first-level cache.
pub const MAX_ROWS: usize = 128;
/// The groups of a panel that are unpacked at once, into the first-level cache. They are whole blocks.
const CHUNK: usize = 24;

/// What one format's matmul is made of.
pub struct Kernels {
    pub add_up: fn(Isa, &mut [Rounded]),
    /// Sets the last matrix to the products of bands with the rows of a matrix of blocks.
    pub multiply: fn(Isa, &[Rounded], Matrix<u8>, &mut MatrixMut<f32>),
}

impl Kernels {
    pub fn new<F: Format>() -> Self {
        Self { add_up: add_up::<F>, multiply: multiply::<F> }
    }
}

fn multiply<F: Format>(isa: Isa, x: &[Rounded], blocks: Matrix<u8>, out: &mut MatrixMut<f32>) {
    let [n, bytes] = blocks.dims();
    assert!(blocks.has_rows() && n == out.columns() && (1..=MAX_ROWS).contains(&out.rows()));
    assert!(
        x.len() * GROUP * F::FORMAT.block_bytes() == out.rows() * bytes * F::FORMAT.block_len()
    );
    assert!(bytes.is_multiple_of(F::FORMAT.block_bytes()));
    // SAFETY: an `Isa` names only what this CPU has, each level of x86-64 includes AVX2, and the
    // rest is detected here. The sizes are checked above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if isa.has_avx512() && is_x86_feature_detected!("avx512vnni") {
            return with::<F, super::avx512::Vnni>(x, blocks, out);
        } else if isa != Isa::PORTABLE {
            return with::<F, super::avx2::Words>(x, blocks, out);
        }
        #[cfg(target_arch = "aarch64")]
        if isa != Isa::PORTABLE {
            return match std::arch::is_aarch64_feature_detected!("dotprod") {
                true => with::<F, super::neon::Words<true>>(x, blocks, out),
                false => with::<F, super::neon::Words<false>>(x, blocks, out),
            };
        }
        let _ = isa;
        with::<F, u32>(x, blocks, out)
    }
}

/// # Safety
/// The CPU has the instructions of `V`, and the sizes are as [`multiply`] checks them.
unsafe fn with<F: Format, V: Lanes>(x: &[Rounded], blocks: Matrix<u8>, out: &mut MatrixMut<f32>) {
    // SAFETY: the contract is the same.
    unsafe {
        // One lane would gain little for the time that a second kernel takes to compile.
        if const { V::Floats::LANES > 1 } && out.rows() == 1 {
            V::vectorize(
                #[inline(always)]
                || one_row::<F, V>(x, blocks, out.row(0)),
            );
        } else {
            V::vectorize(
                #[inline(always)]
                || many_rows::<F, V>(x, blocks, out),
            );
        }
    }
}

/// Some of a weight's rows, which make as many columns of the result.
struct Panel {
    first: usize,
    width: usize,
    rows: Rows,
    ahead: Ahead,
}

/// The last panel overlaps the one before. With fewer rows than lanes, all lanes read the same.
#[inline(always)]
fn panels(blocks: Matrix<u8>, lanes: usize) -> impl Iterator<Item = Panel> {
    let (n, pitch) = (blocks.dims()[0], blocks.strides()[0]);
    let (width, apart) = if n < lanes { (1, 0) } else { (lanes, pitch) };
    (0..n).step_by(width).map(move |first| {
        let first = first.min(n - width);
        let start = blocks.row(first).as_ptr();
        let next = width.min(n - first - width) * pitch;
        let ahead = Ahead::new(start.wrapping_add(width * pitch), next);
        Panel { first, width, rows: Rows::new(start, apart), ahead }
    })
}

/// Multiplies each group as it is unpacked.
struct Dot<'a, F, V: Lanes> {
    x: slice::Iter<'a, Rounded>,
    sum: [V::Floats; 1],
    ahead: Ahead,
    format: PhantomData<F>,
}

impl<F: Format, V: Lanes> Sink<V> for Dot<'_, F, V> {
    #[inline(always)]
    fn group(&mut self, integers: [V; 8], scales: &[V::Floats], mins: &[V::Floats]) {
        self.ahead.fetch::<F, V>(1);
        let x = self.x.next().expect("the sizes are checked");
        Unpacked::new::<F>(integers, scales, mins)
            .add::<F, 1>(std::array::from_ref(x), &mut self.sum);
    }
}

/// # Safety
/// As for [`with`].
#[inline(always)]
unsafe fn one_row<F: Format, V: Lanes>(x: &[Rounded], blocks: Matrix<u8>, out: &mut [f32]) {
    for Panel { first, width, mut rows, ahead } in panels(blocks, V::Floats::LANES) {
        // SAFETY: the caller vouches for the instructions. The blocks lie in the panel's rows, and
        // the store in `out`.
        unsafe {
            let sum = [Simd::splat(0.0)];
            let mut dot = Dot::<F, V> { x: x.iter(), sum, ahead, format: PhantomData };
            for _ in 0..blocks.dims()[1] / F::FORMAT.block_bytes() {
                F::unpack(Block::new(&rows), &mut dot);
                rows.advance(F::FORMAT.block_bytes());
            }
            dot.sum[0].store_first(out[first..].as_mut_ptr(), width);
        }
    }
}

/// Keeps each group for all rows.
struct Keep<'a, F, V: Lanes> {
    room: slice::IterMut<'a, MaybeUninit<Unpacked<V>>>,
    ahead: &'a mut Ahead,
    format: PhantomData<F>,
}

impl<F: Format, V: Lanes> Sink<V> for Keep<'_, F, V> {
    #[inline(always)]
    fn group(&mut self, integers: [V; 8], scales: &[V::Floats], mins: &[V::Floats]) {
        // The other half is asked for while the groups are multiplied.
        self.ahead.fetch::<F, V>(2);
        let group = Unpacked::new::<F>(integers, scales, mins);
        self.room.next().expect("a chunk is whole blocks").write(group);
    }
}

/// # Safety
/// As for [`with`].
#[inline(always)]
unsafe fn many_rows<F: Format, V: Lanes>(
    x: &[Rounded],
    blocks: Matrix<u8>,
    out: &mut MatrixMut<f32>,
) {
    let groups = x.len() / out.rows();
    let mut sums = [MaybeUninit::<V::Floats>::uninit(); MAX_ROWS];
    let mut chunk = [MaybeUninit::<Unpacked<V>>::uninit(); CHUNK];
    let sums = &mut sums[..out.rows()];
    for Panel { first, width, mut rows, mut ahead } in panels(blocks, V::Floats::LANES) {
        // SAFETY: the caller vouches for the instructions. The blocks lie in the panel's rows, and
        // the stores in those of `out`. The sums and the chunk are filled before they are read.
        unsafe {
            sums.fill(MaybeUninit::new(Simd::splat(0.0)));
            let sums = sums.assume_init_mut();
            for start in (0..groups).step_by(CHUNK) {
                let chunk = &mut chunk[..CHUNK.min(groups - start)];
                let mut keep =
                    Keep::<F, V> { room: chunk.iter_mut(), ahead: &mut ahead, format: PhantomData };
                while keep.room.len() > 0 {
                    F::unpack(Block::new(&rows), &mut keep);
                    rows.advance(F::FORMAT.block_bytes());
                }
                for (x, sums) in x.chunks(BAND * groups).zip(sums.chunks_mut(BAND)) {
                    add_band::<F, V>(
                        chunk.assume_init_ref(),
                        &x[start * sums.len()..],
                        sums,
                        &mut ahead,
                    );
                }
            }
            for (row, sum) in sums.iter().enumerate() {
                sum.store_first(out.row(row)[first..].as_mut_ptr(), width);
            }
        }
    }
}
