//! Convolution and pooling. The 1-D forms are the 2-D ones on an image of one row.

use smallvec::SmallVec;
use tensor_ir::{Op, PoolOp, Window};

use crate::{Result, Tensor};

/// The geometry of a convolution over `N` dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions<const N: usize> {
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
    groups: usize,
}

impl<const N: usize> Default for ConvOptions<N> {
    fn default() -> Self {
        Self { stride: [1; N], padding: [0; N], dilation: [1; N], groups: 1 }
    }
}

impl<const N: usize> ConvOptions<N> {
    /// How far the kernel moves. The default is 1.
    pub fn stride(self, stride: [usize; N]) -> Self {
        Self { stride, ..self }
    }

    /// The zeros at both ends. The default is none.
    pub fn padding(self, padding: [usize; N]) -> Self {
        Self { padding, ..self }
    }

    /// How far apart the kernel's elements are. The default is 1.
    pub fn dilation(self, dilation: [usize; N]) -> Self {
        Self { dilation, ..self }
    }

    /// Into how many groups the channels are cut, each with its own filters. The default is 1.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// What [`groups`](Self::groups) has set.
    #[doc(hidden)]
    pub fn group_count(&self) -> usize {
        self.groups
    }
}

/// The window of a pool over `N` dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions<const N: usize> {
    kernel: [usize; N],
    stride: [usize; N],
    padding: [usize; N],
}

impl<const N: usize> PoolOptions<N> {
    /// A window of size `kernel` that moves by its own size.
    pub fn new(kernel: [usize; N]) -> Self {
        Self { kernel, stride: kernel, padding: [0; N] }
    }

    /// How far the window moves.
    pub fn stride(self, stride: [usize; N]) -> Self {
        Self { stride, ..self }
    }

    /// What is added at both ends, at most half the window. An average counts it as zeros.
    pub fn padding(self, padding: [usize; N]) -> Self {
        Self { padding, ..self }
    }
}

impl PoolOptions<1> {
    fn in_one_row(self) -> PoolOptions<2> {
        PoolOptions {
            kernel: [1, self.kernel[0]],
            stride: [1, self.stride[0]],
            padding: [0, self.padding[0]],
        }
    }
}

impl Tensor {
    /// Convolves `[batch, in, height, width]` with `[out, in / groups, height, width]`.
    pub fn conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<2>,
    ) -> Result<Self> {
        let ConvOptions { stride, padding, dilation, groups } = options;
        let rest: SmallVec<[_; 2]> = [weight].into_iter().chain(bias).collect();
        self.apply(Op::Conv2d { stride, padding, dilation, groups }, &rest)
    }

    /// Convolves `[batch, in, length]` with `[out, in / groups, length]`.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<1>,
    ) -> Result<Self> {
        if self.rank() != 3 || weight.rank() != 3 {
            return Err(self.misuse(
                "conv1d",
                format_args!("it and the weight {} must have rank 3", weight.0.meta()),
            ));
        }
        let ConvOptions { stride: [stride], padding: [padding], dilation: [dilation], groups } =
            options;
        let options = ConvOptions {
            stride: [1, stride],
            padding: [0, padding],
            dilation: [1, dilation],
            groups,
        };
        self.as_one_row("conv1d", |row| row.conv2d(&weight.unsqueeze(-2)?, bias, options))
    }

    /// The largest value in each window over the last two dimensions.
    pub fn max_pool2d(&self, options: PoolOptions<2>) -> Result<Self> {
        self.pool(PoolOp::Max, options)
    }

    /// The mean of each window over the last two dimensions.
    pub fn avg_pool2d(&self, options: PoolOptions<2>) -> Result<Self> {
        self.pool(PoolOp::Avg, options)
    }

    /// The largest value in each window over the last dimension.
    pub fn max_pool1d(&self, options: PoolOptions<1>) -> Result<Self> {
        self.as_one_row("max_pool1d", |row| row.max_pool2d(options.in_one_row()))
    }

    /// The mean of each window over the last dimension.
    pub fn avg_pool1d(&self, options: PoolOptions<1>) -> Result<Self> {
        self.as_one_row("avg_pool1d", |row| row.avg_pool2d(options.in_one_row()))
    }

    /// Pools the last two dimensions to `size`, by their largest values.
    pub fn adaptive_max_pool2d(&self, size: [usize; 2]) -> Result<Self> {
        self.apply(Op::AdaptivePool2d { op: PoolOp::Max, size }, &[])
    }

    /// Pools the last two dimensions to `size`, by their means.
    pub fn adaptive_avg_pool2d(&self, size: [usize; 2]) -> Result<Self> {
        self.apply(Op::AdaptivePool2d { op: PoolOp::Avg, size }, &[])
    }

    /// Pools the last dimension to `size`, by its largest values.
    pub fn adaptive_max_pool1d(&self, size: usize) -> Result<Self> {
        self.as_one_row("adaptive_max_pool1d", |row| row.adaptive_max_pool2d([1, size]))
    }

    /// Pools the last dimension to `size`, by its means.
    pub fn adaptive_avg_pool1d(&self, size: usize) -> Result<Self> {
        self.as_one_row("adaptive_avg_pool1d", |row| row.adaptive_avg_pool2d([1, size]))
    }

    fn pool(
        &self,
        op: PoolOp,
        PoolOptions { kernel, stride, padding }: PoolOptions<2>,
    ) -> Result<Self> {
        self.apply(Op::Pool2d { op, window: Window { kernel, stride, padding } }, &[])
    }

    fn as_one_row(&self, name: &str, op: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        self.unsqueeze(-2).and_then(op).and_then(|row| row.squeeze(-2)).map_err(|e| e.context(name))
    }
}
