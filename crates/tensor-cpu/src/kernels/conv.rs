//! Convolution and its two gradients, on channels-last images. Results are channels-last too.
#![allow(unsafe_code, reason = "threads write disjoint parts of one image, with vector kernels")]

mod depthwise;
mod direct;
mod image;
mod transposed;
mod weight_grad;
mod winograd;

use tensor_ir::{ConvParams, DType, Layout, Meta, Precision, Result};

use self::image::{Axis, Image, Output};
pub use self::transposed::conv_transpose2d;
pub use self::weight_grad::weight_grad;
use super::copy;
use super::matmul::{Disjoint, Element, Format};
use super::program::Epilogue;
use crate::context::Context;
use crate::tensor::CpuTensor;

/// Whether a result of this shape lies in another order than row-major.
pub fn is_permuted(out: &Meta) -> bool {
    out.shape[1] > 1 && out.shape[2] * out.shape[3] > 1
}

/// One convolution: each place of the output is a sum over its taps of the image.
struct Problem<'a, C> {
    image: Image<'a, C>,
    /// A view as `[groups, height, width, channels, filters]`.
    weight: CpuTensor,
    /// Of the image's values, before they were widened.
    dtype: DType,
    precision: Precision,
    out: Output<'a, C>,
}

impl<C: Element> Problem<'_, C> {
    fn run(&self, cx: &Context) -> Result<()> {
        if self.weight.layout.numel() == 0 {
            return self.out.only_bias(cx);
        }
        if depthwise::fits(&self.image, self.out.filters) {
            return depthwise::forward(cx, self);
        }
        if winograd::forward(cx, self)? { Ok(()) } else { direct::forward(cx, self) }
    }

    fn format(&self, cx: &Context, sizes: [usize; 3]) -> Format {
        Format::choose(cx.isa, [self.dtype, self.weight.dtype], self.precision, sizes)
    }
}

/// `[groups * outer, inner, height, width]` as `[groups, outer, inner, height, width]`.
fn grouped(weight: &Layout, groups: usize) -> Layout {
    let (outer, stride) = (weight.dims()[0] / groups, weight.strides()[0]);
    let split = [(groups, outer * stride), (outer, stride)];
    Layout::of(weight.offset, split.into_iter().chain(weight.axes().skip(1)))
}

/// Makes the result, all of which `fill` computes from `x` as channels-last `C`, unless `x` is empty.
fn with_images<C: Element>(
    cx: &Context,
    x: &CpuTensor,
    bias: Option<&CpuTensor>,
    out: &Meta,
    epilogue: Epilogue,
    fill: impl FnOnce(&CpuTensor, Output<C>) -> Result<()>,
) -> Result<CpuTensor> {
    let dims = [out.shape[0], out.shape[2], out.shape[3], out.shape[1]];
    let mut buffer = cx.buffer(out.shape.numel(), C::DTYPE)?;
    let bias = bias.map(|bias| copy::widened::<C>(cx, bias)).transpose()?;
    let elements = Disjoint::new(buffer.as_mut::<C>());
    let output = Output::new(&elements, dims, bias.as_ref().map(CpuTensor::elements), epilogue);
    if x.layout.numel() == 0 {
        output.only_bias(cx)?;
    } else {
        fill(&copy::channels_last(cx, x, C::DTYPE)?, output)?;
    }
    Ok(CpuTensor::new(buffer, &dims, C::DTYPE).channels_to_second())
}

pub fn conv2d<C: Element>(
    cx: &Context,
    [x, weight]: [&CpuTensor; 2],
    bias: Option<&CpuTensor>,
    params: &ConvParams,
    out: &Meta,
    epilogue: Epilogue,
) -> Result<CpuTensor> {
    with_images::<C>(cx, x, bias, out, epilogue, |pixels, output| {
        let axes = Axis::of(params, x.dims(), weight.dims(), &out.shape);
        let image = Image::new(pixels, params.groups, axes);
        let weight = weight.view(grouped(&weight.layout, params.groups).permute([0, 3, 4, 2, 1]));
        Problem { image, weight, dtype: x.dtype, precision: params.precision, out: output }.run(cx)
    })
}

#[cfg(test)]
mod tests;
