//! Finding and counting elements. Where the data decides a size, that is a count, a read and a fill.

use tensor_ir::{DTypeSet, Meta, Op};
use tensor_router::wait;

use super::Decomposed;
use crate::{DType, Error, ErrorKind, Pending, Result, Tensor};

/// What [`Tensor::unique`] finds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct values, rising.
    pub values: Tensor,
    /// For each element of the input, its `i64` place in `values`.
    pub inverse: Tensor,
    /// How often each of `values` occurs, as `i64`.
    pub counts: Tensor,
}

impl Tensor {
    /// The coordinates of the elements that are not zero, in row-major order, as `[count, rank]` of
    /// `i64`. It waits to read their count, which [`nonzero_static`](Self::nonzero_static) does not.
    pub fn nonzero(&self) -> Result<Self> {
        let mask = self.as_mask()?;
        mask.nonzero_static(as_size(&wait(mask.count_true()?, "use nonzero_async")?)?)
    }

    /// As [`nonzero`](Self::nonzero), without blocking.
    pub async fn nonzero_async(&self) -> Result<Self> {
        let mask = self.as_mask()?;
        mask.nonzero_static(as_size(&mask.count_true()?.await?)?)
    }

    /// The first `size` rows of [`nonzero`](Self::nonzero), and rows of -1 if it has fewer.
    pub fn nonzero_static(&self, size: usize) -> Result<Self> {
        self.as_mask()?.apply(Op::Nonzero { count: size }, &[])
    }

    /// The distinct values among all elements, with no gradient. As in PyTorch, each NaN is one of
    /// its own. It waits to read their count.
    pub fn unique(&self) -> Result<Unique> {
        let runs = Runs::of(self)?;
        let count = wait(runs.is_start.count_true()?, "use unique_async")?;
        runs.unique(as_size(&count)?, self.shape())
    }

    /// As [`unique`](Self::unique), without blocking.
    pub async fn unique_async(&self) -> Result<Unique> {
        let runs = Runs::of(self)?;
        let count = runs.is_start.count_true()?.await?;
        runs.unique(as_size(&count)?, self.shape())
    }

    /// Unlike PyTorch's, it keeps the dtype of `weights`. It counts how often each number from 0
    /// occurs among these integers, in at least `min_length` bins of `i64`. With `weights`, a bin
    /// has the sum of theirs. It waits to read the largest number; [`index_add`](Self::index_add)
    /// fills known bins without.
    pub fn bincount(&self, weights: Option<&Self>, min_length: usize) -> Result<Self> {
        if self.rank() != 1 || !DTypeSet::INT.contains(self.dtype()) {
            return Err(self.misuse("bincount", "it counts integers in one dimension"));
        }
        let index = self.to_dtype(DType::I64)?;
        let mut len = min_length;
        if self.numel() > 0 {
            let ends = Self::stack(&[index.min()?, index.max()?], 0)?;
            let ends = wait(ends.to_vec_async::<i64>(), "use index_add on zeros")?;
            if ends[0] < 0 {
                return Err(self.misuse("bincount", format_args!("{} is negative", ends[0])));
            }
            len = len.max(as_size(&ends[1..])?.saturating_add(1));
        }
        let weights = match weights {
            Some(weights) => weights.clone(),
            None => index.constant(1, self.shape())?,
        };
        let bins = Self::zeros([len], weights.dtype(), &self.device())
            .and_then(|mut bins| bins.index_add_(0, &index, &weights).map(|()| bins));
        bins.map_err(|cause| cause.context("bincount"))
    }

    /// For each of `values`, the `i64` place in this sorted row before which it would be inserted:
    /// before its equals, or after them if `right`. NaN is largest, as in [`sort`](Self::sort). If
    /// this tensor has several rows, `values` has a row for each.
    pub fn searchsorted(&self, values: &Self, right: bool) -> Result<Self> {
        self.detach().apply(Op::SearchSorted { right }, &[&values.detach()])
    }

    fn as_mask(&self) -> Result<Self> {
        if self.dtype() == DType::Bool { Ok(self.clone()) } else { self.ne(0) }
    }

    fn count_true(&self) -> Result<Pending<Vec<i64>>> {
        Ok(self.sum()?.to_vec_async())
    }
}

fn as_size(read: &[i64]) -> Result<usize> {
    let wrong = |_| Error::new(ErrorKind::Internal, format!("the device has counted {}", read[0]));
    usize::try_from(read[0]).map_err(wrong)
}

/// A tensor's elements in order, as runs of equal ones.
struct Runs {
    sorted: Tensor,
    order: Tensor,
    is_start: Tensor,
}

impl Runs {
    fn of(x: &Tensor) -> Result<Self> {
        let (sorted, order) = x.detach().reshape([x.numel()])?.sort(0, false)?;
        let first = x.numel().min(1);
        let differs = sorted.slice(0, first..)?.ne(&sorted.slice(0, ..x.numel() - first)?)?;
        Ok(Self { sorted, order, is_start: differs.pad(&[(first, 0)], true)? })
    }

    fn unique(self, count: usize, shape: &[usize]) -> Result<Unique> {
        let starts = self.is_start.nonzero_static(count)?.squeeze(1)?;
        let ends = starts.pad(&[(0, 1)], self.sorted.numel())?.slice(0, 1..)?;
        let mut inverse = self.order.zeros_like()?;
        inverse.scatter_(0, &self.order, &self.is_start.cumsum(0)?.sub(1)?)?;
        Ok(Unique {
            values: self.sorted.gather(0, &starts)?,
            inverse: inverse.reshape(shape)?,
            counts: ends.sub(&starts)?,
        })
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], out: &Meta) -> Decomposed {
    Ok(Some(vec![match *op {
        Op::Nonzero { count } => nonzero(&inputs[0], count, out)?,
        Op::SearchSorted { right } => search(&inputs[0], &inputs[1], right)?,
        _ => return Ok(None),
    }]))
}

/// True element `i` lies where the running count first exceeds `i`.
fn nonzero(x: &Tensor, count: usize, out: &Meta) -> Result<Tensor> {
    if x.numel() == 0 {
        return Tensor::full(&*out.shape, -1, DType::I64, &x.device());
    }
    let mut places = x.reshape([x.numel()])?.cumsum(0)?.searchsorted(&x.iota(count)?, true)?;
    let is_missing = places.eq(x.numel())?.unsqueeze(1)?;
    let mut columns = Vec::new();
    for &size in x.shape()[1..].iter().rev() {
        columns.push(places.remainder(size)?);
        places = places.floor_divide(size)?;
    }
    columns.push(places);
    columns.reverse();
    Tensor::stack(&columns, 1)?.masked_fill(&is_missing, -1)
}

/// A binary search that decides one bit of each place at a time, from the highest. The CPU's kernel
/// probes the same elements, so both agree even on a row that is not sorted.
fn search(sorted: &Tensor, values: &Tensor, right: bool) -> Result<Tensor> {
    let len = sorted.size(-1)?;
    let rows = if sorted.rank() == 1 { values.reshape([values.numel()])? } else { values.clone() };
    let is_nan = rows.dtype().is_float().then(|| rows.isnan()).transpose()?;
    let mut places = Tensor::zeros(rows.shape(), DType::I64, &rows.device())?;
    for bit in (0..usize::BITS - len.leading_zeros()).rev() {
        let next = places.add(1i64 << bit)?.minimum(len)?;
        let probed = sorted.gather(-1, &next.sub(1)?)?;
        let mut is_before = if right { probed.le(&rows)? } else { probed.lt(&rows)? };
        if let Some(is_nan) = &is_nan {
            let nan_is_after =
                if right { is_nan.clone() } else { is_nan.logical_and(&probed.eq(&probed)?)? };
            is_before = is_before.logical_or(&nan_is_after)?;
        }
        places = is_before.where_cond(&next, &places)?;
    }
    places.reshape(values.shape())
}
