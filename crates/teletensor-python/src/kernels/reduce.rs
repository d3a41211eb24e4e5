//! Reductions, running sums, sorting and softmax.

use teletensor::{DType, Result, Tensor};
use tensor_ir::{Dims, Op, ReduceOp};

use super::{Table, output, outputs, take};
use crate::argument::{Argument, wrap_dim};
use crate::error::{Outcome, require};
use crate::promotion::widened;
use crate::view::View;

const NONE: &Argument = &Argument::None;

#[rustfmt::skip]
pub const KERNELS: Table = &[
    ("sum", |a| Axes::all(a)?.total(ReduceOp::Sum, &a[1])),
    ("sum.dim_IntList", |a| Axes::given(a)?.total(ReduceOp::Sum, &a[3])),
    ("mean", |a| Axes::all(a)?.total(ReduceOp::Mean, &a[1])),
    ("mean.dim", |a| Axes::given(a)?.total(ReduceOp::Mean, &a[3])),
    ("prod", |a| Axes::all(a)?.total(ReduceOp::Prod, &a[1])),
    ("prod.dim_int", |a| Axes::given(a)?.total(ReduceOp::Prod, &a[3])),
    ("max", |a| Axes::all(a)?.extreme(ReduceOp::Max)),
    ("min", |a| Axes::all(a)?.extreme(ReduceOp::Min)),
    ("amax", |a| Axes::given(a)?.extreme(ReduceOp::Max)),
    ("amin", |a| Axes::given(a)?.extreme(ReduceOp::Min)),
    ("any", |a| Axes::all(a)?.truth(ReduceOp::Any)),
    ("all", |a| Axes::all(a)?.truth(ReduceOp::All)),
    ("any.dim any.dims", |a| Axes::exactly(a)?.truth(ReduceOp::Any)),
    ("all.dim all.dims", |a| Axes::exactly(a)?.truth(ReduceOp::All)),
    ("var.correction", |a| spread(a, false, false)),
    ("std.correction", |a| spread(a, true, false)),
    ("var_mean.correction", |a| spread(a, false, true)),
    ("std_mean.correction", |a| spread(a, true, true)),
    ("linalg_vector_norm", vector_norm),
    ("argmax", |a| output(a[0].view()?, place_of(a, true)?)),
    ("argmin", |a| output(a[0].view()?, place_of(a, false)?)),
    ("max.dim", |a| extreme_with_place(a, true)),
    ("min.dim", |a| extreme_with_place(a, false)),
    ("cumsum cumsum_", cumsum),
    ("sort", |a| sort(&a[0], None, &a[1], &a[2])),
    ("sort.stable", |a| sort(&a[0], None, &a[2], &a[3])),
    ("topk", |a| sort(&a[0], Some(a[1].size()?), &a[2], &a[3])),
    ("_softmax", |a| softmax(a, |x, dim| x.softmax(dim))),
    ("_log_softmax", |a| softmax(a, |x, dim| x.log_softmax(dim))),
    ("_softmax_backward_data", |a| softmax_backward(a, |g, y, dim| g.sub(&g.mul(y)?.sum_dim(dim, true)?)?.mul(y))),
    ("_log_softmax_backward_data", |a| softmax_backward(a, |g, y, dim| g.sub(&y.exp()?.mul(&g.sum_dim(dim, true)?)?))),
];

/// The dimensions of `x` that a reduction folds.
struct Axes<'a> {
    x: &'a View,
    mask: u8,
    keepdim: bool,
}

impl<'a> Axes<'a> {
    /// No dimensions, or an empty list of them, are all.
    fn new(x: &'a Argument, dims: &Argument, keepdim: bool) -> Outcome<Self> {
        let x = x.view()?;
        let all = ((1u16 << x.rank()) - 1) as u8;
        let mut mask = 0;
        for dim in dims.optional(Argument::ints)?.unwrap_or_default() {
            let bit = 1 << wrap_dim(*dim, x.rank())?;
            require(mask & bit == 0)?;
            mask |= bit;
        }
        Ok(Self { x, mask: if mask == 0 { all } else { mask & all }, keepdim })
    }

    fn all(arguments: &'a [Argument]) -> Outcome<Self> {
        Self::new(&arguments[0], NONE, false)
    }

    fn given(arguments: &'a [Argument]) -> Outcome<Self> {
        Self::new(&arguments[0], &arguments[1], arguments[2].flag()?)
    }

    /// An empty list is no dimension.
    fn exactly(arguments: &'a [Argument]) -> Outcome<Self> {
        let axes = Self::given(arguments)?;
        let is_empty = arguments[1].ints().is_ok_and(<[_]>::is_empty);
        Ok(if is_empty { Self { mask: 0, ..axes } } else { axes })
    }

    fn count(&self) -> usize {
        let sizes = self.x.dims().iter().enumerate();
        sizes.filter(|(dim, _)| self.mask >> dim & 1 == 1).map(|(_, size)| size).product()
    }

    fn fold(&self, op: ReduceOp, x: &Tensor) -> Result<Tensor> {
        x.apply(Op::Reduce { op, dims: self.mask, keepdim: self.keepdim }, &[])
    }

    fn total(&self, op: ReduceOp, dtype: &Argument) -> Outcome<Argument> {
        let x = self.x.tensor()?;
        let total = match dtype.optional(Argument::dtype)? {
            Some(dtype) => self.fold(op, &x.to_dtype(dtype)?)?.to_dtype(dtype)?,
            None => self.fold(op, &x)?,
        };
        output(self.x, total)
    }

    fn extreme(&self, op: ReduceOp) -> Outcome<Argument> {
        output(self.x, self.fold(op, &self.x.tensor()?)?)
    }

    fn truth(&self, op: ReduceOp) -> Outcome<Argument> {
        let truth = self.fold(op, &self.x.tensor()?.to_dtype(DType::Bool)?)?;
        output(self.x, if self.x.dtype == DType::U8 { truth.to_dtype(DType::U8)? } else { truth })
    }
}

/// The variance or its root, and perhaps the mean.
fn spread(arguments: &[Argument], is_root: bool, with_mean: bool) -> Outcome<Argument> {
    let [x, dims, correction, keepdim] = take(arguments)?;
    let axes = Axes::new(x, dims, keepdim.flag()?)?;
    let x = axes.x.tensor()?.upcast()?;
    let mean = Axes { keepdim: true, ..axes }.fold(ReduceOp::Mean, &x)?;
    let count = axes.count() as f64;
    let freedom = (count - correction.optional(Argument::float)?.unwrap_or(1.0)).max(0.0);
    let variance = axes.fold(ReduceOp::Mean, &x.sub(&mean)?.square()?)?.mul(count / freedom)?;
    let spread = if is_root { variance.sqrt()? } else { variance }.to_dtype(axes.x.dtype)?;
    if !with_mean {
        return output(axes.x, spread);
    }
    let mean = mean.reshape(spread.shape())?.to_dtype(axes.x.dtype)?;
    outputs(axes.x, [spread, mean])
}

fn vector_norm(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, order, dims, keepdim, dtype] = take(arguments)?;
    let axes = Axes::new(x, dims, keepdim.flag()?)?;
    let dtype = dtype.optional(Argument::dtype)?.unwrap_or(axes.x.dtype);
    let order = order.float()?;
    let is_float = axes.x.dtype.is_float() && dtype.is_float();
    require(is_float && dtype.size() >= axes.x.dtype.size() && (order >= 0.0 || axes.count() > 0))?;
    let x = axes.x.tensor()?.to_dtype(widened(dtype))?;
    let sum = |terms: Tensor| axes.fold(ReduceOp::Sum, &terms);
    let norm = match order {
        2.0 => sum(x.square()?)?.sqrt()?,
        1.0 => sum(x.abs()?)?,
        0.0 => sum(x.ne(0)?)?,
        f64::INFINITY => axes.fold(ReduceOp::Max, &x.abs()?)?,
        f64::NEG_INFINITY => axes.fold(ReduceOp::Min, &x.abs()?)?,
        _ => sum(x.abs()?.pow(order)?)?.pow(1.0 / order)?,
    };
    output(axes.x, norm.to_dtype(dtype)?)
}

/// The tensor with at least one dimension, so that it has one to work along.
pub fn lifted(x: &View) -> Result<Tensor> {
    if x.rank() == 0 { x.reshaped(&[1]) } else { x.tensor() }
}

/// Undoes [`lifted`] of `x`.
pub fn lowered(x: &View, value: Tensor) -> Result<Tensor> {
    if x.rank() == 0 { value.reshape(x.dims()) } else { Ok(value) }
}

fn place_of(arguments: &[Argument], is_max: bool) -> Outcome<Tensor> {
    let [x, dim, keepdim] = take(arguments)?;
    let x = x.view()?;
    let keepdim = keepdim.flag()?;
    let find = |mut x: Tensor, dim: usize, keepdim| {
        if x.dtype() == DType::Bool {
            x = x.to_dtype(DType::U8)?;
        }
        if is_max { x.argmax(dim, keepdim) } else { x.argmin(dim, keepdim) }
    };
    if let Some(dim) = dim.optional(|dim| dim.dim(x.rank()))? {
        return Ok(lowered(x, find(lifted(x)?, dim, keepdim)?)?);
    }
    let place = find(x.reshaped(&[x.numel()])?, 0, false)?;
    Ok(if keepdim { place.reshape(&Dims::from_elem(1, x.rank())[..])? } else { place })
}

fn extreme_with_place(arguments: &[Argument], is_max: bool) -> Outcome<Argument> {
    let axes = Axes::given(arguments)?;
    let values =
        axes.fold(if is_max { ReduceOp::Max } else { ReduceOp::Min }, &axes.x.tensor()?)?;
    outputs(axes.x, [values, place_of(arguments, is_max)?])
}

fn cumsum(arguments: &[Argument]) -> Outcome<Argument> {
    let [x, dim, dtype] = take(arguments)?;
    let x = x.view()?;
    let dim = dim.dim(x.rank())?;
    let sums = match dtype.optional(Argument::dtype)? {
        Some(dtype) => lifted(x)?.to_dtype(dtype)?.cumsum(dim)?.to_dtype(dtype)?,
        None => lifted(x)?.cumsum(dim)?,
    };
    output(x, lowered(x, sums)?)
}

fn sort(
    x: &Argument,
    k: Option<usize>,
    dim: &Argument,
    descending: &Argument,
) -> Outcome<Argument> {
    let x = x.view()?;
    let dim = dim.dim(x.rank())?;
    let value = lifted(x)?;
    let (values, places) = value.topk(k.unwrap_or(value.shape()[dim]), dim, descending.flag()?)?;
    outputs(x, [lowered(x, values)?, lowered(x, places)?])
}

fn softmax(
    arguments: &[Argument],
    function: fn(&Tensor, usize) -> Result<Tensor>,
) -> Outcome<Argument> {
    let [x, dim, half_to_float] = take(arguments)?;
    let x = x.view()?;
    let value = if half_to_float.flag()? { lifted(x)?.upcast()? } else { lifted(x)? };
    output(x, lowered(x, function(&value, dim.dim(x.rank())?)?)?)
}

fn softmax_backward(
    arguments: &[Argument],
    function: fn(&Tensor, &Tensor, usize) -> Result<Tensor>,
) -> Outcome<Argument> {
    let [gradient, y, dim, dtype] = take(arguments)?;
    let y = y.view()?;
    let gradient = lifted(gradient.view()?)?.upcast()?;
    let found = function(&gradient, &lifted(y)?.upcast()?, dim.dim(y.rank())?)?;
    output(y, lowered(y, found.to_dtype(dtype.dtype()?)?)?)
}
