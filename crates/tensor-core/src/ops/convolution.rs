//! Convolution and pooling. The 1-D forms are the 2-D ones on an image of one row.

use std::ops::Range;

use smallvec::SmallVec;
use tensor_ir::{ConvParams, Dims, Meta, Op, PoolOp, Window};

use super::Decomposed;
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
        self.apply(
            Op::Conv2d {
                params: ConvParams {
                    stride,
                    padding,
                    dilation,
                    groups,
                    precision: self.0.client().precision(),
                },
            },
            &rest,
        )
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
        self.apply(Op::Pool2d { op: PoolOp::Max, window: Window::Adaptive { size } }, &[])
    }

    /// Pools the last two dimensions to `size`, by their means.
    pub fn adaptive_avg_pool2d(&self, size: [usize; 2]) -> Result<Self> {
        self.apply(Op::Pool2d { op: PoolOp::Avg, window: Window::Adaptive { size } }, &[])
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
        self.apply(
            Op::Pool2d {
                op,
                window: Window::Sliding {
                    kernel,
                    stride,
                    padding,
                    dilation: [1; 2],
                    ceil_mode: false,
                    count_padding: true,
                },
            },
            &[],
        )
    }

    fn as_one_row(&self, name: &str, op: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        self.unsqueeze(-2).and_then(op).and_then(|row| row.squeeze(-2)).map_err(|e| e.context(name))
    }
}

pub fn decompose(op: &Op, inputs: &[Tensor], _: &Meta) -> Decomposed {
    let wide = || inputs.iter().cloned().map(Tensor::upcast).collect::<Result<Vec<_>>>();
    Ok(Some(vec![match *op {
        Op::Conv2d { params } => {
            conv2d([params.stride, params.padding, params.dilation], params.groups, &wide()?)?
        }
        Op::Pool2d { op, window: Window::Adaptive { size } } => {
            pool(op, &wide()?[0], adaptive(&inputs[0], size), None)?
        }
        Op::Pool2d { op, window: Window::Sliding { kernel, stride, padding, .. } } => {
            pool(op, &wide()?[0], sliding(&inputs[0], [kernel, stride, padding]), Some(kernel))?
        }
        _ => return Ok(None),
    }]))
}

/// The elements of `x`'s last two dimensions that `places` name, as `[..., taps, outputs]`. For
/// each of the two, `places` is `[taps, outputs]`.
fn unfold(x: &Tensor, [rows, columns]: [Tensor; 2]) -> Result<Tensor> {
    x.flatten(-2, -1)?
        .index_select(-1, &crossed(&rows.mul(x.size(-1)?)?, &columns, |a, b| a.add(b))?)
}

/// Joins the `[taps, outputs]` of two dimensions into those of both.
fn crossed(
    rows: &Tensor,
    columns: &Tensor,
    join: fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (down, across) = (rows.shape(), columns.shape());
    let both = join(
        &rows.reshape([down[0], 1, down[1], 1])?,
        &columns.reshape([1, across[0], 1, across[1]])?,
    )?;
    both.reshape([down[0] * across[0], down[1] * across[1]])
}

fn conv2d(
    [stride, padding, dilation]: [[usize; 2]; 3],
    groups: usize,
    inputs: &[Tensor],
) -> Result<Tensor> {
    let (x, weight) = (inputs[0].pad(&padding.map(|side| (side, side)), 0)?, &inputs[1]);
    let (batch, filters, kernel) = (x.shape()[0], weight.shape()[0], &weight.shape()[2..]);
    let size = [0, 1].map(|axis| {
        (x.shape()[2 + axis] - (kernel[axis] - 1) * dilation[axis] - 1) / stride[axis] + 1
    });
    let steps =
        |count: usize, step: usize| Tensor::arange(0, count * step, step, DType::I64, &x.device());
    let places = |axis: usize| {
        steps(kernel[axis], dilation[axis])?.unsqueeze(1)? + steps(size[axis], stride[axis])
    };
    let taps = weight.shape()[1..].iter().product();
    let patches =
        unfold(&x, [places(0)?, places(1)?])?.reshape([batch, groups, taps, size[0] * size[1]])?;
    let out = weight
        .reshape([groups, filters / groups, taps])?
        .matmul(&patches)?
        .reshape([batch, filters, size[0], size[1]])?;
    inputs[2..].iter().try_fold(out, |out, bias| out + bias.reshape([filters, 1, 1]))
}

/// For each of the last two dimensions, what each output pools.
type Spans = [Vec<Range<usize>>; 2];

fn sliding(x: &Tensor, [kernel, stride, padding]: [[usize; 2]; 3]) -> Spans {
    [0, 1].map(|axis| {
        let (size, kernel, padding) = (x.shape()[x.rank() - 2 + axis], kernel[axis], padding[axis]);
        let starts = (0..=size + 2 * padding - kernel).step_by(stride[axis]);
        starts
            .map(|start| start.saturating_sub(padding)..size.min(start + kernel - padding))
            .collect()
    })
}

fn adaptive(x: &Tensor, parts: [usize; 2]) -> Spans {
    [0, 1].map(|axis| {
        let (size, parts) = (x.shape()[x.rank() - 2 + axis], parts[axis]);
        (0..parts).map(|part| part * size / parts..((part + 1) * size).div_ceil(parts)).collect()
    })
}

/// An average is over the whole `kernel` if there is one, and else over what each span holds.
fn pool(op: PoolOp, x: &Tensor, spans: Spans, kernel: Option<[usize; 2]>) -> Result<Tensor> {
    // For each tap of each span, its place and whether it is inside. A span that is shorter than
    // the others repeats its last element.
    let taps = |spans: &[Range<usize>]| {
        let shape = [spans.iter().map(Range::len).max().unwrap_or(1), spans.len()];
        let all = (0..shape[0]).flat_map(|tap| {
            spans
                .iter()
                .map(move |span| ((span.start + tap).min(span.end - 1) as i64, tap < span.len()))
        });
        let (places, inside): (Vec<_>, Vec<_>) = all.unzip();
        Tensor::from_vec(places, shape, &x.device())
            .and_then(|places| Ok((places, Tensor::from_vec(inside, shape, &x.device())?)))
    };
    let ((rows, in_rows), (columns, in_columns)) = (taps(&spans[0])?, taps(&spans[1])?);
    let windows = unfold(x, [rows, columns])?;
    let pooled = if op == PoolOp::Max {
        windows.gather(-2, &windows.argmax(-2, true)?)?
    } else {
        let inside =
            crossed(&in_rows, &in_columns, |a, b| a.logical_and(b))?.to_dtype(x.dtype())?;
        let sums = windows.mul(&inside)?.sum_dim(-2, false)?;
        kernel.map_or_else(
            || &sums / inside.sum_dim(0, false),
            |[height, width]| sums.div(height * width),
        )?
    };
    let shape = Dims::from_iter(
        x.shape()[..x.rank() - 2].iter().copied().chain(spans.each_ref().map(Vec::len)),
    );
    pooled.reshape(&shape[..])
}
