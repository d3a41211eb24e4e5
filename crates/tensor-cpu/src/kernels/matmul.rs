//! Matmuls: cuts them into tiles for the threads, and picks each tile's kernel.
#![allow(unsafe_code, reason = "threads write disjoint tiles of one matrix, with vector kernels")]

mod blocked;
mod long;
mod matrix;
mod thin;

use bytemuck::Pod;
use half::{bf16, f16};
pub use long::{MAX_TERMS, gemm, sum_of};
pub use matrix::{Matrix, MatrixMut, Tiles};
use tensor_compute::StopFlag;
use tensor_ir::{DType, Layout, Meta, Result};

use super::{copy, elementwise};
use crate::compute_type::ComputeType;
use crate::context::Context;
use crate::simd::{Isa, Simd, Weight, with_simd};
use crate::tensor::CpuTensor;

/// Up to this many rows, reading the right side straight from memory beats packing it.
const THIN: usize = 4;

/// A type that the right side of a matmul is stored as.
pub trait Factor: Pod + Send + Sync {
    /// The type of the left side and of the result.
    type Compute: ComputeType;

    /// The longest inner size at which [`kernel`](Self::kernel) keeps to [`MAX_TERMS`].
    fn max_depth(a: Matrix<Self::Compute>, b: Matrix<Self>) -> usize;

    /// As [`gemm`], with every sum in the compute type.
    fn kernel(
        isa: Isa,
        stop: &StopFlag,
        a: Matrix<Self::Compute>,
        b: Matrix<Self>,
        out: &mut MatrixMut<Self::Compute>,
    ) -> Result<()>;
}

macro_rules! factors {
    (vector: $($weight:ty),*; plain: $($compute:ty),*) => {
        $(impl Factor for $weight {
            type Compute = f32;

            #[inline]
            fn max_depth(a: Matrix<f32>, b: Matrix<Self>) -> usize {
                // The others spread a sum over at least eight lanes or blocks.
                if Path::of(a, b) == Path::ByRows { MAX_TERMS } else { 8 * MAX_TERMS }
            }

            fn kernel(
                isa: Isa,
                stop: &StopFlag,
                a: Matrix<f32>,
                b: Matrix<Self>,
                out: &mut MatrixMut<f32>,
            ) -> Result<()> {
                // SAFETY: `with_simd` gives a vector type that this CPU has.
                blocked::PANELS.with_borrow_mut(|panels| unsafe {
                    with_simd!(isa, S => vector_matmul::<S, Self>(stop, a, b, out, panels))
                })
            }
        })*
        $(impl Factor for $compute {
            type Compute = Self;

            fn max_depth(_: Matrix<Self>, _: Matrix<Self>) -> usize {
                MAX_TERMS
            }

            fn kernel(
                _: Isa,
                stop: &StopFlag,
                a: Matrix<Self>,
                b: Matrix<Self>,
                out: &mut MatrixMut<Self>,
            ) -> Result<()> {
                plain_matmul(stop, a, b, out)
            }
        })*
    };
}
factors!(vector: f32, f16, bf16; plain: f64, i64);

/// The vector kernels.
#[derive(PartialEq)]
enum Path {
    Blocked,
    ByColumns,
    ByRows,
}

impl Path {
    #[inline(always)]
    fn of<C: Pod, W: Pod>(a: Matrix<C>, b: Matrix<W>) -> Self {
        let [m, k] = a.dims();
        if (m > THIN || !a.has_rows()) && k > 0 {
            Self::Blocked
        } else if b.transposed().has_rows() && k > 0 {
            Self::ByColumns
        } else {
            Self::ByRows
        }
    }
}

/// # Safety
/// The CPU has `S`'s instructions.
#[inline(always)]
unsafe fn vector_matmul<S: Simd, W: Weight>(
    stop: &StopFlag,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
    panels: &mut Vec<f32>,
) -> Result<()> {
    let ([m, k], [depth, n]) = (a.dims(), b.dims());
    assert!(k == depth && [m, n] == [out.rows(), out.columns()]);
    assert!(b.has_rows() || b.transposed().has_rows());
    // SAFETY: the caller gives the instructions, and the assertions give the rest.
    unsafe {
        match Path::of(a, b) {
            Path::Blocked => blocked::matmul::<S, W>(stop, a, b, out, panels),
            Path::ByColumns => thin::by_columns::<S, W>(stop, a, b, out),
            Path::ByRows => thin::by_rows::<S, W>(stop, a, b, out),
        }
    }
}

fn plain_matmul<C: ComputeType>(
    stop: &StopFlag,
    a: Matrix<C>,
    b: Matrix<C>,
    out: &mut MatrixMut<C>,
) -> Result<()> {
    for i in 0..out.rows() {
        let (sums, row) = (out.row(i), || (0..a.dims()[1]).map(|k| a.get(i, k)));
        if b.has_rows() {
            sums.fill(C::ZERO);
            for (k, x) in row().enumerate() {
                stop.check()?;
                sums.iter_mut().zip(b.row(k)).for_each(|(sum, w)| *sum = sum.plus(x.times(*w)));
            }
        } else {
            for (j, sum) in sums.iter_mut().enumerate() {
                stop.check()?;
                let pairs = row().zip(b.transposed().row(j));
                *sum = pairs.fold(C::ZERO, |sum, (x, w)| sum.plus(x.times(*w)));
            }
        }
    }
    Ok(())
}

/// Whether the dimension `back` places from the end is contiguous.
fn contiguous_along(x: &CpuTensor, back: usize) -> bool {
    x.layout.axes().nth_back(back).is_some_and(|(size, stride)| size <= 1 || stride == 1)
}

/// `x` in its compute type, with contiguous rows.
pub fn as_rows<C: ComputeType>(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    let x = elementwise::cast(cx, x, C::DTYPE)?;
    if contiguous_along(&x, 0) { Ok(x) } else { copy::pack(cx, &x) }
}

/// `x` as a left side: a small one that is transposed is not worth a copy.
fn as_left<C: ComputeType>(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    let is_small = x.layout.numel() <= blocked::SMALL && contiguous_along(x, 1);
    if is_small && x.dtype == C::DTYPE { Ok(x.clone()) } else { as_rows::<C>(cx, x) }
}

/// `x` as [`gemm`] takes its right side.
pub fn as_right(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    if contiguous_along(x, 0) || contiguous_along(x, 1) { Ok(x.clone()) } else { copy::pack(cx, x) }
}

pub fn matmul(cx: &Context, a: &CpuTensor, b: &CpuTensor, out: &Meta) -> Result<CpuTensor> {
    match b.dtype {
        _ if a.layout.numel() == 0 => cx.zeros(out),
        DType::F32 => multiply::<f32>(cx, a, b, out),
        DType::F16 => multiply::<f16>(cx, a, b, out),
        DType::BF16 => multiply::<bf16>(cx, a, b, out),
        DType::F64 => multiply::<f64>(cx, a, b, out),
        _ => multiply::<i64>(cx, a, &elementwise::cast(cx, b, DType::I64)?, out),
    }
}

fn multiply<W: Factor>(
    cx: &Context,
    a: &CpuTensor,
    b: &CpuTensor,
    out: &Meta,
) -> Result<CpuTensor> {
    let (mut a, b) = (as_left::<W::Compute>(cx, a)?, as_right(cx, b)?);
    let (mut batch, depth) = (&out.shape[..out.shape.len() - 2], a.dims()[a.dims().len() - 1]);
    let (mut m, n) = (out.shape[batch.len()], out.shape[batch.len() + 1]);
    // One right side for the whole batch makes it one matmul with more rows.
    if b.layout.numel() == depth * n {
        (batch, m) = (&[], out.shape.numel() / n);
        a = as_left::<W::Compute>(cx, &copy::reshape(cx, &a, &[m, depth])?)?;
    }
    let origins = |x: &CpuTensor| match batch {
        [] => Layout::of(x.layout.offset, []),
        _ => x.layout.only(0..x.dims().len() - 2).expand(batch),
    };
    let (a_origins, b_origins) = (origins(&a), origins(&b));

    let mut buffer = cx.buffer(out.shape.numel(), W::Compute::DTYPE)?;
    // A packed matmul does some eight multiplications in the time of a streamed one.
    let work = out.shape.numel().saturating_mul(depth) / if m > THIN { 8 } else { 1 };
    let shares = cx.threads_for(work).div_ceil(batch.iter().product());
    let tile = tile_size(m, Matrix::<W>::of(&b, b.layout.offset), shares);
    let tiles = Tiles::new(buffer.as_mut::<W::Compute>(), [m, n], tile);
    cx.tasks(tiles.len(), work, &|_| {
        if let Some(mut tile) = tiles.next() {
            let a =
                Matrix::of(&a, a_origins.offset_of(tile.matrix)).rows(tile.row, tile.out.rows());
            let b = Matrix::<W>::of(&b, b_origins.offset_of(tile.matrix))
                .columns(tile.column, tile.out.columns());
            gemm(cx, a, b, &mut tile.out)?;
        }
        Ok(())
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, W::Compute::DTYPE))
}

/// How many of `count` columns of `bytes` each make one task that streams them from memory. A
/// stream takes a while to reach its speed, so the shares are few, and equal for the threads.
pub fn streamed_share(count: usize, bytes: usize, threads: usize) -> usize {
    let shares = (count * bytes).div_ceil(384 << 10).max(1).next_multiple_of(threads);
    count.div_ceil(shares).next_multiple_of(thin::COLUMNS)
}

/// The rows and columns of one task, for a matmul that `threads` threads share.
fn tile_size<W: Pod>(m: usize, b: Matrix<W>, threads: usize) -> [usize; 2] {
    let [depth, n] = b.dims();
    if m <= THIN {
        return match b.transposed().has_rows() {
            true => [m, streamed_share(n, depth * size_of::<W>(), threads)],
            // Long pieces of each row, which stream from memory.
            false => [m, n.div_ceil(threads).next_multiple_of(64).min(4096)],
        };
    }
    // Each task packs its own columns, so rows are cut only when the columns are too few.
    // Of the widths that waste no lanes, the widest is taken that loads the threads most evenly.
    let widths =
        (1..=2 * blocked::WIDTH / blocked::MAX_PANEL).map(|it| it * blocked::MAX_PANEL / 2);
    let cost = |width: &usize| n.div_ceil(*width).div_ceil(threads) * (width + 8);
    let columns = widths.rev().min_by_key(cost).unwrap_or(blocked::WIDTH);
    match threads > 1 && columns < 64 && m > n {
        true => [m.div_ceil(2 * threads).next_multiple_of(blocked::ROWS), blocked::WIDTH],
        false => [m, columns],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    type Kernel<'a, W> = &'a dyn Fn(Matrix<f32>, Matrix<W>, &mut MatrixMut<f32>) -> Result<()>;

    /// Small integers make every sum exact, in any order.
    fn check<W: Weight>(narrow: fn(f32) -> W, kernel: Kernel<W>) {
        let numbers =
            |count: usize| (0..count).map(|i| (i * 7919 % 13) as f32 - 6.0).collect::<Vec<_>>();
        for (m, k, n) in [
            (1, 1, 1),
            (1, 67, 35),
            (3, 0, 5),
            (9, 0, 5),
            (4, 130, 9),
            (5, 9, 17),
            (13, 801, 70),
            (8, 33, 300),
            (7, 20, 128),
        ] {
            let (a, b) = (numbers(m * (k + 3)), numbers(k * n));
            let stored: Vec<W> = b.iter().copied().map(narrow).collect();
            for (strides, steps) in [([n, 1], [k + 3, 1]), ([1, k], [k + 3, 1]), ([n, 1], [1, m])] {
                let mut got = vec![f32::NAN; m * n];
                let left = Matrix::new(&a, [m, k], steps);
                kernel(
                    left,
                    Matrix::new(&stored, [k, n], strides),
                    &mut MatrixMut::new(&mut got, [m, n]),
                )
                .unwrap();
                let term = |at: usize, p: usize| {
                    a[at / n * steps[0] + p * steps[1]] * b[p * strides[0] + at % n * strides[1]]
                };
                let want: Vec<f32> =
                    (0..m * n).map(|at| (0..k).map(|p| term(at, p)).sum()).collect();
                assert_eq!(got, want, "{m}x{k}x{n}, strides {strides:?}");
            }
        }
    }

    #[test]
    fn every_instruction_set_gives_the_exact_result() {
        let stop = StopFlag::default();
        for isa in Isa::available() {
            check(|x| x, &|a, b, out| f32::kernel(isa, &stop, a, b, out));
            check(f16::from_f32, &|a, b, out| f16::kernel(isa, &stop, a, b, out));
            check(bf16::from_f32, &|a, b, out| bf16::kernel(isa, &stop, a, b, out));
        }
    }

    #[test]
    fn the_kernels_hold_for_vectors_as_wide_as_avx512_on_any_machine() {
        // SAFETY: portable vectors need no special instructions.
        check(bf16::from_f32, &|a, b, out| unsafe {
            vector_matmul::<Portable<16, 4>, _>(&StopFlag::default(), a, b, out, &mut Vec::new())
        });
    }
}
