//! Composites that repeat, cut or reorder elements.

use tensor_ir::{Dims, Shape};

use crate::{Dim, DimList, Result, Tensor};

impl Tensor {
    /// `counts[i]` copies of the whole along each dimension `i`. More counts than dimensions add
    /// dimensions in front.
    pub fn repeat(&self, counts: impl AsRef<[usize]>) -> Result<Self> {
        let counts = counts.as_ref();
        let Some(added) = counts.len().checked_sub(self.rank()) else {
            let why = format_args!("{counts:?} has too few counts; give one for each dimension");
            return Err(self.misuse("repeat", why));
        };
        let dims = std::iter::repeat_n(1, added).chain(self.shape().iter().copied()).collect();
        let mut repeated = self.view_as(dims).map_err(|e| e.context("repeat"))?;
        for (dim, &count) in counts.iter().enumerate().rev() {
            repeated = repeated.repeat_blocks("repeat", dim, dim, count)?;
        }
        Ok(repeated)
    }

    /// As [`repeat`](Self::repeat), but fewer counts than dimensions are those of the last ones.
    pub fn tile(&self, counts: impl AsRef<[usize]>) -> Result<Self> {
        let counts = counts.as_ref();
        self.repeat([&vec![1; self.rank().saturating_sub(counts.len())], counts].concat())
    }

    /// Each slice along `dim`, `count` times in a row.
    pub fn repeat_interleave(&self, count: usize, dim: impl Dim) -> Result<Self> {
        let dim = self.dim("repeat_interleave", dim)?;
        self.repeat_blocks("repeat_interleave", dim, dim + 1, count)
    }

    /// Grows `dim` by repeating each block that the dimensions from `first` on make up.
    fn repeat_blocks(&self, op: &str, dim: usize, first: usize, count: usize) -> Result<Self> {
        if count == 1 {
            return Ok(self.clone());
        }
        let mut dims = Dims::from(self.shape());
        dims[dim] = dims[dim].saturating_mul(count);
        Shape::new(&dims).map_err(|e| self.misuse(op, e))?;
        let blocks = self.shape()[..first].iter().product();
        let block = self.shape()[first..].iter().product();
        self.reshape([blocks, 1, block])?.expand([blocks, count, block])?.view_as(dims)
    }

    /// Cuts along `dim` into views of `size / chunks` slices, rounded up. The last may be shorter,
    /// and there may be fewer than `chunks`.
    pub fn chunk(&self, chunks: usize, dim: impl Dim) -> Result<Vec<Self>> {
        let dim = self.dim("chunk", dim)?;
        if chunks == 0 {
            return Err(self.misuse("chunk", "there must be at least one chunk"));
        }
        let size = self.shape()[dim];
        let len = size.div_ceil(chunks);
        let count = if size == 0 { chunks } else { size.div_ceil(len) };
        (0..count).map(|index| self.narrow(dim, index * len, len.min(size - index * len))).collect()
    }

    /// The slices along `dim`, each without that dimension.
    pub fn unbind(&self, dim: impl Dim) -> Result<Vec<Self>> {
        let dim = self.dim("unbind", dim)?;
        let whole = self.detach();
        let slices = (0..self.shape()[dim]).map(|index| whole.select(dim, index));
        // With a gradient each, every slice would be padded to the size of the whole.
        let backward = move |gradients: Vec<Self>| Ok(vec![Some(Self::stack(&gradients, dim)?)]);
        Ok(Self::with_gradient(slices.collect::<Result<_>>()?, &[self], backward))
    }

    /// Moves each slice `shift` places on along `dim`. Those that pass an end come in at the other.
    pub fn roll(&self, shift: isize, dim: impl Dim) -> Result<Self> {
        let dim = self.dim("roll", dim)?;
        let size = self.shape()[dim];
        let cut = size - (shift as i64).rem_euclid(size.max(1) as i64) as usize;
        Self::cat(&[self.slice(dim, cut..)?, self.slice(dim, ..cut)?], dim)
    }

    /// A view in which dimension `source` is at `destination`, and the others keep their order.
    pub fn movedim(&self, source: impl Dim, destination: impl Dim) -> Result<Self> {
        let source = self.dim("movedim", source)?;
        let mut order: Dims = (0..self.rank()).filter(|dim| *dim != source).collect();
        order.insert(self.dim("movedim", destination)?, source);
        self.permute(&order[..])
    }

    /// Splits `dim` into dimensions of `sizes`. One may be `-1`, which stands for what is left.
    pub fn unflatten(&self, dim: impl Dim, sizes: impl DimList) -> Result<Self> {
        let dim = self.dim("unflatten", dim)?;
        let mut shape = self.shape().signed_list();
        shape.remove(dim);
        shape.insert_many(dim, sizes.signed_list());
        self.reshape(&shape[..]).map_err(|e| e.context("unflatten"))
    }

    /// Takes `[..., channels * factor², height, width]` to
    /// `[..., channels, height * factor, width * factor]`.
    pub fn pixel_shuffle(&self, factor: usize) -> Result<Self> {
        let area = factor.saturating_mul(factor);
        match *self.shape() {
            [ref batch @ .., channels, height, width]
                if area > 0 && channels.is_multiple_of(area) =>
            {
                let images = batch.iter().product::<usize>() * (channels / area);
                let grown =
                    [channels / area, height.saturating_mul(factor), width.saturating_mul(factor)];
                self.reshape([images, factor, factor, height, width])?
                    .permute([0, 3, 1, 4, 2])?
                    .reshape([batch, &grown].concat())
            }
            _ => Err(self.misuse(
                "pixel_shuffle",
                format_args!("it is not [..., channels * {factor}², height, width]"),
            )),
        }
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    pub fn pixel_unshuffle(&self, factor: usize) -> Result<Self> {
        let divides = |size: usize| size > 0 && size.is_multiple_of(factor);
        match *self.shape() {
            [ref batch @ .., channels, height, width] if divides(height) && divides(width) => {
                let images = batch.iter().product::<usize>() * channels;
                let shrunk = [channels * factor * factor, height / factor, width / factor];
                self.reshape([images, height / factor, factor, width / factor, factor])?
                    .permute([0, 2, 4, 1, 3])?
                    .reshape([batch, &shrunk].concat())
            }
            _ => Err(self.misuse(
                "pixel_unshuffle",
                format_args!("it is not [..., channels, height * {factor}, width * {factor}]"),
            )),
        }
    }
}
