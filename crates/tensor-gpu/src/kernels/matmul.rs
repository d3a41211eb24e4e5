//! Matmuls: cuts each into pieces that lie in one buffer, sum exactly and run in bounded time, and
//! picks a routine for each piece. Sums of floats are never below `f32`.

pub mod experts;
pub mod registers;
pub mod routines;

use tensor_ir::{
    BinaryOp, DType, Dims, Layout, Meta, Op, Precision, Quantization, ReduceOp, Result,
};

use super::{copy, elementwise, quantized, reduce};
use crate::context::Context;
use crate::cube::dtype::widened;
use crate::view::View;

/// Up to this many rows, a matmul is bound by reading its right side once.
pub const THIN: usize = 16;
/// A longer inner dimension is summed in parts, whose sums are then added.
const LONGEST: usize = 1 << 15;
/// The shortest and the longest of those parts.
const PARTS: [usize; 2] = [1 << 7, 1 << 12];
/// Up to this many sums of parts are all kept, and added in one reduction.
const MOST_PARTIAL_SUMS: usize = 1 << 22;
/// Rows and columns are cut at multiples of this, so that the pieces stay aligned.
const CUT: usize = 128;

/// `a` times `b`, as `[..., m, k]` and `[..., k, n]`.
#[derive(Clone)]
pub struct Product {
    pub a: View,
    /// With a `format`, each column is the bytes of its blocks.
    pub b: View,
    pub format: Option<Quantization>,
    pub precision: Precision,
}

pub fn is_matmul(op: &Op) -> bool {
    matches!(op, Op::Matmul { .. } | Op::QuantizedMatmul { .. })
}

pub fn is_thin(out: &Meta) -> bool {
    widened(out.dtype) == DType::F32 && out.shape.iter().rev().skip(1).product::<usize>() <= THIN
}

impl Product {
    /// That of an op for which [`is_matmul`] holds.
    pub fn of(op: &Op, a: &View, b: &View) -> Self {
        let plain =
            Self { a: a.clone(), b: b.clone(), format: None, precision: Precision::Highest };
        match op {
            Op::Matmul { precision } => Self { precision: *precision, ..plain },
            Op::QuantizedMatmul { format } => {
                Self { b: b.transposed(), format: Some(*format), ..plain }
            }
            _ => plain,
        }
    }

    /// The dimension of the rows. That of the columns follows it.
    fn rows(&self) -> usize {
        self.a.dims().len() - 2
    }

    /// The number of matrices, `m`, `n` and `k`.
    pub fn sizes(&self) -> [usize; 4] {
        let rows = self.rows();
        let dims = self.a.dims();
        [dims[..rows].iter().product(), dims[rows], self.b.dims()[rows + 1], dims[rows + 1]]
    }

    /// In multiply-adds.
    pub fn work(&self) -> u64 {
        self.sizes().into_iter().fold(1, |work, size| work.saturating_mul(size as u64))
    }

    /// The product that gives a range along `dim` of the result.
    fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        let cut =
            |x: &View, applies: bool| if applies { x.narrow(dim, start, len) } else { x.clone() };
        Self { a: cut(&self.a, dim <= self.rows()), b: cut(&self.b, dim != self.rows()), ..*self }
    }

    /// The product over a range of the inner dimension, which is whole blocks.
    fn narrow_inner(&self, start: usize, len: usize) -> Self {
        let stored = |count: usize| {
            self.format.map_or(count, |format| count / format.block_len() * format.block_bytes())
        };
        let rows = self.rows();
        Self {
            a: self.a.narrow(rows + 1, start, len),
            b: self.b.narrow(rows, stored(start), stored(len)),
            ..*self
        }
    }
}

/// The product plus at most two `addends`, which are broadcast. Each sum is rounded as its own op's.
pub fn matmul(
    cx: &mut Context,
    mut product: Product,
    addends: &[View],
    out: &Meta,
) -> Result<View> {
    let result = cx.allocate(&out.shape, out.dtype)?;
    if let Some(format) = product.format.filter(|_| product.b.numel() > 0) {
        product.a = quantized::with_quads(cx, &product.a)?;
        product.b = quantized::with_rows(cx, &product.b.transposed(), format)?.transposed();
    }
    let (&n, leading) = out.shape.split_last().unwrap_or((&1, &[]));
    let m = leading.iter().product();
    let k = product.a.dims()[product.a.dims().len() - 1];
    let mut addends = Vec::from_iter(addends.iter().map(|addend| addend.expand(&out.shape)));
    let b_rank = product.b.dims().len();
    let is_shared =
        product.b.layout.axes().take(b_rank - 2).all(|(size, stride)| size == 1 || stride == 0);
    let batch = &leading[..leading.len().saturating_sub(1)];
    let expanded = |x: &View| {
        let matrix = &x.dims()[x.dims().len().saturating_sub(2)..];
        x.expand(&Dims::from_iter(batch.iter().chain(matrix).copied()))
    };
    product.a = expanded(&product.a);

    let mut target = result.clone();
    if k == 0 {
        elementwise::fill(cx, &result, 0.into())?;
        return add_all(cx, &addends, &result).map(|()| result);
    } else if is_shared && (m <= THIN || product.format.is_some() || !repeats_rows(&product.a)) {
        // The batch has one right side, so it is more rows, and that side is read once.
        product.a = copy::reshape(cx, &product.a, &[m, k])?;
        product.b = product.b.with(product.b.layout.only(b_rank - 2..b_rank));
        target = result.with(Layout::packed(&[m, n]));
        addends = addends
            .iter()
            .map(|addend| copy::reshape(cx, addend, &[m, n]))
            .collect::<Result<_>>()?;
    } else {
        product.b = expanded(&product.b);
    }
    multiply(cx, &product, &addends, &target).map(|()| result)
}

/// Whether it is broadcast along its batch, so that a copy of it could be much larger than it is.
fn repeats_rows(x: &View) -> bool {
    x.layout.axes().rev().skip(2).any(|(size, stride)| size > 1 && stride == 0)
}

fn add_all(cx: &mut Context, addends: &[View], out: &View) -> Result<()> {
    addends
        .iter()
        .try_for_each(|addend| elementwise::binary_into(cx, BinaryOp::Add, [out, addend], out))
}

/// Writes a product and its `addends` over `out`. All have the same batch dimensions, and `k` is not 0.
pub fn multiply(cx: &mut Context, product: &Product, addends: &[View], out: &View) -> Result<()> {
    let rows = product.rows();
    let [_, m, n, k] = product.sizes();
    let piece = |cx: &mut Context, dim, start, len| {
        let addends = Vec::from_iter(addends.iter().map(|addend| addend.narrow(dim, start, len)));
        multiply(cx, &product.narrow(dim, start, len), &addends, &out.narrow(dim, start, len))
    };
    // A weight that is past the buffer limit is cut one way or the other.
    if product.b.place().is_err() {
        return match product.b.pieces(rows + 1) {
            Ok(pieces) => pieces
                .iter()
                .try_for_each(|(start, it)| piece(cx, rows + 1, *start, it.dims()[rows + 1])),
            Err(_) => {
                let starts =
                    Vec::from_iter(product.b.pieces(rows)?.iter().map(|(start, _)| *start));
                sum_parts(cx, product, &starts, out).and_then(|()| add_all(cx, addends, out))
            }
        };
    } else if k > LONGEST {
        let least = PARTS[0].max(product.format.map_or(1, Quantization::block_len));
        let part = (product.work() as usize / MOST_PARTIAL_SUMS).max(least).next_multiple_of(least);
        if rows + 3 <= tensor_ir::MAX_RANK && part <= PARTS[1] {
            sum_parts_at_once(cx, product, part, out)?;
        } else {
            sum_parts(cx, product, &[0, (k / 2).next_multiple_of(PARTS[1])], out)?;
        }
        return add_all(cx, addends, out);
    } else if m <= THIN || widened(out.dtype) != DType::F32 {
        return registers::multiply(cx, product, addends, out);
    }

    let features = &cx.gpu.features;
    let gain = if routines::tensor_core_dtype(features, product).is_some() {
        features.tensor_core_gain()
    } else {
        1
    };
    if product.work() / gain > features.quantum() {
        let longer = if m >= n { rows } else { rows + 1 };
        let (dim, unit) =
            (0..rows).find(|dim| out.dims()[*dim] > 1).map_or((longer, CUT), |dim| (dim, 1));
        let size = out.dims()[dim];
        let half = (size / 2).next_multiple_of(unit);
        if half < size {
            return piece(cx, dim, 0, half).and_then(|()| piece(cx, dim, half, size - half));
        }
    }
    routines::multiply(cx, product, out)?;
    add_all(cx, addends, out)
}

/// Adds up the products over the ranges of the inner dimension that begin at `starts`.
fn sum_parts(cx: &mut Context, product: &Product, starts: &[usize], out: &View) -> Result<()> {
    let [.., k] = product.sizes();
    let total = cx.allocate(out.dims(), widened(out.dtype))?;
    let next = cx.allocate(out.dims(), total.dtype)?;
    for (index, start) in starts.iter().enumerate() {
        let end = starts.get(index + 1).unwrap_or(&k);
        multiply(
            cx,
            &product.narrow_inner(*start, end - start),
            &[],
            if index == 0 { &total } else { &next },
        )?;
        if index > 0 {
            elementwise::binary_into(
                cx,
                BinaryOp::Add,
                [&total, &next],
                if *end == k { out } else { &total },
            )?;
        }
    }
    Ok(())
}

/// For a small result: the parts of the inner dimension are a batch, which fills the device.
fn sum_parts_at_once(cx: &mut Context, product: &Product, part: usize, out: &View) -> Result<()> {
    let [.., k] = product.sizes();
    let rows = product.rows();
    let parts = (k - 1) / part;
    let repeated = |x: &View, dim: usize| {
        let apart = x.dims()[dim] * x.layout.strides()[dim];
        x.with(Layout::of(x.layout.offset, [(parts, apart)].into_iter().chain(x.layout.axes())))
    };
    let first = product.narrow_inner(0, part);
    let whole =
        Product { a: repeated(&first.a, rows + 1), b: repeated(&first.b, rows), ..*product };
    let dims = Dims::from_iter([parts + 1].into_iter().chain(out.dims().iter().copied()));
    let sums = cx.allocate(&dims, widened(out.dtype))?;
    multiply(cx, &whole, &[], &sums.narrow(0, 0, parts))?;
    let last = sums.narrow(0, parts, 1);
    let rest = product.narrow_inner(parts * part, k - parts * part);
    multiply(cx, &rest, &[], &last.with(last.layout.only(1..dims.len())))?;
    let total = reduce::reduce(cx, ReduceOp::Sum, &sums, 1, &Meta::new(out.dims(), out.dtype)?)?;
    copy::assign(cx, out, &total)
}
