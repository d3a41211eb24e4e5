//! Transposed convolution, which is the gradient of a convolution's input. It is an ordinary convolution
//! for each phase of the stride.

use tensor_ir::{ConvParams, DType, Layout, Meta, Precision, Result};

use super::image::{Axis, Image, Output};
use super::{Problem, grouped, with_images};
use crate::context::Context;
use crate::kernels::copy;
use crate::kernels::matmul::{Element, MAX_TERMS, matmul};
use crate::kernels::program::Epilogue;
use crate::tensor::CpuTensor;

pub fn conv_transpose2d<C: Element>(
    cx: &Context,
    [x, weight]: [&CpuTensor; 2],
    bias: Option<&CpuTensor>,
    params: &ConvParams,
    out: &Meta,
    epilogue: Epilogue,
) -> Result<CpuTensor> {
    with_images::<C>(cx, x, bias, out, epilogue, |pixels, output| {
        let all = grouped(&weight.layout, params.groups).permute([0, 3, 4, 1, 2]);
        let phases = || Phase::all(params, [x.dims(), weight.dims(), &out.shape]);
        if is_better_folded(params, x.dims(), weight.dims(), &out.shape) {
            // Once they are widened, the matmul cannot tell which factors it may round.
            let precision = match [x.dtype, weight.dtype] {
                [DType::F32, DType::F32] => params.precision,
                [DType::BF16, DType::BF16] => Precision::Medium,
                _ => Precision::Highest,
            };
            let weight = copy::widened::<C>(cx, &weight.view(weight.layout.permute([0, 2, 3, 1])))?;
            return folded(cx, pixels, &weight, precision, &phases, &output);
        }
        for [down, across] in phases() {
            cx.stop.check()?;
            let taps = across.taps_of(down.taps_of(all, 1), 2);
            let problem = Problem {
                image: Image::new(pixels, params.groups, [down.axis, across.axis]),
                weight: weight.view(taps),
                dtype: x.dtype,
                precision: params.precision,
                out: output.phase([down.number, across.number], params.stride),
            };
            problem.run(cx)?;
        }
        Ok(())
    })
}

/// The most elements of the products that are folded at once, if more than one image fits.
const PRODUCTS: usize = 1 << 20;

/// Whether phases would multiply mostly padding, or fill few lanes with the output's channels.
fn is_better_folded(params: &ConvParams, x: &[usize], weight: &[usize], out: &[usize]) -> bool {
    let (pixels, taps) = (x[2] * x[3], weight[2] * weight[3]);
    let reached = pixels.saturating_mul(params.stride[0] * params.stride[1]);
    let is_wasteful = out[2] * out[3] / 2 >= reached || (out[1] < 16 && x[1] >= 2 * out[1]);
    let fits = taps <= MAX_TERMS && pixels.saturating_mul(taps * out[1]) <= 64 * PRODUCTS;
    params.groups == 1 && is_wasteful && fits
}

/// One matmul gives each input pixel's term for each tap, and each output then adds up its own.
/// `weight` is `[in, height, width, out]`.
fn folded<C: Element, I: Iterator<Item = [Phase; 2]>>(
    cx: &Context,
    x: &CpuTensor,
    weight: &CpuTensor,
    precision: Precision,
    phases: &impl Fn() -> I,
    output: &Output<C>,
) -> Result<()> {
    let [batch, height, width, channels] = [0, 1, 2, 3].map(|dim| x.dims()[dim]);
    let (kernel_width, filters) = (weight.dims()[2], &(0..output.filters));
    let pitch = weight.layout.numel() / channels;
    let right = copy::reshape(cx, weight, &[channels, pitch])?;
    let step = (PRODUCTS / (height * width * pitch)).max(1);
    for images in (0..batch).step_by(step).map(|first| first..batch.min(first + step)) {
        let rows = images.len() * height * width;
        let left = x.view(x.layout.slice(0, images.start, images.len(), 1));
        let left = copy::reshape(cx, &left, &[rows, channels])?;
        let meta = Meta::new(&[rows, pitch], C::DTYPE)?;
        let products = matmul(cx, [&left, &right], precision, &meta, Epilogue::NONE)?;
        let products = products.elements::<C>();
        for [down, across] in phases() {
            let out = output
                .images(images.clone())
                .phase([down.number, across.number], [down.stride, across.stride]);
            out.share(cx, down.axis.taps * across.axis.taps * out.filters, &|places| {
                out.rows(places, |_, first @ [image, y, x], count| {
                    // SAFETY: each task has places of its own.
                    let mut part = unsafe { out.part(first, count, filters) };
                    for i in 0..count {
                        let sums = part.row(i);
                        sums.fill(C::ZERO);
                        for (row, down) in down.taps(y) {
                            for (column, across) in across.taps(x + i) {
                                let pixel = (image * height + row) * width + column;
                                let terms = &products
                                    [pixel * pitch + (down * kernel_width + across) * sums.len()..];
                                sums.iter_mut()
                                    .zip(terms)
                                    .for_each(|(sum, term)| *sum = *sum + *term);
                            }
                        }
                    }
                    out.finish(cx, first, filters, &mut part)
                })
            })?;
        }
    }
    Ok(())
}

/// Along one axis of a transposed convolution, the outputs whose places leave one remainder by the
/// stride. The same taps reach them all.
#[derive(Clone, Copy)]
struct Phase {
    number: usize,
    stride: usize,
    axis: Axis,
    /// The first of those taps, and how far apart they are in the kernel.
    first: usize,
    gap: usize,
}

impl Phase {
    /// Each pair of phases, from the shapes of the input, the weight and the output.
    fn all(params: &ConvParams, shapes: [&[usize]; 3]) -> impl Iterator<Item = [Self; 2]> {
        let along = move |axis: usize| {
            let sizes = shapes.map(|dims| dims[2 + axis]);
            (0..params.stride[axis].min(sizes[2])).map(move |it| Self::new(params, axis, sizes, it))
        };
        along(0).flat_map(move |down| along(1).map(move |across| [down, across]))
    }

    fn new(
        params: &ConvParams,
        axis: usize,
        [len, kernel, size]: [usize; 3],
        number: usize,
    ) -> Self {
        let [stride, padding, dilation] =
            [params.stride, params.padding, params.dilation].map(|pair| pair[axis] as i64);
        // Output `number + stride * i` takes input `i + reach(tap) / stride`, where that is whole.
        let reach = |tap: usize| number as i64 + padding - tap as i64 * dilation;
        let mut taps = (0..kernel).filter(|tap| reach(*tap) % stride == 0);
        let first = taps.next();
        let gap = first.zip(taps.next()).map_or(kernel, |(first, second)| second - first);
        let axis = Axis {
            len,
            places: (size - number).div_ceil(stride as usize),
            stride: 1,
            origin: first.map_or(0, |first| reach(first) / stride),
            step: -(gap as i64 * dilation / stride),
            taps: first.map_or(0, |first| (kernel - first).div_ceil(gap)),
        };
        Self { number, stride: stride as usize, axis, first: first.unwrap_or(0), gap }
    }

    /// The input's pixel and the kernel's tap of each term of `place`.
    #[inline]
    fn taps(&self, place: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.axis.taps).filter_map(move |tap| {
            Some((self.axis.pixel(place, tap)?, self.first + tap * self.gap))
        })
    }

    fn taps_of(&self, weight: Layout, dim: usize) -> Layout {
        weight.slice(dim, self.first, self.axis.taps, self.gap)
    }
}
