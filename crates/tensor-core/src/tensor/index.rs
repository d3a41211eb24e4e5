//! Reading and replacing parts of a tensor.

use std::ops::{Bound, RangeBounds};

use tensor_ir::{Dims, Op, ScatterOp};

use crate::dim::resolve;
use crate::{DType, Dim, Result, Tensor};

impl Tensor {
    /// A view of `len` elements along `dim`, from `start`.
    pub fn narrow(&self, dim: impl Dim, start: usize, len: usize) -> Result<Self> {
        self.apply(Op::Slice { dim: self.dim("narrow", dim)?, start, len, step: 1 }, &[])
    }

    /// Unlike a slice in PyTorch, a range that passes the end is an error, and is not cut short. A
    /// view of `range` along `dim`.
    pub fn slice(&self, dim: impl Dim, range: impl RangeBounds<usize>) -> Result<Self> {
        self.slice_step(dim, range, 1)
    }

    /// A view of every `step`th element of `range` along `dim`.
    pub fn slice_step(
        &self,
        dim: impl Dim,
        range: impl RangeBounds<usize>,
        step: usize,
    ) -> Result<Self> {
        let dim = self.dim("slice", dim)?;
        let size = self.shape()[dim];
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => size,
        };
        if start > end || end > size {
            return Err(self.misuse(
                "slice",
                format_args!("{start}..{end} is outside dimension {dim}, of size {size}"),
            ));
        }
        self.apply(Op::Slice { dim, start, len: (end - start).div_ceil(step.max(1)), step }, &[])
    }

    /// The slice at `index` along `dim`, without that dimension. A negative index counts from the end.
    pub fn select(&self, dim: impl Dim, index: impl Dim) -> Result<Self> {
        let (dim, index) = (self.dim("select", dim)?, index.signed());
        let outside =
            || self.misuse("select", format_args!("index {index} is outside dimension {dim}"));
        self.narrow(dim, resolve(index, self.shape()[dim]).ok_or_else(outside)?, 1)?.squeeze(dim)
    }

    /// The elements along `dim` in reverse.
    pub fn flip(&self, dim: impl Dim) -> Result<Self> {
        /// A longer dimension is flipped as blocks of this size, so that no index is large.
        const BLOCK: usize = 1 << 22;
        let dim = self.dim("flip", dim)?;
        let size = self.shape()[dim];
        let reversed =
            |len: usize| Self::arange(len as i64 - 1, -1, -1, DType::I32, &self.device());
        if size <= BLOCK {
            return self.index_select(dim, &reversed(size)?);
        }
        let rest = size % BLOCK;
        let head = self.narrow(dim, 0, size - rest)?;
        let outer = self.shape()[..dim].iter().product();
        let inner = self.shape()[dim + 1..].iter().product();
        let blocks = [outer, size / BLOCK, BLOCK, inner];
        let within = reversed(BLOCK)?.unsqueeze(1)?.expand(blocks)?;
        let flipped = head.reshape(blocks)?.flip(1)?.gather(2, &within)?.reshape(head.shape())?;
        Self::cat(&[self.narrow(dim, size - rest, rest)?.flip(dim)?, flipped], dim)
    }

    /// This tensor with `source` written over it, from `starts`: one index for each dimension.
    pub fn slice_assign(&self, starts: impl AsRef<[usize]>, source: &Self) -> Result<Self> {
        self.apply(Op::SliceAssign { starts: Dims::from(starts.as_ref()) }, &[source])
    }

    /// [`slice_assign`](Self::slice_assign) in place: without a copy, unless the tensor is shared.
    pub fn slice_assign_(&mut self, starts: impl AsRef<[usize]>, source: &Self) -> Result<()> {
        self.update(Op::SliceAssign { starts: Dims::from(starts.as_ref()) }, &[source])
    }

    /// Writes `source` in place along `dim`, from the index that the one-element tensor `position`
    /// holds. A step that appends to a cache is then the same ops each time.
    pub fn slice_assign_at_(
        &mut self,
        dim: impl Dim,
        position: &Self,
        source: &Self,
    ) -> Result<()> {
        self.update(
            Op::SliceAssignAt { dim: self.dim("slice_assign_at", dim)? },
            &[source, position],
        )
    }

    /// The elements that `index` names along `dim`, in `index`'s shape. For rank 2 and `dim` 1,
    /// `out[i][j]` is `self[i][index[i][j]]`. An index out of range poisons the result.
    pub fn gather(&self, dim: impl Dim, index: &Self) -> Result<Self> {
        self.apply(Op::Gather { dim: self.dim("gather", dim)? }, &[index])
    }

    /// Unlike PyTorch's, `source` has exactly the shape of `index`. This tensor with each element
    /// of `source` added where [`gather`](Self::gather) would read it.
    pub fn scatter_add(&self, dim: impl Dim, index: &Self, source: &Self) -> Result<Self> {
        self.apply(
            Op::Scatter { op: ScatterOp::Add, dim: self.dim("scatter_add", dim)? },
            &[index, source],
        )
    }

    /// [`scatter_add`](Self::scatter_add) in place: without a copy, unless the tensor is shared.
    pub fn scatter_add_(&mut self, dim: impl Dim, index: &Self, source: &Self) -> Result<()> {
        self.update(
            Op::Scatter { op: ScatterOp::Add, dim: self.dim("scatter_add", dim)? },
            &[index, source],
        )
    }

    /// Unlike PyTorch's, `index` may have any rank. The whole slices along `dim` that `index`
    /// names. The dimensions of `index` take the place of `dim`, so with `dim` 0 this looks up
    /// embeddings.
    pub fn index_select(&self, dim: impl Dim, index: &Self) -> Result<Self> {
        self.apply(Op::IndexSelect { dim: self.dim("index_select", dim)? }, &[index])
    }
}
