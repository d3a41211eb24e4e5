//! The gradients of the core ops and of the views. A rule keeps only the tensors that it needs, and may give a gradient
//! in the broadcast shape or another float dtype: the backward pass sums and converts it.

use smallvec::SmallVec;
use tensor_ir::{Dims, Meta, Op, ReduceOp};

use super::graph::{Backward, Gradients};
use super::{decomposed, elementwise};
use crate::{DType, Error, ErrorKind, Result, Tensor, ops};

/// From the output's gradient to that of one input.
pub type Derivative = Box<dyn FnOnce(Tensor) -> Result<Tensor> + Send>;

/// A [`Derivative`] of `$g`, which keeps the named tensors.
macro_rules! keeping {
    ($($kept:ident),* => |$g:ident| $body:expr) => {{
        $(let $kept = $kept.detach();)*
        Box::new(move |$g: Tensor| -> Result<Tensor> { $body }) as $crate::autodiff::Derivative
    }};
}
pub(crate) use keeping;

/// As [`keeping`], for a derivative of several steps: half precision is computed in `f32`.
macro_rules! upcasting {
    ($($kept:ident),* => |$g:ident| $body:expr) => {
        $crate::autodiff::keeping!($($kept),* => |$g| {
            $(let $kept = $kept.upcast()?;)*
            let $g = $g.upcast()?;
            $body
        })
    };
}
pub(crate) use upcasting;

pub fn is_transposition(op: &Op) -> bool {
    matches!(op, Op::Permute { order } if order.len() >= 2 && order[order.len() - 2..] == [order.len() - 1, order.len() - 2])
}

/// The backward pass of `op`, whose first output is `y`. No gradient flows through the `others`.
pub fn rule(op: &Op, inputs: &[&Tensor], y: &Tensor, others: &[Tensor]) -> Result<Backward> {
    if let Some(backward) = ops::gradient(op, inputs, y, others)? {
        Ok(backward)
    } else if op.core().is_some() || is_basic(op) {
        each_input(inputs, |place| derivative(op, inputs, place, others.first().unwrap_or(y)))
    } else {
        Ok(decomposed::rule(op, inputs))
    }
}

/// Whether an op outside the core has its derivative here.
fn is_basic(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        BinaryScalar { .. }
            | Contiguous
            | Permute { .. }
            | Expand { .. }
            | Slice { .. }
            | SliceAssign { .. }
            | SliceAssignAt { .. }
            | Concat { .. }
            | Pad { .. }
            | IndexSelect { .. }
    )
}

/// A backward pass from the `derivative` by each input that needs one.
pub fn each_input(
    inputs: &[&Tensor],
    derivative: impl Fn(usize) -> Result<Derivative>,
) -> Result<Backward> {
    let each = |(place, input): (usize, &&Tensor)| {
        input.requires_grad().then(|| derivative(place)).transpose()
    };
    let derivatives = inputs.iter().enumerate().map(each).collect::<Result<SmallVec<[_; 3]>>>()?;
    Ok(Box::new(move |mut given: Gradients| {
        let (mut gradient, last) =
            (given.pop().flatten(), derivatives.iter().rposition(Option::is_some));
        // The last to use the gradient owns it, and so can overwrite it.
        let apply = |(place, derivative): (usize, Option<Derivative>)| {
            let gradient = if Some(place) == last { gradient.take() } else { gradient.clone() };
            derivative.zip(gradient).map(|(derivative, gradient)| derivative(gradient)).transpose()
        };
        derivatives.into_iter().enumerate().map(apply).collect()
    }))
}

/// Zeros like `x`, with `gradient` added where `index` says along `dim`.
fn scattered(x: &Meta, dim: usize, index: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let mut sums = Tensor::zeros(&*x.shape, x.dtype, &gradient.device())?;
    sums.scatter_add_(dim, index, gradient).map(|()| sums)
}

/// The gradient of `x.index_select(dim, index)`.
fn unselected(x: &Meta, dim: usize, index: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let mut sums = Tensor::zeros(&*x.shape, x.dtype, &gradient.device())?;
    sums.index_add_(dim, index, gradient).map(|()| sums)
}

/// The derivative by input number `place`. `y` is the output, or a sort's indices.
fn derivative(op: &Op, inputs: &[&Tensor], place: usize, y: &Tensor) -> Result<Derivative> {
    let (x, other, meta) = (inputs[0], inputs[inputs.len().min(2) - 1], *inputs[place].0.meta());
    Ok(match (op.clone(), place) {
        (Op::Unary { op }, _) => {
            elementwise::unary(op, x, y).ok_or_else(|| no_rule(&Op::Unary { op }))?
        }
        (Op::Binary { op }, _) => elementwise::binary(op, [x, other], place, y)
            .ok_or_else(|| no_rule(&Op::Binary { op }))?,
        (Op::BinaryScalar { op, scalar, reversed }, _) => {
            elementwise::with_scalar(op, x, scalar, reversed, y)?
                .ok_or_else(|| no_rule(&Op::Binary { op }))?
        }
        (Op::Cast { .. } | Op::Contiguous | Op::Expand { .. }, _) => Box::new(Ok),
        (Op::Where, _) => {
            let condition = inputs[2];
            keeping!(condition => |g| {
                let zero = Tensor::zeros([], g.dtype(), &g.device())?;
                if place == 0 { condition.where_cond(&g, &zero) } else { condition.where_cond(&zero, &g) }
            })
        }
        (Op::Reduce { op, dims, .. }, _) => reduction(op, x, dims, y)
            .ok_or_else(|| no_rule(&Op::Reduce { op, dims, keepdim: false }))?,
        (Op::Cumsum { dim }, _) => keeping!(=> |g| g.flip(dim)?.cumsum(dim)?.flip(dim)),
        (Op::Sort { dim, .. }, _) => keeping!(y => |g| scattered(&meta, dim, &y, &g)),
        (Op::Matmul { precision }, 0) => {
            keeping!(other => |g| g.matmul_with(&other.t()?, precision))
        }
        (Op::Matmul { precision }, _) => {
            let transposed = other.1.as_ref().is_some_and(|edge| edge.is_transposition());
            keeping!(x => |g| {
                // For a weight that all of a batch shares, one matmul sums over the batch.
                let rows = |it: Tensor| if meta.shape.len() == 2 { it.flatten(0, -2) } else { Ok(it) };
                let (x, g) = (rows(x)?, rows(g)?);
                // The gradient lies in memory as the weight does, so an update streams through both.
                if transposed {
                    g.t()?.matmul_with(&x, precision)?.t()
                } else {
                    x.t()?.matmul_with(&g, precision)
                }
            })
        }
        (Op::Reshape { .. }, _) => keeping!(=> |g| g.reshape(&*meta.shape)),
        (Op::AsStrided { dims, strides, offset }, _) => keeping!(=> |g| {
            let places = Tensor::arange(0, meta.shape[0], 1, DType::I64, &g.device())?;
            let places = places.as_strided(&dims, &strides, offset)?.reshape([g.numel()])?;
            scattered(&meta, 0, &places, &g.reshape([g.numel()])?)
        }),
        (Op::StridedAssign { strides, offset }, _) => {
            let shape = other.0.meta().shape;
            keeping!(=> |g| match place {
                0 => g.as_strided_assign(&strides, offset, &Tensor::zeros(&*shape, g.dtype(), &g.device())?),
                _ => g.as_strided(&*shape, &strides, offset),
            })
        }
        (Op::Permute { order }, _) => {
            let back = Dims::from_iter(
                (0..order.len()).filter_map(|dim| order.iter().position(|it| *it == dim)),
            );
            keeping!(=> |g| g.permute(&back[..]))
        }
        (Op::Slice { dim, start, len, step: 1 }, _) => {
            let margins =
                |at| if at == dim { (start, meta.shape[dim] - start - len) } else { (0, 0) };
            let margins = Vec::from_iter((0..x.rank()).map(margins));
            keeping!(=> |g| g.pad(&margins, 0))
        }
        (Op::Slice { dim, start, len, step }, _) => keeping!(=> |g| {
            let step = step.min(meta.shape[dim].max(1));
            unselected(&meta, dim, &Tensor::arange(start, start + len * step, step, DType::I64, &g.device())?, &g)
        }),
        (Op::SliceAssign { starts }, 0) => {
            let source = *other.0.meta();
            keeping!(=> |g| g.slice_assign(&starts, &Tensor::zeros(&*source.shape, g.dtype(), &g.device())?))
        }
        (Op::SliceAssign { starts } | Op::Pad { before: starts, .. }, _) => {
            keeping!(=> |g| (0..starts.len()).try_fold(g, |g, dim| g.narrow(dim, starts[dim], meta.shape[dim])))
        }
        (Op::SliceAssignAt { dim }, _) => {
            let (source, position) = (*other.0.meta(), inputs[2]);
            keeping!(position => |g| match place {
                0 => {
                    let (zeros, mut g) = (Tensor::zeros(&*source.shape, g.dtype(), &g.device())?, g);
                    g.slice_assign_at_(dim, &position, &zeros).map(|()| g)
                }
                _ => g.index_select(dim, &Tensor::arange(0, source.shape[dim], 1, position.dtype(), &g.device())?.add(&position.reshape([1])?)?),
            })
        }
        (Op::Concat { dim }, _) => {
            let start = inputs[..place].iter().map(|part| part.shape()[dim]).sum();
            keeping!(=> |g| g.narrow(dim, start, meta.shape[dim]))
        }
        (Op::Gather { dim }, _) => keeping!(other => |g| scattered(&meta, dim, &other, &g)),
        (Op::IndexSelect { dim }, _) => keeping!(other => |g| unselected(&meta, dim, &other, &g)),
        (op, _) => return Err(no_rule(&op)),
    })
}

fn no_rule(op: &Op) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{} has no gradient; detach its inputs", op.spec()))
}

fn reduction(op: ReduceOp, x: &Tensor, mask: u8, y: &Tensor) -> Option<Derivative> {
    let (shape, folded) =
        (x.0.meta().shape, Dims::from_iter((0..x.rank()).filter(|dim| mask >> dim & 1 == 1)));
    let kept = Dims::from_iter(
        (0..x.rank()).map(|dim| if folded.contains(&dim) { 1 } else { shape[dim] }),
    );
    Some(match op {
        ReduceOp::Sum => keeping!(=> |g| g.reshape(&kept[..])?.expand(&*shape)),
        ReduceOp::Mean => {
            upcasting!(=> |g| g.div(folded.iter().map(|dim| shape[*dim]).product::<usize>())?.reshape(&kept[..])?.expand(&*shape))
        }
        // Equal extremes share the gradient.
        ReduceOp::Max | ReduceOp::Min => upcasting!(x, y => |g| {
            let chosen = x.eq(&y.reshape(&kept[..])?)?.to_dtype(g.dtype())?;
            g.reshape(&kept[..])?.div(&chosen.sum_dim(&folded[..], true)?)?.mul(&chosen)
        }),
        // The product of the others, which is zero if any of them is.
        ReduceOp::Prod => upcasting!(x => |g| {
            let is_zero = x.eq(0)?;
            let (factors, zeros) = (x.masked_fill(&is_zero, 1)?, is_zero.sum_dim(&folded[..], true)?);
            let others = factors.prod_dim(&folded[..], true)?.div(&factors)?;
            others.masked_fill(&zeros.gt(&is_zero.to_dtype(DType::I64)?)?, 0)?.mul(&g.reshape(&kept[..])?)
        }),
        _ => return None,
    })
}
