//! Convolution and its transpose. The 1-D forms are the 2-D ones on an image of one row, and the
//! 3-D forms take the kernel's depth as further channels.

mod decompose;
mod gradient;

use std::ops::Range;

use smallvec::SmallVec;
use tensor_ir::{ConvParams, Op};

pub use self::decompose::decompose;
pub use self::gradient::gradient;
use super::patches::{Patches, last_two};
use crate::{DType, Result, Tensor};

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

    /// One or two of the `axes`, for an op on `x`. A single one is the width.
    pub(super) fn params(&self, axes: Range<usize>, x: &Tensor) -> ConvParams {
        ConvParams {
            stride: last_two(&self.stride[axes.clone()], 1),
            padding: last_two(&self.padding[axes.clone()], 0),
            dilation: last_two(&self.dilation[axes], 1),
            groups: self.groups,
            precision: x.0.client().precision(),
        }
    }
}

impl Tensor {
    /// Convolves `[batch, in, length]` with `[out, in / groups, length]`, as
    /// [`conv2d`](Self::conv2d) does.
    pub fn conv1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<1>,
    ) -> Result<Self> {
        self.conv_shapes::<3>("conv1d", weight)?;
        let op = Op::Conv2d { params: options.params(0..1, self) };
        self.convolve_row(op, weight, bias).map_err(|e| e.context("conv1d"))
    }

    /// Convolves `[batch, in, height, width]` with `[out, in / groups, height, width]`, and adds a
    /// `bias` of `[out]`. As in PyTorch, the kernel is not flipped.
    ///
    /// In every convolution, the weight and the bias may be `f16` or `bf16` where `self` is `f32`.
    pub fn conv2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<2>,
    ) -> Result<Self> {
        self.convolve(Op::Conv2d { params: options.params(0..2, self) }, weight, bias)
    }

    /// Convolves `[batch, in, depth, height, width]` with `[out, in / groups, depth, height,
    /// width]`, as [`conv2d`](Self::conv2d) does. It copies `self` once for each slice of the kernel.
    pub fn conv3d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<3>,
    ) -> Result<Self> {
        let [[batch, channels, depth, ..], [_, per_group, taps, ..]] =
            self.conv_shapes::<5>("conv3d", weight)?;
        let groups = options.groups;
        if per_group.checked_mul(groups) != Some(channels) {
            let why = format!(
                "it has {channels} channels, and the weight takes {per_group} in each of {groups} groups"
            );
            return Err(self.misuse("conv3d", why));
        }
        let convolve = || {
            let slices = Patches::new(&options.params(0..1, self), [1, depth], [1, taps], self)?;
            let images = slices.gather(self, 2)?.permute([0, 3, 1, 2, 4, 5])?;
            let images = images.flatten(2, 3)?.flatten(0, 1)?;
            let op = Op::Conv2d { params: options.params(1..3, self) };
            let y = images.convolve(op, &weight.flatten(1, 2)?, bias)?;
            y.reshape([&[batch, slices.places()], &y.shape()[1..]].concat())?.transpose(1, 2)
        };
        convolve().map_err(|e| e.context("conv3d"))
    }

    /// [`conv_transpose2d`](Self::conv_transpose2d) of `[batch, in, length]` with
    /// `[in, out / groups, length]`.
    pub fn conv_transpose1d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<1>,
        output_padding: [usize; 1],
    ) -> Result<Self> {
        const NAME: &str = "conv_transpose1d";
        self.conv_shapes::<3>(NAME, weight)?;
        let (x, [len]) = self.transposed_input(NAME, weight, options, output_padding)?;
        let op = Op::ConvTranspose2d { params: options.params(0..1, self), size: [1, len] };
        x.convolve_row(op, weight, bias).map_err(|e| e.context(NAME))
    }

    /// The transposed convolution of `[batch, in, height, width]` with `[in, out / groups, height,
    /// width]`: each element adds a scaled copy of the kernel to the output, `stride` apart.
    ///
    /// An output's size is `(size - 1) * stride + (kernel - 1) * dilation + 1 - 2 * padding +
    /// output_padding`. The `output_padding` must be below the stride or the dilation.
    pub fn conv_transpose2d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<2>,
        output_padding: [usize; 2],
    ) -> Result<Self> {
        const NAME: &str = "conv_transpose2d";
        self.conv_shapes::<4>(NAME, weight)?;
        let (x, size) = self.transposed_input(NAME, weight, options, output_padding)?;
        x.convolve(Op::ConvTranspose2d { params: options.params(0..2, self), size }, weight, bias)
    }

    /// [`conv_transpose2d`](Self::conv_transpose2d) of `[batch, in, depth, height, width]` with
    /// `[in, out / groups, depth, height, width]`.
    pub fn conv_transpose3d(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        options: ConvOptions<3>,
        output_padding: [usize; 3],
    ) -> Result<Self> {
        const NAME: &str = "conv_transpose3d";
        let [[batch, ..], [_, per_group, taps, ..]] = self.conv_shapes::<5>(NAME, weight)?;
        let filters = per_group.saturating_mul(options.groups);
        // The steps below run in `f32`, and add the bias by broadcasting, so they would take more.
        for other in [weight].into_iter().chain(bias).map(Self::dtype) {
            let is_half = matches!(other, DType::F16 | DType::BF16);
            if other != self.dtype() && !(is_half && self.dtype() == DType::F32) {
                let why = format!("dtypes {} and {other} differ; cast one of them", self.dtype());
                return Err(self.misuse(NAME, why));
            }
        }
        if bias.is_some_and(|bias| bias.shape() != [filters]) {
            return Err(self.misuse(NAME, format_args!("the bias must be [{filters}]")));
        }
        let (x, [depth, height, width]) =
            self.transposed_input(NAME, weight, options, output_padding)?;
        let convolve = || {
            let slices = Patches::new(&options.params(0..1, self), [1, depth], [1, taps], self)?;
            let images = x.upcast()?.transpose(1, 2)?.flatten(0, 1)?;
            let params = options.params(1..3, self);
            let op = Op::ConvTranspose2d { params, size: [height, width] };
            let spread = images.convolve(op, &weight.flatten(1, 2)?, None)?;
            let spread = spread.reshape([batch, slices.places(), filters, taps, height, width])?;
            let mut y = slices.scatter(&spread.permute([0, 2, 3, 1, 4, 5])?, 2)?;
            if let Some(bias) = bias {
                y = y.add(&bias.clone().upcast()?.reshape([filters, 1, 1, 1])?)?;
            }
            y.to_dtype(self.dtype())
        };
        convolve().map_err(|e| e.context(NAME))
    }

    fn convolve(&self, op: Op, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        let rest: SmallVec<[_; 2]> = [weight].into_iter().chain(bias).collect();
        self.apply(op, &rest)
    }

    fn convolve_row(&self, op: Op, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        self.unsqueeze(2)?.convolve(op, &weight.unsqueeze(2)?, bias)?.squeeze(2)
    }

    /// The shapes of `self` and `weight`, which must have this rank.
    fn conv_shapes<const RANK: usize>(
        &self,
        name: &str,
        weight: &Self,
    ) -> Result<[[usize; RANK]; 2]> {
        match (self.shape().try_into(), weight.shape().try_into()) {
            (Ok(own), Ok(weights)) => Ok([own, weights]),
            _ => Err(self.misuse(
                name,
                format_args!("it and the weight {} must have rank {RANK}", weight.0.meta()),
            )),
        }
    }

    /// The input of a transposed convolution's op, and the size of its output. The op wants an
    /// element for each place of the kernel in the output. An output padding that reaches the
    /// stride makes room for more places, which get zeros.
    fn transposed_input<const N: usize>(
        &self,
        name: &str,
        weight: &Self,
        options: ConvOptions<N>,
        output_padding: [usize; N],
    ) -> Result<(Self, [usize; N])> {
        let mut sizes = [0; N];
        let mut zeros = [(0, 0); N];
        for (axis, extra) in output_padding.into_iter().enumerate() {
            let len = self.shape()[2 + axis];
            let kernel = weight.shape()[2 + axis];
            let stride = options.stride[axis];
            let dilation = options.dilation[axis];
            let padding = options.padding[axis];
            if len == 0 {
                return Err(self.misuse(name, format_args!("dimension {} is empty", 2 + axis)));
            }
            if extra >= stride.max(dilation) {
                let why = format!(
                    "output padding {extra} must be below stride {stride} or dilation {dilation}"
                );
                return Err(self.misuse(name, why));
            }
            let reach = kernel.saturating_sub(1).saturating_mul(dilation);
            let full = (len - 1).saturating_mul(stride).saturating_add(reach);
            let full = full.saturating_add(extra).saturating_add(1);
            sizes[axis] = full.saturating_sub(padding.saturating_mul(2));
            if sizes[axis] == 0 {
                let why = format!("padding {padding} leaves nothing of an output of {full}");
                return Err(self.misuse(name, why));
            }
            zeros[axis].1 = extra / stride.max(1);
        }
        let x = if zeros == [(0, 0); N] { self.clone() } else { self.pad(&zeros, 0)? };
        Ok((x, sizes))
    }
}
