//! Reductions, running sums and sorting.

use tensor_ir::{ArgReduceOp, Op, ReduceOp};

use crate::{Dim, DimList, Result, Tensor};

macro_rules! reductions {
    ($($all:ident, $some:ident => $op:ident, $what:literal;)*) => {$(
        #[doc = concat!($what, ", over all elements.")]
        pub fn $all(&self) -> Result<Self> {
            let dims = ((1u16 << self.rank()) - 1) as u8;
            self.apply(Op::Reduce { op: ReduceOp::$op, dims, keepdim: false }, &[])
        }

        #[doc = concat!($what, ", over `dims`. With `keepdim` they stay, with size 1.")]
        /// Unlike in PyTorch, an empty list reduces nothing.
        pub fn $some(&self, dims: impl DimList, keepdim: bool) -> Result<Self> {
            let dims = self.dim_mask(stringify!($some), &dims.signed_list())?;
            self.apply(Op::Reduce { op: ReduceOp::$op, dims, keepdim }, &[])
        }
    )*};
}

impl Tensor {
    reductions! {
        sum, sum_dim => Sum, "The sum (`i64` for integers and `bool`)";
        mean, mean_dim => Mean, "The mean";
        prod, prod_dim => Prod, "The product (`i64` for integers and `bool`)";
        max, max_dim => Max, "PyTorch's `amax`, with no indices: the largest value, or NaN if there is one";
        min, min_dim => Min, "PyTorch's `amin`, with no indices: the smallest value, or NaN if there is one";
        any, any_dim => Any, "Unlike PyTorch's, it takes only `bool`: whether any is true";
        all, all_dim => All, "Unlike PyTorch's, it takes only `bool`: whether all are true";
    }

    /// The variance over `dims`, with the sum of squares divided by the count less `correction`.
    pub fn var_dim(&self, dims: impl DimList, correction: usize, keepdim: bool) -> Result<Self> {
        let dims = dims.signed_list();
        let mask = self.dim_mask("var_dim", &dims)?;
        let count: usize = (0..self.rank())
            .filter(|dim| mask >> dim & 1 == 1)
            .map(|dim| self.shape()[dim])
            .product();
        let x = self.clone().upcast()?;
        let squares = x.sub(&x.mean_dim(&dims[..], true)?)?.square()?;
        squares
            .mean_dim(&dims[..], keepdim)?
            .mul(count as f64 / count.saturating_sub(correction) as f64)?
            .to_dtype(self.dtype())
    }

    /// The `i64` index of the first largest element along `dim`. NaN counts as largest.
    pub fn argmax(&self, dim: impl Dim, keepdim: bool) -> Result<Self> {
        self.apply(
            Op::ArgReduce { op: ArgReduceOp::Max, dim: self.dim("argmax", dim)?, keepdim },
            &[],
        )
    }

    /// The `i64` index of the first smallest element along `dim`. NaN counts as smallest.
    pub fn argmin(&self, dim: impl Dim, keepdim: bool) -> Result<Self> {
        self.apply(
            Op::ArgReduce { op: ArgReduceOp::Min, dim: self.dim("argmin", dim)?, keepdim },
            &[],
        )
    }

    /// The running sums along `dim` (`i64` for integers and `bool`).
    pub fn cumsum(&self, dim: impl Dim) -> Result<Self> {
        self.apply(Op::Cumsum { dim: self.dim("cumsum", dim)? }, &[])
    }

    /// The values sorted along `dim`, and their `i64` indices. The sort is stable; NaN is largest.
    pub fn sort(&self, dim: impl Dim, descending: bool) -> Result<(Self, Self)> {
        let dim = self.dim("sort", dim)?;
        self.topk(self.shape()[dim], dim, descending)
    }

    /// The first `k` of [`sort`](Self::sort): the `largest` values, or else the smallest.
    pub fn topk(&self, k: usize, dim: impl Dim, largest: bool) -> Result<(Self, Self)> {
        let op = Op::Sort { dim: self.dim("topk", dim)?, descending: largest, k };
        self.apply_n(op, &[]).map(|[values, indices]| (values, indices))
    }

    fn dim_mask(&self, op: &str, dims: &[isize]) -> Result<u8> {
        dims.iter().try_fold(0, |mask, &dim| match 1 << self.dim(op, dim)? {
            bit if mask & bit == 0 => Ok(mask | bit),
            _ => Err(self.misuse(op, format_args!("dimension {dim} is given twice"))),
        })
    }
}
