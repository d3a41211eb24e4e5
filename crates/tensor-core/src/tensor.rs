//! The tensor type. Its ops are in the modules below, by family.

mod activations;
mod create;
mod einsum;
mod elementwise;
mod floats;
mod index;
mod matmul;
mod matrix;
mod operators;
mod read;
mod rearrange;
mod reduce;
mod shape;
mod statistics;
mod transfer;
mod weights;

use std::fmt;

pub use elementwise::Operand;
use smallvec::SmallVec;
use tensor_ir::Op;
use tensor_router::RouterTensor;

use crate::autodiff::Edge;
use crate::dim::resolve;
use crate::ops::decompose;
use crate::{DType, Device, Dim, Error, Result};

/// An array of up to eight dimensions on a [`Device`].
///
/// A tensor is a value: a clone is cheap, and no op changes what another handle sees. Ops are
/// queued and return at once; only reads wait. Shapes and dtypes are checked at the call. What
/// fails later, such as an index out of range, is reported by reading a tensor that depends on it.
#[derive(Clone)]
pub struct Tensor(pub(crate) RouterTensor, pub(crate) Option<Edge>);

impl Tensor {
    /// The size of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.0.meta().shape
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The size of one dimension.
    pub fn size(&self, dim: impl Dim) -> Result<usize> {
        Ok(self.shape()[self.dim("size", dim)?])
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.0.meta().shape.numel()
    }

    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.meta().dtype
    }

    /// Where it lives.
    pub fn device(&self) -> Device {
        Device(self.0.client().clone())
    }

    #[inline]
    pub(crate) fn untracked(tensor: RouterTensor) -> Self {
        Self(tensor, None)
    }

    /// Queues `op(self, rest...)`.
    #[inline]
    #[doc(hidden)]
    pub fn apply(&self, op: Op, rest: &[&Self]) -> Result<Self> {
        let inputs: SmallVec<[_; 5]> = [self].into_iter().chain(rest.iter().copied()).collect();
        let handles: SmallVec<[_; 5]> = inputs.iter().map(|input| &input.0).collect();
        if Self::are_recorded(&inputs) {
            return Self::untracked(self.0.client().run(op.clone(), &handles, decompose)?)
                .recorded(&op, &inputs, &[]);
        }
        self.0.client().run(op, &handles, decompose).map(Self::untracked)
    }

    /// Queues `op(self, rest...)`, which has any number of outputs. A gradient flows through the
    /// first alone.
    #[doc(hidden)]
    pub fn apply_many(&self, op: Op, rest: &[&Self]) -> Result<Vec<Self>> {
        let inputs: Vec<_> = [self].into_iter().chain(rest.iter().copied()).collect();
        let handles: Vec<_> = inputs.iter().map(|input| &input.0).collect();
        let made = self.0.client().run_many(op.clone(), &handles, decompose)?;
        let mut outputs: Vec<_> = made.into_iter().map(Self::untracked).collect();
        if let Some((first, others)) = outputs.split_first_mut() {
            *first = first.clone().recorded(&op, &inputs, others)?;
        }
        Ok(outputs)
    }

    /// As [`apply_many`](Self::apply_many), for an op of `N` outputs.
    pub(crate) fn apply_n<const N: usize>(&self, op: Op, rest: &[&Self]) -> Result<[Self; N]> {
        let spec = op.spec();
        let outputs = self.apply_many(op, rest)?.try_into();
        outputs.map_err(|_| Error::invalid(format!("{spec} does not have {N} outputs")))
    }

    /// Replaces `self` with `op(self, rest...)`, in the same buffer if nothing else holds it. An
    /// op that is not recorded leaves a leaf a leaf.
    pub(crate) fn update(&mut self, op: Op, rest: &[&Self]) -> Result<()> {
        if Self::are_recorded(&[self]) || Self::are_recorded(rest) {
            if self.1.as_ref().is_some_and(Edge::is_last_of_leaf) {
                return Err(self.misuse(&op.spec().to_string(), "in place, this would lose the leaf and its gradient; change a leaf inside no_grad"));
            }
            *self = self.apply(op, rest)?;
            return Ok(());
        }
        let rest: SmallVec<[_; 2]> = rest.iter().map(|input| &input.0).collect();
        self.0.client().clone().update(op, [&mut self.0], &rest, decompose)
    }

    /// The error for a call of `op` on this tensor.
    #[cold]
    pub(crate) fn misuse(&self, op: &str, why: impl fmt::Display) -> Error {
        Error::invalid(format_args!("{op}({}): {why}", self.0.meta()))
    }

    pub(crate) fn dim(&self, op: &str, dim: impl Dim) -> Result<usize> {
        self.dim_among(op, dim, self.rank())
    }

    pub(crate) fn dim_among(&self, op: &str, dim: impl Dim, count: usize) -> Result<usize> {
        let dim = dim.signed();
        resolve(dim, count)
            .ok_or_else(|| self.misuse(op, format_args!("there is no dimension {dim}")))
    }
}

/// Shape, dtype and device, without a read. `Display` shows the values.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?})", self.0)
    }
}
