//! A convolution as matmuls with its patches, which are unfolded for a range of pixels at a time.

use cubecl::prelude::*;
use tensor_ir::{BinaryOp, ConvParams, Layout, Meta, Op, Result};

use super::Convolution;
use crate::context::Context;
use crate::cube::bits;
use crate::cube::dtype::widened;
use crate::cube::operand::Operand;
use crate::kernels::matmul::{self, Product};
use crate::kernels::{copy, elementwise};
use crate::launch::{Grid, arguments, launch};
use crate::view::View;

/// The most bytes of patches at a time, where the device has room for them.
const PATCH_BYTES: usize = 256 << 20;

arguments! {
    /// How the kernel slides along one dimension.
    AxisArguments as Axis, AxisExpand {
        taps: usize => u32,
        stride: usize => u32,
        padding: usize => u32,
        dilation: usize => u32,
        /// Of the image whose pixels have the patches.
        pixels: usize => u32,
    }
}

#[cube]
impl Axis {
    /// Which of `len` places `tap` of `pixel` reads, and whether it reads any. If `is_transposed`,
    /// that is the output whose `tap` has read `pixel` of the input.
    fn place(
        &self,
        pixel: u32,
        tap: u32,
        len: u32,
        #[comptime] is_transposed: bool,
    ) -> (u32, bool) {
        if is_transposed {
            let origin = pixel + self.padding - tap * self.dilation;
            let is_read =
                (pixel + self.padding >= tap * self.dilation) & origin.is_multiple_of(self.stride);
            (origin / self.stride, is_read & (origin / self.stride < len))
        } else {
            // A place in the padding before the image wraps to one far behind it.
            let place = pixel * self.stride + tap * self.dilation - self.padding;
            (place, place < len)
        }
    }
}

/// `out` is `[channels * taps, count]`, for so many pixels from `first`, counted through the batch.
#[cube]
fn unfold(
    id: u32,
    x: Operand,
    out: Operand,
    axes: Sequence<Axis>,
    first: u32,
    count: u32,
    #[comptime] is_transposed: bool,
) {
    let (down, along) = (&axes[0], &axes[1]);
    let pixel = first + id % count;
    let tap = id / count;
    let line = pixel / along.pixels;
    let (row, has_row) =
        down.place(line % down.pixels, tap / along.taps % down.taps, x.size(1usize), is_transposed);
    let (column, has_column) =
        along.place(pixel % along.pixels, tap % along.taps, x.size(2usize), is_transposed);
    let mut value = bits::unsigned(0u32);
    if has_row & has_column {
        let plane = x.place(line / down.pixels) + tap / along.taps / down.taps * x.stride(0usize);
        value = x.get(plane + row * x.stride(1usize) + column * x.stride(2usize));
    }
    out.set(id, value);
}

/// The patches that the pixels of one image read in another.
struct Patches<'a> {
    source: &'a View,
    /// The shape of the image that has the pixels.
    target: [usize; 4],
    kernel: [usize; 2],
    params: &'a ConvParams,
    is_transposed: bool,
}

impl Patches<'_> {
    fn pixels(&self) -> usize {
        self.target[0] * self.target[2] * self.target[3]
    }

    /// Calls `take` with each range of pixels, as its start and its `[groups, patch, pixels]`.
    fn for_each(
        &self,
        cx: &mut Context,
        mut take: impl FnMut(&mut Context, usize, View) -> Result<()>,
    ) -> Result<()> {
        let ConvParams { stride, padding, dilation, groups, precision: _ } = *self.params;
        let len = self.source.dims()[1] * self.kernel[0] * self.kernel[1];
        let at_once = cx.fitting(PATCH_BYTES, len * self.source.dtype.size());
        let axes = [0, 1].map(|at| AxisArguments {
            taps: self.kernel[at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
            pixels: self.target[2 + at],
        });
        for first in (0..self.pixels()).step_by(at_once) {
            let count = at_once.min(self.pixels() - first);
            let patches = cx.allocate(&[groups, len / groups, count], self.source.dtype)?;
            launch!(cx, Grid::threads(patches.numel()), unfold(
                self.source.bits().input(3)?, patches.bits().output(0)?, axes.clone(), first, count; self.is_transposed
            ))?;
            take(cx, first, patches)?;
        }
        Ok(())
    }
}

pub fn convolve(
    cx: &mut Context,
    conv: Convolution,
    bias: Option<&View>,
    params: &ConvParams,
    out: &Meta,
) -> Result<View> {
    let shapes = conv.shapes(out);
    let [filters, channels, height, width] = shapes.weight;
    let ConvParams { groups, precision, .. } = *params;
    let (each, taps) = (filters / groups, height * width);
    let forward = |source| Patches {
        source,
        target: shapes.output,
        kernel: [height, width],
        params,
        is_transposed: false,
    };
    let (weights, patches) = match conv {
        Convolution::Forward { x, weight } => {
            (copy::reshape(cx, weight, &[groups, each, channels * taps])?, forward(x))
        }
        Convolution::Data { gradient, weight } => {
            let by_channel =
                copy::reshape(cx, weight, &[groups, each, channels, taps])?.permute([0, 2, 1, 3]);
            let weights = copy::reshape(cx, &by_channel, &[groups, channels, each * taps])?;
            (weights, Patches { target: shapes.input, is_transposed: true, ..forward(gradient) })
        }
        Convolution::Weight { x, gradient } => {
            return weight_gradient(cx, &forward(x), gradient, out);
        }
    };

    // The result lies with its channels first, so that the whole batch is one matmul.
    let [batch, planes, rows, columns] = patches.target;
    let result = cx.allocate(&[groups, planes / groups, patches.pixels()], out.dtype)?;
    let bias =
        bias.map(|bias| copy::reshape(cx, bias, &[groups, planes / groups, 1])).transpose()?;
    patches.for_each(cx, |cx, first, b| {
        let part = result.narrow(2, first, b.dims()[2]);
        let addends = Vec::from_iter(bias.iter().map(|bias| bias.expand(part.dims())));
        matmul::multiply(
            cx,
            &Product { a: weights.clone(), b, format: None, precision },
            &addends,
            &part,
        )
    })?;
    Ok(result.with(Layout::packed(&[planes, batch, rows, columns]).permute([1, 0, 2, 3])))
}

fn weight_gradient(
    cx: &mut Context,
    patches: &Patches,
    gradient: &View,
    out: &Meta,
) -> Result<View> {
    let ConvParams { groups, precision, .. } = *patches.params;
    let each = out.shape[0] / groups;
    let gradient =
        copy::reshape(cx, &gradient.permute([1, 0, 2, 3]), &[groups, each, patches.pixels()])?;
    let total =
        cx.allocate(&[groups, each, out.shape.numel() / out.shape[0]], widened(out.dtype))?;
    patches.for_each(cx, |cx, first, unfolded| {
        let a = gradient.narrow(2, first, unfolded.dims()[2]);
        let product = Product { a, b: unfolded.transposed(), format: None, precision };
        if first == 0 {
            return matmul::multiply(cx, &product, &[], &total);
        }
        let part = cx.allocate(total.dims(), total.dtype)?;
        matmul::multiply(cx, &product, &[], &part)?;
        elementwise::binary_into(cx, BinaryOp::Add, [&total, &part], &total)
    })?;
    let total = total.with(Layout::packed(&out.shape));
    if total.dtype == out.dtype {
        Ok(total)
    } else {
        elementwise::unfused(cx, &Op::Cast { dtype: out.dtype }, &[total], out)
    }
}
