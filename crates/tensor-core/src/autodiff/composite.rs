//! The gradients of fused ops. Each is written again here in simpler ops, which the backward pass
//! records and differentiates. So a fused op keeps only its inputs, and never a matrix of scores.

use std::ops::Range;

use tensor_ir::{Dims, NormOp, Op, PoolOp, Window};

use super::graph::{Backward, Gradients};
use super::mode::with_recording;
use crate::{DType, Result, Tensor};

type Simpler = Box<dyn FnOnce(&[Tensor]) -> Result<Tensor> + Send>;

pub fn rule(op: &Op, inputs: &[&Tensor]) -> Option<Backward> {
    let simpler: Simpler = match *op {
        Op::Norm { op, eps } => Box::new(move |inputs| norm(op, eps, inputs)),
        Op::Attention { scale, causal, masked, positioned } => Box::new(move |inputs| {
            attention(
                scale,
                causal,
                &inputs[..3],
                inputs.get(3).filter(|_| masked),
                inputs.last().filter(|_| positioned),
            )
        }),
        Op::Conv2d { stride, padding, dilation, groups } => {
            Box::new(move |inputs| conv2d([stride, padding, dilation], groups, inputs))
        }
        Op::Pool2d { op, window } => Box::new(move |inputs| {
            pool(op, &inputs[0], sliding(&inputs[0], window), Some(window.kernel))
        }),
        Op::AdaptivePool2d { op, size } => {
            Box::new(move |inputs| pool(op, &inputs[0], adaptive(&inputs[0], size), None))
        }
        _ => return None,
    };
    let kept: Vec<_> = inputs.iter().map(|input| (input.detach(), input.requires_grad())).collect();
    Some(Box::new(move |mut given: Gradients| {
        let leaf = |(input, needed): (Tensor, bool)| {
            let wide = input.upcast()?;
            if needed { wide.require_grad() } else { Ok(wide) }
        };
        let leaves = kept.into_iter().map(leaf).collect::<Result<Vec<_>>>()?;
        if let Some(gradient) = given.pop().flatten() {
            let out = with_recording(true, || simpler(&leaves))?;
            out.backward_with(&gradient.to_dtype(out.dtype())?)?;
        }
        Ok(leaves.iter().map(Tensor::take_grad).collect())
    }))
}

fn norm(op: NormOp, eps: f64, inputs: &[Tensor]) -> Result<Tensor> {
    let x = if op == NormOp::Layer {
        inputs[0].sub(&inputs[0].mean_dim(-1, true)?)?
    } else {
        inputs[0].clone()
    };
    let scaled = x.mul(&x.square()?.mean_dim(-1, true)?.add(eps)?.rsqrt()?)?.mul(&inputs[1])?;
    inputs[2..].iter().try_fold(scaled, |scaled, bias| scaled + bias)
}

fn attention(
    scale: f64,
    causal: bool,
    qkv: &[Tensor],
    mask: Option<&Tensor>,
    position: Option<&Tensor>,
) -> Result<Tensor> {
    let (q, k, v) = (&qkv[0], &qkv[1], &qkv[2]);
    let (batch, heads, queries, key_heads, keys) =
        (q.shape()[0], q.shape()[1], q.shape()[2], k.shape()[1], k.shape()[2]);
    // The queries of the heads that share a key head are the rows of one product.
    let grouped = |x: &Tensor| {
        x.reshape([batch, key_heads, heads / key_heads.max(1) * queries, x.shape()[3]])
    };
    let mut scores =
        grouped(&q.mul(scale)?)?.matmul(&k.t()?)?.reshape([batch, heads, queries, keys])?;
    if causal {
        let count = |len| Tensor::arange(0, len, 1, DType::I64, &q.device());
        let own = position
            .into_iter()
            .try_fold(count(queries)?, |own, at| own + at.reshape([1])?.to_dtype(DType::I64))?;
        scores = scores.masked_fill(&count(keys)?.gt(&own.unsqueeze(1)?)?, f64::NEG_INFINITY)?;
    }
    let weights = match mask.filter(|_| keys > 0) {
        None => scores.softmax(-1)?,
        Some(mask) => {
            let scores = if mask.dtype() == DType::Bool {
                scores.masked_fill(&mask.logical_not()?, f64::NEG_INFINITY)
            } else {
                scores + mask
            }?;
            let blind = scores.detach().max_dim(-1, true)?.eq(f64::NEG_INFINITY)?;
            scores.masked_fill(&blind, 0)?.softmax(-1)?.masked_fill(&blind, 0)?
        }
    };
    grouped(&weights)?.matmul(v)?.reshape([batch, heads, queries, v.shape()[3]])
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

fn sliding(x: &Tensor, Window { kernel, stride, padding }: Window) -> Spans {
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
