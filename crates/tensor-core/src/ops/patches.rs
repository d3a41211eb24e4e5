//! The patches that a convolution's kernel covers: im2col, and col2im which adds them back.

use tensor_ir::{ConvParams, Dims, Shape};

use super::ConvOptions;
use crate::{Result, Tensor};

impl Tensor {
    /// PyTorch's `nn.functional.unfold`, and not its `Tensor.unfold`: the patches of
    /// `[..., channels, height, width]` that a convolution with a kernel of this size reads, as
    /// `[..., channels * kernel height * kernel width, patches]`. Groups make no difference.
    #[doc(alias = "unfold")]
    pub fn im2col(&self, kernel: [usize; 2], options: ConvOptions<2>) -> Result<Self> {
        let [ref batch @ .., _, height, width] = *self.shape() else {
            return Err(self.misuse("im2col", "it is not [..., channels, height, width]"));
        };
        let channels = batch.len();
        let patches = Patches::new(&options.params(0..2, self), [height, width], kernel, self)
            .map_err(|why| self.misuse("im2col", why))?;
        patches.gather(&self.flatten(-2, -1)?, channels + 1)?.flatten(channels, channels + 1)
    }

    /// PyTorch's `nn.functional.fold`: images of `size`, in which each element of the patches is
    /// added where [`im2col`](Self::im2col) would read it.
    #[doc(alias = "fold")]
    pub fn col2im(
        &self,
        size: [usize; 2],
        kernel: [usize; 2],
        options: ConvOptions<2>,
    ) -> Result<Self> {
        let patches = Patches::new(&options.params(0..2, self), size, kernel, self)
            .map_err(|why| self.misuse("col2im", why))?;
        let taps = patches.taps();
        let places = patches.places();
        match self.shape() {
            [batch @ .., rows, columns] if rows.is_multiple_of(taps) && *columns == places => {
                let planes = [batch, &[rows / taps]].concat();
                let wide =
                    self.clone().upcast()?.reshape([planes.iter().product(), taps, places])?;
                let images = patches.scatter(&wide, 1)?.reshape([&planes[..], &size].concat())?;
                images.to_dtype(self.dtype())
            }
            _ => {
                Err(self
                    .misuse("col2im", format_args!("it is not [..., channels * {taps}, {places}]")))
            }
        }
    }
}

/// The last two of `values`, with `missing` before them if they are fewer.
pub fn last_two(values: &[usize], missing: usize) -> [usize; 2] {
    match *values {
        [.., height, width] => [height, width],
        [width] => [missing, width],
        [] => [missing; 2],
    }
}

/// Which element of a flattened image each tap of a kernel reads, at each of its places.
pub struct Patches {
    /// `[taps, places]`. All of the padding is one element after the image, so a wide padding
    /// takes no memory.
    index: Tensor,
    /// The elements of the image.
    len: usize,
}

impl Patches {
    /// The patches of an image of `size`, on the device of `x`.
    pub fn new(
        params: &ConvParams,
        size: [usize; 2],
        kernel: [usize; 2],
        x: &Tensor,
    ) -> Result<Self> {
        let len = Shape::new(&size)?.numel();
        let places = params.output_size(size, kernel)?;
        // Refused before anything is queued.
        Shape::new(&[kernel, places].concat())?;
        let offsets = |axis: usize, step: usize| {
            let taps = x.iota(kernel[axis])?.mul(params.dilation[axis])?.unsqueeze(1)?;
            let origins = x.iota(places[axis])?.mul(params.stride[axis])?;
            let at = taps.add(&origins)?.sub(params.padding[axis])?;
            at.mul(step)?.masked_fill(&at.lt(0)?.logical_or(&at.ge(size[axis])?)?, len)
        };
        let rows = offsets(0, size[1])?.reshape([kernel[0], 1, places[0], 1])?;
        let columns = offsets(1, 1)?.reshape([kernel[1], 1, places[1]])?;
        let index = rows.add(&columns)?.minimum(len)?.flatten(2, 3)?.flatten(0, 1)?;
        Ok(Self { index, len })
    }

    pub fn taps(&self) -> usize {
        self.index.shape()[0]
    }

    pub fn places(&self) -> usize {
        self.index.shape()[1]
    }

    /// `x` with `[taps, places]` in the place of the image, which is dimension `dim`.
    pub fn gather(&self, x: &Tensor, dim: usize) -> Result<Tensor> {
        let mut padding = vec![(0, 0); x.rank()];
        padding[dim].1 = 1;
        x.pad(&padding, 0)?.index_select(dim, &self.index)
    }

    /// The transpose of [`gather`](Self::gather): what falls on one element is added up.
    pub fn scatter(&self, patches: &Tensor, dim: usize) -> Result<Tensor> {
        let mut shape = Dims::from_slice(patches.shape());
        shape.remove(dim);
        shape[dim] = self.len + 1;
        let mut sums = Tensor::zeros(&shape, patches.dtype(), &patches.device())?;
        sums.index_add_(dim, &self.index, patches)?;
        sums.narrow(dim, 0, self.len)
    }
}
