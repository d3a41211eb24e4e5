//! Sums, means and maxima of bags of embeddings.

use tensor_ir::RangeSubject;

use crate::{DType, Result, ScatterReduce, Tensor};

/// How [`Tensor::embedding_bag`] joins a bag's rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BagMode {
    /// Their sum.
    Sum,
    /// Their mean.
    #[default]
    Mean,
    /// The largest of each column.
    Max,
}

/// The bags of [`Tensor::embedding_bag`]. By default each row of indices is one, and gives its mean.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EmbeddingBagOptions<'a> {
    mode: BagMode,
    offsets: Option<&'a Tensor>,
    per_sample_weights: Option<&'a Tensor>,
    padding_idx: Option<usize>,
}

impl<'a> EmbeddingBagOptions<'a> {
    /// How a bag's rows are joined.
    pub fn mode(self, mode: BagMode) -> Self {
        Self { mode, ..self }
    }

    /// The indices have one dimension, and each bag begins at its offset. Offsets that do not begin
    /// with 0, that fall, or that pass the end poison the result.
    pub fn offsets(self, offsets: &'a Tensor) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// A factor for each index, by which its row is multiplied first.
    pub fn per_sample_weights(self, weights: &'a Tensor) -> Self {
        Self { per_sample_weights: Some(weights), ..self }
    }

    /// An index that is left out of every bag.
    pub fn padding_idx(self, index: usize) -> Self {
        Self { padding_idx: Some(index), ..self }
    }
}

impl Tensor {
    /// Unlike PyTorch's, it takes the table first. Looks up `indices` in this `[embeddings, size]`
    /// table and joins the rows of each bag, to `[bags, size]`. An empty bag gives zeros.
    pub fn embedding_bag(&self, indices: &Self, options: EmbeddingBagOptions) -> Result<Self> {
        if self.rank() != 2 || !self.dtype().is_float() {
            return Err(self.misuse("embedding_bag", "the table must be a matrix of floats"));
        }
        joined(self, indices, options).map_err(|cause| cause.context("embedding_bag"))
    }
}

fn joined(table: &Tensor, indices: &Tensor, options: EmbeddingBagOptions) -> Result<Tensor> {
    let (mut bags, count) = bags_of(indices, options.offsets)?;
    let flat = indices.reshape([indices.numel()])?;
    if let Some(padding) = options.padding_idx {
        // It goes to a spare bag after the last.
        bags = bags.masked_fill(&flat.eq(padding)?, count)?;
    }
    let mut rows = table.index_select(0, &flat)?.upcast()?;
    if let Some(weights) = options.per_sample_weights {
        if weights.shape() != indices.shape() {
            let why =
                format_args!("the weights must have the indices' shape, {:?}", indices.shape());
            return Err(weights.misuse("per_sample_weights", why));
        }
        rows = rows.mul(&weights.reshape([flat.numel(), 1])?.upcast()?)?;
    }

    let mut joined = Tensor::zeros([count + 1, table.size(1)?], rows.dtype(), &table.device())?;
    if options.mode == BagMode::Max {
        let index = bags.unsqueeze(1)?.expand(rows.shape())?;
        if rows.requires_grad() {
            rows = rows
                .masked_fill(&later_maxima(&rows.detach(), &index, &joined)?, f64::NEG_INFINITY)?;
        }
        joined = joined.scatter_reduce(0, &index, &rows, ScatterReduce::Amax, false)?;
    } else {
        joined.index_add_(0, &bags, &rows)?;
    }
    if options.mode == BagMode::Mean {
        let mut sizes = Tensor::zeros([count + 1], DType::I64, &table.device())?;
        sizes.index_add_(0, &bags, &bags.constant(1, bags.shape())?)?;
        joined = joined.div(&sizes.maximum(1)?.to_dtype(rows.dtype())?.unsqueeze(1)?)?;
    }
    joined.narrow(0, 0, count)?.to_dtype(table.dtype())
}

/// Where an element equals its bag's maximum, and an earlier one does too. All of the gradient goes
/// to the first.
fn later_maxima(rows: &Tensor, bags: &Tensor, zeros: &Tensor) -> Result<Tensor> {
    let of_bag = |values: &Tensor, reduce| {
        let zeros = zeros.to_dtype(values.dtype())?;
        zeros.scatter_reduce(0, bags, values, reduce, false)?.gather(0, bags)
    };
    let is_maximum = rows.eq(&of_bag(rows, ScatterReduce::Amax)?)?;
    let len = rows.size(0)?;
    let places = rows.iota(len)?.unsqueeze(1)?.masked_fill(&is_maximum.logical_not()?, len)?;
    places.gt(&of_bag(&places, ScatterReduce::Amin)?)?.logical_and(&is_maximum)
}

/// The bag of each index, and how many bags there are.
fn bags_of(indices: &Tensor, offsets: Option<&Tensor>) -> Result<(Tensor, usize)> {
    let len = indices.numel();
    match (indices.shape(), offsets) {
        (&[count, size], None) => Ok((indices.iota(len)?.floor_divide(size.max(1))?, count)),
        ([_], Some(offsets)) if offsets.rank() == 1 => {
            let count = offsets.numel();
            let starts = offsets.in_range(RangeSubject::Offsets, 0..len as i64 + 1)?;
            let edges = starts.pad(&[(0, 1)], len)?;
            let ends = edges.slice(0, 1..)?;
            let is_wrong = Tensor::cat(&[edges.slice(0, ..1)?.ne(0)?, ends.lt(&starts)?], 0)?;
            let checked = is_wrong.zero_unless_any(RangeSubject::Offsets)?;
            Ok((ends.searchsorted(&indices.iota(len)?, true)?.add(&checked)?, count))
        }
        _ => Err(indices.misuse("indices", "they must be [bags, size], or one row with offsets")),
    }
}
