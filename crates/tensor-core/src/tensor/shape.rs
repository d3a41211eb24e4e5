//! Ops that change a tensor's shape. Most are views, and copy nothing.

use std::borrow::Borrow;

use tensor_ir::{Dims, MAX_INPUTS, Op};

use crate::{Dim, DimList, Error, Result, Scalar, Tensor};

impl Tensor {
    /// The same elements in another shape. One size may be `-1`, which stands for what is left.
    pub fn reshape(&self, shape: impl DimList) -> Result<Self> {
        let sizes = shape.signed_list();
        let known = sizes
            .iter()
            .filter(|size| **size >= 0)
            .fold(1usize, |n, size| n.saturating_mul(*size as usize));
        let mut left = self.numel().checked_div(known).filter(|left| left * known == self.numel());
        let size =
            |&size: &isize| if size == -1 { left.take() } else { usize::try_from(size).ok() };
        match sizes.iter().map(size).collect::<Option<Dims>>() {
            Some(dims) => self.view_as(dims),
            None => Err(self.misuse(
                "reshape",
                format_args!("{sizes:?} cannot hold {} elements", self.numel()),
            )),
        }
    }

    pub(crate) fn view_as(&self, dims: Dims) -> Result<Self> {
        if *dims == *self.shape() {
            Ok(self.clone())
        } else {
            self.apply(Op::Reshape { dims }, &[])
        }
    }

    /// Joins the dimensions from `start` to `end`, both included.
    pub fn flatten(&self, start: impl Dim, end: impl Dim) -> Result<Self> {
        let (start, end, shape) =
            (self.dim("flatten", start)?, self.dim("flatten", end)?, self.shape());
        if start > end {
            return Err(
                self.misuse("flatten", format_args!("dimension {start} is after dimension {end}"))
            );
        }
        let joined = shape[start..=end].iter().product();
        self.view_as(
            shape[..start].iter().chain([&joined]).chain(&shape[end + 1..]).copied().collect(),
        )
    }

    /// Removes `dim` if its size is 1.
    pub fn squeeze(&self, dim: impl Dim) -> Result<Self> {
        let (dim, mut dims) = (self.dim("squeeze", dim)?, Dims::from(self.shape()));
        if dims[dim] == 1 {
            dims.remove(dim);
        }
        self.view_as(dims)
    }

    /// Adds a dimension of size 1, which becomes dimension `dim`.
    pub fn unsqueeze(&self, dim: impl Dim) -> Result<Self> {
        let mut dims = Dims::from(self.shape());
        dims.insert(self.dim_among("unsqueeze", dim, self.rank() + 1)?, 1);
        self.view_as(dims)
    }

    /// Reorders the dimensions: the result's dimension `i` is `order[i]`.
    pub fn permute(&self, order: impl DimList) -> Result<Self> {
        let order = order
            .signed_list()
            .into_iter()
            .map(|dim| self.dim("permute", dim))
            .collect::<Result<_>>()?;
        self.apply(Op::Permute { order }, &[])
    }

    /// Swaps two dimensions.
    pub fn transpose(&self, a: impl Dim, b: impl Dim) -> Result<Self> {
        let mut order: Dims = (0..self.rank()).collect();
        order.swap(self.dim("transpose", a)?, self.dim("transpose", b)?);
        self.apply(Op::Permute { order }, &[])
    }

    /// PyTorch's `mT`, and not its `t`: swaps the last two dimensions, at any rank from 2.
    pub fn t(&self) -> Result<Self> {
        self.transpose(-2, -1)
    }

    /// Unlike PyTorch's, it takes no `-1`: give every size. A view that is broadcast to `shape`.
    pub fn expand(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        self.apply(Op::Expand { dims: shape.as_ref().into() }, &[])
    }

    /// Unlike PyTorch's, it also copies a row-major view of a larger tensor. The same values,
    /// row-major in memory of their own. A small view of a large tensor keeps all of it alive; this
    /// lets it go.
    pub fn contiguous(&self) -> Result<Self> {
        self.apply(Op::Contiguous, &[])
    }

    /// Joins `tensors` along `dim`.
    pub fn cat(tensors: &[impl Borrow<Self>], dim: impl Dim) -> Result<Self> {
        let all: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        let (first, rest) =
            all.split_first().ok_or_else(|| Error::invalid("cat: no tensor is given"))?;
        let dim = first.dim("cat", dim)?;
        if all.len() <= MAX_INPUTS {
            return first.apply(Op::Concat { dim }, rest);
        }
        let groups =
            all.chunks(MAX_INPUTS).map(|group| group[0].apply(Op::Concat { dim }, &group[1..]));
        Self::cat(&groups.collect::<Result<Vec<Self>>>()?, dim)
    }

    /// Joins `tensors`, all of one shape, along a new dimension `dim`.
    pub fn stack(tensors: &[impl Borrow<Self>], dim: impl Dim) -> Result<Self> {
        let raised = tensors.iter().map(|tensor| tensor.borrow().unsqueeze(dim));
        raised
            .collect::<Result<Vec<_>>>()
            .and_then(|raised| Self::cat(&raised, dim))
            .map_err(|e| e.context("stack"))
    }

    /// PyTorch's `split_with_sizes`: cuts along `dim` into views of `sizes`, which must add up to
    /// its size. [`chunk`](Self::chunk) makes equal ones.
    pub fn split(&self, sizes: &[usize], dim: impl Dim) -> Result<Vec<Self>> {
        let dim = self.dim("split", dim)?;
        if sizes.iter().try_fold(0usize, |sum, size| sum.checked_add(*size))
            != Some(self.shape()[dim])
        {
            return Err(
                self.misuse("split", format_args!("{sizes:?} do not add up to dimension {dim}"))
            );
        }
        let piece = |start: &mut usize, &size: &usize| {
            *start += size;
            Some(self.narrow(dim, *start - size, size))
        };
        sizes.iter().scan(0, piece).collect()
    }

    /// Unlike PyTorch's `pad`, which begins with the last dimension, this takes the dimensions in
    /// their order. It grows the last `padding.len()` of them by `(before, after)` of `value`, so
    /// PyTorch's `(left, right, top, bottom)` is `[(top, bottom), (left, right)]`.
    pub fn pad(&self, padding: &[(usize, usize)], value: impl Into<Scalar>) -> Result<Self> {
        let untouched = self.rank().checked_sub(padding.len());
        let untouched = untouched
            .ok_or_else(|| self.misuse("pad", format_args!("{padding:?} has too many pairs")))?;
        let (before, after) =
            std::iter::repeat_n((0, 0), untouched).chain(padding.iter().copied()).unzip();
        self.apply(Op::Pad { before, after, value: value.into() }, &[])
    }
}
