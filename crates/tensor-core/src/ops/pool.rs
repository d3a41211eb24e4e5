//! Max and average pools. The 1-D forms are the 2-D ones on an image of one row, and the 3-D forms
//! pool each slice and then the depth.

mod decompose;
mod gradient;

use std::ops::Range;

use tensor_ir::{Op, PoolOp, Window};

pub use self::decompose::decompose;
pub use self::gradient::gradient;
use super::patches::last_two;
use crate::{Result, Tensor};

/// The window of a pool over `N` dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions<const N: usize> {
    kernel: [usize; N],
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
    ceil_mode: bool,
    count_include_pad: bool,
}

impl<const N: usize> PoolOptions<N> {
    /// A window of size `kernel` that moves by its own size.
    pub fn new(kernel: [usize; N]) -> Self {
        Self {
            kernel,
            stride: kernel,
            padding: [0; N],
            dilation: [1; N],
            ceil_mode: false,
            count_include_pad: true,
        }
    }

    /// How far the window moves.
    pub fn stride(self, stride: [usize; N]) -> Self {
        Self { stride, ..self }
    }

    /// What is added at both ends, at most half the window. A maximum ignores it.
    pub fn padding(self, padding: [usize; N]) -> Self {
        Self { padding, ..self }
    }

    /// How far apart the window's elements are, for a maximum only. The default is 1.
    pub fn dilation(self, dilation: [usize; N]) -> Self {
        Self { dilation, ..self }
    }

    /// Whether a last window that reaches past the padding is kept. The default is not.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether an average counts the padding as zeros, which is the default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }
}

/// A window over any number of dimensions.
trait Windows {
    const DIMS: usize;

    /// The window over one or two of the `axes`. A single one is the width.
    fn over(&self, axes: Range<usize>) -> Window;
}

impl<const N: usize> Windows for PoolOptions<N> {
    const DIMS: usize = N;

    fn over(&self, axes: Range<usize>) -> Window {
        let pair = |all: [usize; N], missing| last_two(&all[axes.clone()], missing);
        Window::Sliding {
            kernel: pair(self.kernel, 1),
            stride: pair(self.stride, 1),
            padding: pair(self.padding, 0),
            dilation: pair(self.dilation, 1),
            ceil_mode: self.ceil_mode,
            count_padding: self.count_include_pad,
        }
    }
}

/// The size of an adaptive pool's output.
impl<const N: usize> Windows for [usize; N] {
    const DIMS: usize = N;

    fn over(&self, axes: Range<usize>) -> Window {
        Window::Adaptive { size: last_two(&self[axes], 1) }
    }
}

macro_rules! pools {
    ($($max:ident, $with_indices:ident, $avg:ident($argument:ident: $type:ty) => $windows:expr, $over:literal;)*) => {$(
        #[doc = concat!("The largest value, or NaN if there is one, in each ", $over, ".")]
        pub fn $max(&self, $argument: $type) -> Result<Self> {
            self.pool(stringify!($max), PoolOp::Max, &$windows)
        }

        #[doc = concat!("[`", stringify!($max), "`](Self::", stringify!($max), "), and the `i64` place of each value in the")]
        /// pooled dimensions, flattened. As in PyTorch, that is the first of equal values, and the
        /// last of several NaNs.
        pub fn $with_indices(&self, $argument: $type) -> Result<(Self, Self)> {
            self.pool_with_indices(stringify!($with_indices), &$windows)
        }

        #[doc = concat!("The mean of each ", $over, ".")]
        pub fn $avg(&self, $argument: $type) -> Result<Self> {
            self.pool(stringify!($avg), PoolOp::Avg, &$windows)
        }
    )*};
}

impl Tensor {
    pools! {
        max_pool1d, max_pool1d_with_indices, avg_pool1d(options: PoolOptions<1>)
            => options, "window over the last dimension";
        max_pool2d, max_pool2d_with_indices, avg_pool2d(options: PoolOptions<2>)
            => options, "window over the last two dimensions";
        max_pool3d, max_pool3d_with_indices, avg_pool3d(options: PoolOptions<3>)
            => options, "window over the last three dimensions";
        adaptive_max_pool1d, adaptive_max_pool1d_with_indices, adaptive_avg_pool1d(size: usize)
            => [size], "of `size` parts of the last dimension";
        adaptive_max_pool2d, adaptive_max_pool2d_with_indices, adaptive_avg_pool2d(size: [usize; 2])
            => size, "of `size` parts of the last two dimensions";
        adaptive_max_pool3d, adaptive_max_pool3d_with_indices, adaptive_avg_pool3d(size: [usize; 3])
            => size, "of `size` parts of the last three dimensions";
    }

    fn pool<W: Windows>(&self, name: &str, op: PoolOp, windows: &W) -> Result<Self> {
        self.check_pooled_dims(name, W::DIMS)?;
        let pool = |x: &Self, axes| x.apply(Op::Pool2d { op, window: windows.over(axes) }, &[]);
        let rows = |x: &Self| pool(&x.unsqueeze(-2)?, 0..1)?.squeeze(-2);
        let volumes = || {
            // An average of averages is rounded once.
            let x = if op == PoolOp::Avg { self.clone().upcast()? } else { self.clone() };
            let slices = pool(&x, 1..3)?;
            depth_first(&rows(&depth_last(&slices)?)?, &slices)?.to_dtype(self.dtype())
        };
        match W::DIMS {
            1 => rows(self).map_err(|e| e.context(name)),
            2 => pool(self, 0..2),
            _ => volumes().map_err(|e| e.context(name)),
        }
    }

    fn pool_with_indices<W: Windows>(&self, name: &str, windows: &W) -> Result<(Self, Self)> {
        self.check_pooled_dims(name, W::DIMS)?;
        let pool = |x: &Self, axes| -> Result<(Self, Self)> {
            Ok(x.apply_n::<2>(Op::MaxPool2dIndices { window: windows.over(axes) }, &[])?.into())
        };
        let rows = |x: &Self| -> Result<_> {
            let (values, indices) = pool(&x.unsqueeze(-2)?, 0..1)?;
            Ok((values.squeeze(-2)?, indices.squeeze(-2)?))
        };
        let volumes = || -> Result<_> {
            let (slices, places) = pool(self, 1..3)?;
            let (values, depths) = rows(&depth_last(&slices)?)?;
            let area = self.size(-2)? * self.size(-1)?;
            let indices = depth_last(&places)?.gather(-1, &depths)?.add(&depths.mul(area)?)?;
            Ok((depth_first(&values, &slices)?, depth_first(&indices, &slices)?))
        };
        match W::DIMS {
            1 => rows(self).map_err(|e| e.context(name)),
            2 => pool(self, 0..2),
            _ => volumes().map_err(|e| e.context(name)),
        }
    }

    fn check_pooled_dims(&self, name: &str, dims: usize) -> Result<()> {
        if self.rank() < dims {
            return Err(self.misuse(name, format_args!("its rank must be at least {dims}")));
        }
        Ok(())
    }
}

/// `[..., depth, height, width]` as `[..., height * width, depth]`.
fn depth_last(slices: &Tensor) -> Result<Tensor> {
    slices.flatten(-2, -1)?.t()
}

/// Undoes [`depth_last`] of `slices`, for `rows` of another depth.
fn depth_first(rows: &Tensor, slices: &Tensor) -> Result<Tensor> {
    let mut shape = slices.shape().to_vec();
    shape[slices.rank() - 3] = rows.size(-1)?;
    rows.t()?.reshape(shape)
}
