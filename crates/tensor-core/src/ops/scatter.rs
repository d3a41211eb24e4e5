//! Writing elements and whole slices where an index says.

use tensor_ir::{Dims, Meta, Op, ScatterOp, infer};

use super::Decomposed;
use super::views::along;
use crate::autodiff::{Backward, Derivative, each_input, keeping, upcasting};
use crate::{DType, Dim, Result, Scalar, Tensor};

/// How [`Tensor::scatter_reduce`] joins the elements that meet in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduce {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean, rounded down for integers.
    Mean,
    /// The largest, or NaN if there is one.
    Amax,
    /// The smallest, or NaN if there is one.
    Amin,
}

impl Tensor {
    /// Unlike PyTorch's, `source` has exactly the shape of `index`, and of several elements for one
    /// place the last stays, and alone has a gradient. It is this tensor with each element of
    /// `source` written where [`gather`](Self::gather) would read it.
    ///
    /// For rank 2 and `dim` 1, `out[i][index[i][j]]` is `source[i][j]`. An index out of range
    /// poisons the result.
    pub fn scatter(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        let dim = self.dim("scatter", dim)?;
        self.apply(Op::Scatter { op: ScatterOp::Set, dim }, &[index, source])
    }

    /// [`scatter`](Self::scatter) in place: without a copy, unless the tensor is shared.
    pub fn scatter_(&mut self, dim: impl Dim, index: &Self, source: &Self) -> Result<()> {
        let dim = self.dim("scatter", dim)?;
        self.update(Op::Scatter { op: ScatterOp::Set, dim }, &[index, source])
    }

    /// As [`scatter`](Self::scatter), but all that meet in one place are joined by `reduce`. With
    /// `include_self`, the element that was there is one of them. Other places keep theirs.
    pub fn scatter_reduce(
        &self,
        dim: impl Dim,
        index: &Self,
        source: &Self,
        reduce: ScatterReduce,
        include_self: bool,
    ) -> Result<Self> {
        let dim = self.dim("scatter_reduce", dim)?;
        let (least, greatest) = bounds(self.dtype());
        let (op, identity) = match reduce {
            ScatterReduce::Sum | ScatterReduce::Mean => (ScatterOp::Add, 0.into()),
            ScatterReduce::Prod => (ScatterOp::Mul, 1.into()),
            ScatterReduce::Amax => (ScatterOp::Max, least),
            ScatterReduce::Amin => (ScatterOp::Min, greatest),
        };
        let op = Op::Scatter { op, dim };
        infer(&op, &[self.0.meta(), index.0.meta(), source.0.meta()])?;
        let start = if include_self {
            self.clone()
        } else {
            self.scatter(dim, index, &self.constant(identity, index.shape())?)?
        };
        if reduce != ScatterReduce::Mean {
            return start.apply(op, &[index, source]);
        }

        let mut counts = Self::full(self.shape(), include_self, DType::I64, &self.device())?;
        counts.scatter_add_(dim, index, &counts.constant(1, index.shape())?)?;
        let counts = counts.maximum(1)?;
        let means = if self.dtype().is_float() {
            let sums = start.upcast()?.apply(op, &[index, &source.clone().upcast()?])?;
            sums.div(&counts.to_dtype(sums.dtype())?)?
        } else {
            let sums =
                start.to_dtype(DType::I64)?.apply(op, &[index, &source.to_dtype(DType::I64)?])?;
            sums.floor_divide(&counts)?
        };
        means.to_dtype(self.dtype())
    }

    /// This tensor with the slices of `source` added where [`index_select`](Self::index_select)
    /// would read them. An index may repeat, and one out of range poisons the result.
    pub fn index_add(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        self.apply(Op::IndexAdd { dim: self.dim("index_add", dim)? }, &[index, source])
    }

    /// [`index_add`](Self::index_add) in place: without a copy, unless the tensor is shared.
    pub fn index_add_(&mut self, dim: impl Dim, index: &Self, source: &Self) -> Result<()> {
        let dim = self.dim("index_add", dim)?;
        let op = Op::IndexAdd { dim };
        if self.0.client().channel().info()?.capabilities().runs(op.spec(), self.dtype()) {
            return self.update(op, &[index, source]);
        }
        // A decomposition holds its inputs, and so would copy this one.
        infer(&op, &[self.0.meta(), index.0.meta(), source.0.meta()])?;
        let [index, source] = by_element(self, dim, index, source)?;
        self.scatter_add_(dim, &index, &source)
    }

    /// This tensor with the slices of `source` written where [`index_select`](Self::index_select)
    /// would read them. If an index repeats, its last slice stays.
    pub fn index_copy(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        let dim = self.dim("index_copy", dim)?;
        let selected = self.selected("index_copy", dim, index)?;
        if *source.0.meta() != selected {
            let why = format_args!("the source is {}, and must be {selected}", source.0.meta());
            return Err(self.misuse("index_copy", why));
        }
        let [index, source] = by_element(self, dim, index, source)?;
        self.scatter(dim, &index, &source)
    }

    /// This tensor with `value` in the slices along `dim` that `index` names. A negative index
    /// counts from the end.
    pub fn index_fill(
        &self,
        dim: impl Dim,
        index: &Self,
        value: impl Into<Scalar>,
    ) -> Result<Self> {
        let dim = self.dim("index_fill", dim)?;
        let selected = self.selected("index_fill", dim, index)?;
        let source = self.constant(value, &selected.shape)?;
        self.index_copy(dim, &index.wrapped(self.shape()[dim])?, &source)
    }

    /// The shape and dtype that `index_select` would give.
    pub(super) fn selected(&self, doing: &str, dim: usize, index: &Self) -> Result<Meta> {
        let op = Op::IndexSelect { dim };
        let checked = infer(&op, &[self.0.meta(), index.0.meta()]);
        checked.map(|checked| checked.outputs()[0]).map_err(|cause| cause.context(doing))
    }

    /// One `value` of this tensor's dtype and device, viewed as `shape`.
    pub(super) fn constant(&self, value: impl Into<Scalar>, shape: &[usize]) -> Result<Self> {
        Self::full([], value, self.dtype(), &self.device())?.expand(shape)
    }
}

/// The least and the greatest value of `dtype`.
fn bounds(dtype: DType) -> (Scalar, Scalar) {
    let unused_bits = 64 - 8 * dtype.size();
    match dtype {
        _ if dtype.is_float() => (f64::NEG_INFINITY.into(), f64::INFINITY.into()),
        DType::U8 => (0.into(), u8::MAX.into()),
        DType::U32 => (0.into(), u32::MAX.into()),
        _ => ((i64::MIN >> unused_bits).into(), (i64::MAX >> unused_bits).into()),
    }
}

/// The `index` and `source` of whole slices of `x`, as a scatter takes them.
fn by_element(x: &Tensor, dim: usize, index: &Tensor, source: &Tensor) -> Result<[Tensor; 2]> {
    let mut shape = Dims::from_slice(x.shape());
    shape[dim] = index.numel();
    Ok([along(index, dim, &shape)?, source.reshape(&shape[..])?])
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let Op::IndexAdd { dim } = *op else { return Ok(None) };
    let [index, source] = by_element(&inputs[0], dim, &inputs[1], &inputs[2])?;
    Ok(Some(vec![inputs[0].scatter_add(dim, &index, &source)?]))
}

pub fn gradient(op: &Op, inputs: &[&Tensor], y: &Tensor, _: &[Tensor]) -> Result<Option<Backward>> {
    match *op {
        Op::Scatter { op, dim } => each_input(inputs, |place| {
            Ok(derivative(op, dim, [inputs[0], inputs[1], inputs[2]], place == 0, y))
        }),
        Op::IndexAdd { dim } => each_input(inputs, |place| {
            let index = inputs[1];
            Ok(keeping!(index => |g| if place == 0 { Ok(g) } else { g.index_select(dim, &index) }))
        }),
        _ => return Ok(None),
    }
    .map(Some)
}

/// The derivative of a scatter `by_x`, or else by its source.
fn derivative(
    op: ScatterOp,
    dim: usize,
    [x, index, source]: [&Tensor; 3],
    by_x: bool,
    y: &Tensor,
) -> Derivative {
    match (op, by_x) {
        (ScatterOp::Add, true) => Box::new(Ok),
        (ScatterOp::Add, false) => keeping!(index => |g| g.gather(dim, &index)),
        (ScatterOp::Set, true) => keeping!(index => |g| {
            let mut g = g;
            g.scatter_(dim, &index, &g.constant(0, index.shape())?).map(|()| g)
        }),
        (ScatterOp::Set, false) => keeping!(index => |g| {
            let positions = along(&g.iota(index.shape()[dim])?, dim, index.shape())?;
            let mut last = Tensor::zeros(g.shape(), DType::I64, &g.device())?;
            last.scatter_(dim, &index, &positions)?;
            g.gather(dim, &index)?.masked_fill(&last.gather(dim, &index)?.ne(&positions)?, 0)
        }),
        (ScatterOp::Mul, true) => upcasting!(index, source => |g| {
            g.apply(Op::Scatter { op, dim }, &[&index, &source])
        }),
        // The product of the others, which is zero if any of them is.
        (ScatterOp::Mul, false) => upcasting!(x, index, source => |g| {
            let is_zero = source.eq(0)?;
            let factors = source.masked_fill(&is_zero, 1)?;
            let products = x.mul(&g)?.apply(Op::Scatter { op, dim }, &[&index, &factors])?;
            let own_zero = is_zero.to_dtype(g.dtype())?;
            let zeros = g.zeros_like()?.scatter_add(dim, &index, &own_zero)?.gather(dim, &index)?;
            products.gather(dim, &index)?.div(&factors)?.masked_fill(&zeros.gt(&own_zero)?, 0)
        }),
        // Equal extremes share the gradient.
        (ScatterOp::Max | ScatterOp::Min, _) => upcasting!(x, index, source, y => |g| {
            let kept = x.eq(&y)?.to_dtype(g.dtype())?;
            let taken = source.eq(&y.gather(dim, &index)?)?.to_dtype(g.dtype())?;
            let shares = g.div(&kept.scatter_add(dim, &index, &taken)?)?;
            if by_x { shares * kept } else { shares.gather(dim, &index)? * taken }
        }),
    }
}
