//! Indexing by several tensors and by masks, as NumPy's advanced indexing.

use tensor_ir::{DTypeSet, Dims, RangeSubject};

use crate::{DType, Dim, Result, Tensor};

/// Several index tensors as one, into a tensor whose indexed dimensions are joined.
struct Lookup {
    /// The order of dimensions in which the indexed ones are neighbours.
    order: Dims,
    /// The tensor in that order, with those joined as `dim`.
    joined: Tensor,
    dim: usize,
    index: Tensor,
}

impl Tensor {
    /// The elements that `indices` name, as `x[i, :, j]` in NumPy and PyTorch.
    ///
    /// Each entry is for the next dimension, and `None` takes all of it. The index tensors are
    /// broadcast together, and their shape takes the place of their dimensions, or comes first if
    /// those are not neighbours. A negative index counts from the end, and one out of range poisons
    /// the result. A `bool` mask stands for the columns of its [`nonzero`](Self::nonzero), and so
    /// waits for a read.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// # use tensor_core::{Device, Tensor};
    /// let device = Device::cpu();
    /// let x = Tensor::from_vec(vec![1f32, 2., 3., 4., 5., 6.], [2, 3], &device)?;
    /// let at = Tensor::from_vec(vec![0i64, -1], [2], &device)?;
    /// assert_eq!(x.index(&[&at, &at])?.to_vec::<f32>()?, [1., 6.]);
    /// assert_eq!(x.index(&[None, Some(&at)])?.to_vec::<f32>()?, [1., 3., 4., 6.]);
    /// # }
    /// # Ok::<(), tensor_core::Error>(())
    /// ```
    pub fn index<'a>(&self, indices: &[impl Into<Option<&'a Self>> + Copy]) -> Result<Self> {
        let Lookup { joined, dim, index, .. } = self.lookup("index", indices)?;
        joined.index_select(dim, &index)
    }

    /// Unlike in PyTorch, a value that another overwrites has no gradient. It is this tensor with
    /// `values` broadcast and written where [`index`](Self::index) would read them. With
    /// `accumulate` they are added; without, the last for one place stays.
    pub fn index_put<'a>(
        &self,
        indices: &[impl Into<Option<&'a Self>> + Copy],
        values: &Self,
        accumulate: bool,
    ) -> Result<Self> {
        let Lookup { order, joined, dim, index } = self.lookup("index_put", indices)?;
        let selected = joined.selected("index_put", dim, &index)?.shape;
        let ones = values.shape().iter().take_while(|size| **size == 1).count();
        let source = values.reshape(&values.shape()[ones..])?.expand(&*selected);
        let written = source.and_then(|source| {
            if accumulate {
                joined.index_add(dim, &index, &source)
            } else {
                joined.index_copy(dim, &index, &source)
            }
        });
        let shape: Dims = order.iter().map(|dim| self.shape()[*dim]).collect();
        let mut back: Dims = (0..order.len()).collect();
        back.sort_by_key(|at| order[*at]);
        written.map_err(|cause| cause.context("index_put"))?.reshape(&shape[..])?.permute(&back[..])
    }

    /// The elements where `mask` is true, in one dimension. The two are broadcast together. It
    /// waits for a read, as [`nonzero`](Self::nonzero) does.
    pub fn masked_select(&self, mask: &Self) -> Result<Self> {
        let (_, [flat, mask]) = self.flat_with_mask("masked_select", mask)?;
        flat.index_select(0, &mask.nonzero()?.squeeze(1)?)
    }

    /// This tensor with the elements of `source`, in row-major order, where `mask` is true. Too few
    /// of them poison the result. It needs no read.
    pub fn masked_scatter(&self, mask: &Self, source: &Self) -> Result<Self> {
        let (shape, [flat, mask]) = self.flat_with_mask("masked_scatter", mask)?;
        let count = source.numel();
        let places = mask.cumsum(0)?.sub(1)?.in_range(RangeSubject::Index, -1..count as i64)?;
        // What lies before the first true element reads the padding.
        let padded = source.reshape([count])?.pad(&[(1, 0)], 0)?;
        let written = mask.where_cond(&padded.gather(0, &places.add(1)?)?, &flat);
        written.map_err(|cause| cause.context("masked_scatter"))?.reshape(&shape[..])
    }

    /// As [`gather`](Self::gather), but this tensor and `index` are broadcast outside `dim`, and a
    /// negative index counts from the end.
    pub fn take_along_dim(&self, index: &Self, dim: impl Dim) -> Result<Self> {
        let dim = self.dim("take_along_dim", dim)?;
        let agree = |at: usize| {
            let sizes = [self.shape()[at], index.shape()[at]];
            at == dim || sizes[0] == sizes[1] || sizes.contains(&1)
        };
        if index.rank() != self.rank() || !(0..self.rank()).all(agree) {
            let why = format_args!("{} does not broadcast outside dimension {dim}", index.0.meta());
            return Err(self.misuse("take_along_dim", why));
        }
        let widened = |own: &Self, other: &Self| {
            let size = |at: usize| match own.shape()[at] {
                1 if at != dim => other.shape()[at],
                size => size,
            };
            own.expand(Dims::from_iter((0..own.rank()).map(size)))
        };
        let index = index.wrapped(self.shape()[dim]).map_err(|e| e.context("take_along_dim"))?;
        widened(self, &index)?.gather(dim, &widened(&index, self)?)
    }

    /// These indices into `size` elements as `i64`, with the negative ones counted from the end.
    pub(super) fn wrapped(&self, size: usize) -> Result<Self> {
        let index = self.in_range(RangeSubject::Index, -(size as i64)..size as i64)?;
        index.lt(0)?.where_cond(&index.add(size)?, &index)
    }

    /// The shape that this tensor and `mask` broadcast to, and all of each in one dimension.
    fn flat_with_mask(&self, doing: &str, mask: &Self) -> Result<(Dims, [Self; 2])> {
        if mask.dtype() != DType::Bool {
            let why = format_args!("the mask is {}; make it bool with mask.ne(0)", mask.dtype());
            return Err(self.misuse(doing, why));
        }
        let shape = self.0.meta().shape.broadcast(mask.shape());
        let shape = shape.map_err(|cause| self.misuse(doing, cause))?;
        let flat = |x: &Self| x.expand(&*shape)?.reshape([shape.numel()]);
        Ok((Dims::from_slice(&shape), [flat(self)?, flat(mask)?]))
    }

    fn lookup<'a>(
        &self,
        doing: &str,
        indices: &[impl Into<Option<&'a Self>> + Copy],
    ) -> Result<Lookup> {
        let indexed = self.indexed_dims(doing, indices.iter().map(|entry| (*entry).into()))?;
        let [(first, index), rest @ ..] = &indexed[..] else {
            return Err(self.misuse(doing, "no index tensor is given"));
        };
        let mut index = index.wrapped(self.shape()[*first])?;
        for (dim, next) in rest {
            let size = self.shape()[*dim];
            let shape = index.0.meta().shape.broadcast(next.shape());
            shape.map_err(|cause| self.misuse(doing, format_args!("the indices {cause}")))?;
            index = index.mul(size)?.add(&next.wrapped(size)?)?;
        }

        let mut order: Dims = (0..self.rank()).collect();
        let mut dim = *first;
        if indexed[rest.len()].0 != first + rest.len() {
            order.sort_by_key(|at| indexed.iter().all(|(dim, _)| dim != at));
            dim = 0;
        }
        let joined = self.permute(&order[..])?.flatten(dim, dim + rest.len())?;
        Ok(Lookup { order, joined, dim, index })
    }

    /// Each dimension that has an index, with that. A mask gives one for each of its own.
    fn indexed_dims<'a>(
        &self,
        doing: &str,
        indices: impl Iterator<Item = Option<&'a Self>>,
    ) -> Result<Vec<(usize, Self)>> {
        let mut indexed = Vec::new();
        let mut dim = 0;
        for entry in indices {
            if dim == self.rank() {
                return Err(self.misuse(doing, "there are more indices than dimensions"));
            }
            match entry {
                None => dim += 1,
                Some(index) if DTypeSet::INDEX.contains(index.dtype()) => {
                    indexed.push((dim, index.clone()));
                    dim += 1;
                }
                Some(mask) if mask.dtype() == DType::Bool => {
                    if mask.rank() == 0 || !self.shape()[dim..].starts_with(mask.shape()) {
                        let mask = mask.0.meta();
                        let why = format_args!("the mask {mask} does not fit at dimension {dim}");
                        return Err(self.misuse(doing, why));
                    }
                    let coordinates = mask.nonzero()?;
                    for column in 0..mask.rank() {
                        indexed.push((dim, coordinates.select(1, column)?));
                        dim += 1;
                    }
                }
                Some(other) => {
                    let (dtype, allowed) = (other.dtype(), DTypeSet::INDEX);
                    let why = format_args!("an index is {dtype}, and must be {allowed} or bool");
                    return Err(self.misuse(doing, why));
                }
            }
        }
        Ok(indexed)
    }
}
