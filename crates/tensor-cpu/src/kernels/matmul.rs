//! Matmuls: cuts them into tiles for the threads, and picks each tile's kernel.
#![allow(unsafe_code, reason = "threads write disjoint tiles of one matrix, with vector kernels")]

mod ahead;
mod blocked;
mod long;
mod matrix;
mod narrow;
mod packed;
mod panels;
#[cfg(target_arch = "x86_64")]
mod split;
mod thin;

pub use blocked::{Format, PANEL, task_size};
use bytemuck::Pod;
use half::{bf16, f16};
pub use long::{MAX_TERMS, gemm, sum_of};
pub use matrix::{Disjoint, Matrix, MatrixMut, Tiles};
pub use packed::Packed;
use tensor_ir::{DType, Layout, Meta, Precision, Result};

use super::program::Epilogue;
use super::{copy, elementwise};
use crate::compute_type::ComputeType;
use crate::context::Context;
use crate::math::Real;
use crate::simd::{Weight, with_simd};
use crate::tensor::CpuTensor;

/// Up to this many rows, reading the right side straight from memory beats packing it.
const THIN: usize = 4;

/// A type that the right side of a matmul is stored as.
pub trait Factor: Pod + Send + Sync {
    /// The type of the left side and of the result.
    type Compute: ComputeType;

    /// The longest inner size at which [`kernel`](Self::kernel) keeps to [`MAX_TERMS`].
    fn max_depth(a: Matrix<Self::Compute>, b: Matrix<Self>) -> usize;

    /// As [`gemm`], with every sum in the compute type. If `add`, the product is added to `out`.
    fn kernel(
        cx: &Context,
        format: Format,
        a: Matrix<Self::Compute>,
        b: Matrix<Self>,
        out: &mut MatrixMut<Self::Compute>,
        add: bool,
    ) -> Result<()>;
}

/// A float type that both sides of a matmul can have.
pub trait Element: Real + Factor<Compute = Self> {}

impl<C: Real + Factor<Compute = C>> Element for C {}

macro_rules! factors {
    ($($stored:ty => $compute:ty, $max_depth:expr, $kernel:ident;)*) => {$(
        impl Factor for $stored {
            type Compute = $compute;

            #[inline]
            fn max_depth(a: Matrix<$compute>, b: Matrix<Self>) -> usize {
                $max_depth(a, b)
            }

            fn kernel(
                cx: &Context,
                format: Format,
                a: Matrix<$compute>,
                b: Matrix<Self>,
                out: &mut MatrixMut<$compute>,
                add: bool,
            ) -> Result<()> {
                let ([m, k], [depth, n]) = (a.dims(), b.dims());
                assert!(k == depth && [m, n] == [out.rows(), out.columns()]);
                assert!(b.has_rows() || b.transposed().has_rows());
                if m == 0 || n == 0 || (k == 0 && add) {
                    return Ok(());
                }
                $kernel(cx, format, a, b, out, add)
            }
        }
    )*};
}
factors! {
    f32 => f32, vector_depth, vector_matmul;
    f16 => f32, vector_depth, vector_matmul;
    bf16 => f32, vector_depth, vector_matmul;
    f64 => f64, |_, _| MAX_TERMS, plain_matmul;
    i64 => i64, |_, _| MAX_TERMS, plain_matmul;
}

/// The vector kernels.
#[derive(PartialEq)]
enum Path {
    Blocked,
    ByColumns,
    ByRows,
}

impl Path {
    #[inline(always)]
    fn of<W: Pod>(a: Matrix<f32>, b: Matrix<W>) -> Self {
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

#[inline]
fn vector_depth<W: Pod>(a: Matrix<f32>, b: Matrix<W>) -> usize {
    // The others spread a sum over at least eight lanes or blocks.
    if Path::of(a, b) == Path::ByRows { MAX_TERMS } else { 8 * MAX_TERMS }
}

fn vector_matmul<W: Weight>(
    cx: &Context,
    format: Format,
    a: Matrix<f32>,
    b: Matrix<W>,
    out: &mut MatrixMut<f32>,
    add: bool,
) -> Result<()> {
    let path = Path::of(a, b);
    if add || path == Path::Blocked {
        return blocked::matmul(cx, format, a, b, out, add);
    }
    // SAFETY: `with_simd` gives a vector type that this CPU has.
    unsafe {
        with_simd!(cx.isa, S => match path {
            Path::ByColumns if narrow::suits_columns::<S>(b.dims()) => {
                narrow::by_columns::<S, W>(&cx.stop, a, b, out)
            }
            Path::ByColumns => thin::by_columns::<S, W>(&cx.stop, a, b, out),
            _ if a.dims()[1] > 0 && narrow::suits_rows::<S>(b.dims()) => {
                narrow::by_rows::<S, W>(&cx.stop, a, b, out)
            }
            _ => thin::by_rows::<S, W>(&cx.stop, a, b, out),
        })
    }
}

fn plain_matmul<C: ComputeType>(
    cx: &Context,
    _: Format,
    a: Matrix<C>,
    b: Matrix<C>,
    out: &mut MatrixMut<C>,
    add: bool,
) -> Result<()> {
    let stop = &cx.stop;
    for i in 0..out.rows() {
        let (sums, row) = (out.row(i), || (0..a.dims()[1]).map(|k| a.get(i, k)));
        if !add {
            sums.fill(C::ZERO);
        }
        if b.has_rows() {
            for (k, x) in row().enumerate() {
                stop.check()?;
                sums.iter_mut().zip(b.row(k)).for_each(|(sum, w)| *sum = sum.plus(x.times(*w)));
            }
        } else {
            for (j, sum) in sums.iter_mut().enumerate() {
                stop.check()?;
                let pairs = row().zip(b.transposed().row(j));
                *sum = pairs.fold(*sum, |sum, (x, w)| sum.plus(x.times(*w)));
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
fn as_left<C: ComputeType>(cx: &Context, format: Format, x: &CpuTensor) -> Result<CpuTensor> {
    let is_small = x.layout.numel() <= blocked::SMALL && contiguous_along(x, 1);
    let is_usable = is_small && x.dtype == C::DTYPE && format == Format::Floats;
    if is_usable { Ok(x.clone()) } else { as_rows::<C>(cx, x) }
}

/// `x` as [`gemm`] takes its right side.
pub fn as_right(cx: &Context, x: &CpuTensor) -> Result<CpuTensor> {
    if contiguous_along(x, 0) || contiguous_along(x, 1) { Ok(x.clone()) } else { copy::pack(cx, x) }
}

pub fn matmul(
    cx: &Context,
    [a, b]: [&CpuTensor; 2],
    precision: Precision,
    out: &Meta,
    epilogue: Epilogue,
) -> Result<CpuTensor> {
    let multiply = match b.dtype {
        _ if a.layout.numel() == 0 => return cx.zeros(out),
        DType::F32 => multiply::<f32>,
        DType::F16 => multiply::<f16>,
        DType::BF16 => multiply::<bf16>,
        DType::F64 => multiply::<f64>,
        _ => {
            let b = elementwise::cast(cx, b, DType::I64)?;
            return multiply::<i64>(cx, [a, &b], precision, out, epilogue);
        }
    };
    multiply(cx, [a, b], precision, out, epilogue)
}

fn multiply<W: Factor>(
    cx: &Context,
    [a, b]: [&CpuTensor; 2],
    precision: Precision,
    out: &Meta,
    epilogue: Epilogue,
) -> Result<CpuTensor> {
    let (mut batch, depth) = (&out.shape[..out.shape.len() - 2], a.dims()[a.dims().len() - 1]);
    let (mut m, n) = (out.shape[batch.len()], out.shape[batch.len() + 1]);
    // One right side for the whole batch makes it one matmul with more rows.
    let merged;
    let mut a = a;
    if b.layout.numel() == depth * n && !batch.is_empty() {
        (batch, m) = (&[], out.shape.numel() / n);
        merged = copy::reshape(cx, a, &[m, depth])?;
        a = &merged;
    }
    let format = Format::choose(cx.isa, [a.dtype, b.dtype], precision, [m, depth, n]);
    let (a, b) = (as_left::<W::Compute>(cx, format, a)?, as_right(cx, b)?);
    let origins = |x: &CpuTensor| match batch {
        [] => Layout::of(x.layout.offset, []),
        _ => x.layout.only(0..x.dims().len() - 2).expand(batch),
    };
    let (a_origins, b_origins) = (origins(&a), origins(&b));

    let mut buffer = cx.buffer(out.shape.numel(), W::Compute::DTYPE)?;
    // A packed matmul does some eight multiplications in the time of a streamed one.
    let work = out.shape.numel().saturating_mul(depth) / if m > THIN { 8 } else { 1 };
    let shares = cx.threads_for(work).div_ceil(batch.iter().product());
    let tile = tile_size(format, m, Matrix::<W>::of(&b, b.layout.offset), shares);
    let tiles = Tiles::new(buffer.as_mut::<W::Compute>(), [m, n], tile);
    cx.tasks(tiles.len(), work, &|_| {
        let Some(mut tile) = tiles.next() else { return Ok(()) };
        let [rows, columns] = [tile.out.rows(), tile.out.columns()];
        let a = Matrix::of(&a, a_origins.offset_of(tile.matrix)).rows(tile.row, rows);
        let b = Matrix::<W>::of(&b, b_origins.offset_of(tile.matrix)).columns(tile.column, columns);
        gemm(cx, format, a, b, &mut tile.out)?;
        epilogue.apply(cx, (tile.matrix * m + tile.row) * n + tile.column, &mut tile.out)
    })?;
    Ok(CpuTensor::new(buffer, &out.shape, W::Compute::DTYPE))
}

/// How many of `count` columns of `bytes` each make one task that streams them from memory. A
/// stream takes a while to reach its speed, so the shares are few, and equal for the threads.
fn streamed_share(count: usize, bytes: usize, threads: usize) -> usize {
    let shares = (count * bytes).div_ceil(384 << 10).max(1).next_multiple_of(threads);
    count.div_ceil(shares).next_multiple_of(thin::COLUMNS)
}

/// The rows and columns of one task, for a matmul that `threads` threads share.
fn tile_size<W: Pod>(format: Format, m: usize, b: Matrix<W>, threads: usize) -> [usize; 2] {
    let [depth, n] = b.dims();
    match b.transposed().has_rows() {
        _ if m > THIN => task_size(format, [m, n], threads, PANEL / 2),
        true => [m, streamed_share(n, depth * size_of::<W>(), threads)],
        // Long pieces of each row, which stream from memory.
        false => [m, n.div_ceil(threads).next_multiple_of(64).min(4096)],
    }
}

#[cfg(test)]
mod tests;
