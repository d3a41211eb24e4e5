//! The ops outside the core. Each file has a family's methods, its decompositions into simpler ops,
//! and those of its gradients that do not follow from these.

mod attention;
mod blocks;
mod cache;
mod convolution;
mod embedding_bag;
mod experts;
mod fft;
mod grid_sample;
mod indexing;
mod linear;
mod math;
mod norm;
mod optimizer;
mod padding;
mod patches;
mod pool;
mod quantized;
mod resize;
mod rowwise;
mod sampling;
mod scalar;
mod scatter;
mod search;
mod views;

pub use attention::AttentionOptions;
pub use convolution::ConvOptions;
pub use embedding_bag::{BagMode, EmbeddingBagOptions};
pub use fft::FftNorm;
pub use grid_sample::GridSampleOptions;
pub use padding::PadMode;
pub use pool::PoolOptions;
pub use resize::InterpolateOptions;
pub use scatter::ScatterReduce;
pub use search::Unique;
#[doc(hidden)]
pub use tensor_ir::{AdamParams, SgdParams};
use tensor_ir::{CheckedOp, Meta, Op, RangeSubject, infer};
pub use tensor_ir::{GridPadding, Interpolation};
use tensor_router::RouterTensor;

use crate::autodiff::Backward;
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// An op's outputs, or none if it is of another family. They may be in a wider dtype.
type Decomposed = Result<Option<Vec<Tensor>>>;

/// It is given an op that `infer` has accepted, its inputs, and its first output. Some output is
/// not empty.
type Decomposition = fn(&Op, &[Tensor], &Meta) -> Decomposed;

#[rustfmt::skip]
const DECOMPOSITIONS: &[Decomposition] = &[
    attention::decompose,
    cache::decompose,
    convolution::decompose,
    experts::decompose,
    fft::decompose,
    grid_sample::decompose,
    linear::decompose,
    math::decompose,
    norm::decompose,
    optimizer::decompose,
    pool::decompose,
    quantized::decompose,
    resize::decompose,
    rowwise::decompose,
    scalar::decompose,
    scatter::decompose,
    search::decompose,
    views::decompose,
];

/// Given an op, its inputs, its first output and its others, gives its backward pass or none.
type Gradient = fn(&Op, &[&Tensor], &Tensor, &[Tensor]) -> Result<Option<Backward>>;

#[rustfmt::skip]
const GRADIENTS: &[Gradient] = &[
    attention::gradient,
    cache::gradient,
    convolution::gradient,
    experts::gradient,
    fft::gradient,
    linear::gradient,
    math::gradient,
    norm::gradient,
    pool::gradient,
    quantized::gradient,
    resize::gradient,
    rowwise::gradient,
    scatter::gradient,
];

/// What the router queues for an op that its device does not list.
pub(crate) fn decompose(op: &CheckedOp, inputs: &[&RouterTensor]) -> Result<Vec<RouterTensor>> {
    let inputs: Vec<_> = inputs.iter().map(|input| Tensor::untracked((*input).clone())).collect();
    let outputs = outputs_of(op, &inputs).map_err(|cause| cause.context(op.op().spec()))?;
    Ok(outputs.into_iter().map(|output| output.0).collect())
}

/// The outputs of `op`, from simpler ops that can be recorded.
pub(crate) fn decomposed(op: &Op, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let metas: Vec<_> = inputs.iter().map(|input| input.0.meta()).collect();
    outputs_of(&infer(op, &metas)?, inputs)
}

fn outputs_of(checked: &CheckedOp, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (op, metas) = (checked.op(), checked.outputs());
    if metas.iter().all(|meta| meta.shape.numel() == 0) {
        let empty = |meta: &Meta| Tensor::zeros(&*meta.shape, meta.dtype, &inputs[0].device());
        return metas.iter().map(empty).collect();
    }
    for family in DECOMPOSITIONS {
        let Some(outputs) = family(op, inputs, &metas[0])? else { continue };
        if !outputs.iter().map(Tensor::shape).eq(metas.iter().map(|meta| &*meta.shape)) {
            let message = format!("its decomposition gave {outputs:?}");
            return Err(Error::new(ErrorKind::Internal, message));
        }
        return outputs.iter().zip(metas).map(|(made, meta)| made.to_dtype(meta.dtype)).collect();
    }
    Err(Error::new(ErrorKind::Internal, "it has no decomposition"))
}

/// The backward pass that `op`'s family gives it, if any.
pub(crate) fn gradient(
    op: &Op,
    inputs: &[&Tensor],
    y: &Tensor,
    others: &[Tensor],
) -> Result<Option<Backward>> {
    GRADIENTS.iter().find_map(|family| family(op, inputs, y, others).transpose()).transpose()
}

impl Tensor {
    /// These integers as `i64`. One outside `range` poisons the result.
    pub(crate) fn in_range(
        &self,
        subject: RangeSubject,
        range: std::ops::Range<i64>,
    ) -> Result<Self> {
        self.apply(Op::InRange { subject, start: range.start, end: range.end }, &[])
    }

    /// `0..len` as `i64`, on this tensor's device.
    pub(crate) fn iota(&self, len: usize) -> Result<Self> {
        Self::arange(0, len, 1, DType::I64, &self.device())
    }
}
