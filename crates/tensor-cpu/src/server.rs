//! A session's side of the backend: its tensors' bytes, and its ops.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use smallvec::SmallVec;
use tensor_compute::fusion::{Deferred, Fuser};
use tensor_compute::{ComputeServer, Counters, SharedData, StopFlag};
use tensor_ir::{CheckedOp, DType, Error, Meta, Op, Result};

use crate::buffer::{Buffer, SharedBuffer};
use crate::context::Context;
use crate::dispatch::{self, Outputs};
use crate::fusion::Node;
use crate::kernels::copy;
use crate::kernels::elementwise::{self, overwrite_small};
use crate::tensor::{CpuTensor, View};

const _: () = assert!(cfg!(target_endian = "little"), "buffers hold the wire's bytes as they are");

/// Bytes of a buffer that a read still holds, which keeps anything from overwriting them.
struct Pinned(Arc<Buffer>, Range<usize>);

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes()[self.1.clone()]
    }
}

/// A tensor of a session.
#[derive(Clone)]
pub enum Handle {
    Stored(CpuTensor),
    /// One that was deferred, or that a kernel has made channels-last.
    Node(Rc<Node>),
}

impl Handle {
    pub fn meta(&self) -> Meta {
        match self {
            Self::Stored(x) => x.meta(),
            Self::Node(node) => node.meta,
        }
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self, Self::Node(node) if node.step().is_some())
    }

    pub fn is_channels_last(&self) -> bool {
        match self {
            Self::Stored(x) => x.is_channels_last(),
            Self::Node(node) => match node.outcome().as_deref() {
                Some(outcome) => outcome.as_ref().is_ok_and(CpuTensor::is_channels_last),
                None => node.step().is_some_and(|step| step.is_channels_last),
            },
        }
    }

    pub fn into_node(self) -> Rc<Node> {
        match self {
            Self::Stored(x) => Node::stored(x.meta(), x),
            Self::Node(node) => node,
        }
    }
}

pub struct Session {
    pub deferred: Deferred<Self>,
    /// The matmul or convolution among those, with its inputs and its output.
    pub unrun: Option<(Op, Vec<CpuTensor>, Meta)>,
    pub cx: Context,
    /// Whether a deferred op waits for later ones.
    pub fuses: bool,
    /// The elements from which an op is deferred.
    pub large: usize,
    /// Ops that ran in another's kernel.
    pub fused: u64,
    /// Of a deferred op, since the last `sync`.
    pub first_failure: Option<Error>,
}

impl Session {
    pub fn new(cx: Context, fuses: bool, large: usize) -> Self {
        Self {
            deferred: Deferred::default(),
            unrun: None,
            cx,
            fuses,
            large,
            fused: 0,
            first_failure: None,
        }
    }

    /// The values of a tensor, which are computed now if they were deferred.
    #[inline]
    pub fn value(&mut self, handle: Handle) -> Result<CpuTensor> {
        match handle {
            Handle::Stored(x) => Ok(x),
            Handle::Node(node) => self.materialize(&node),
        }
    }

    /// A front end whose tensors alias flattens a whole tensor for each view of it. So a channels-last
    /// one that has to be copied for that stays as the copy.
    fn reshape(&mut self, node: &Rc<Node>, dims: &[usize]) -> Result<CpuTensor> {
        let mut x = self.materialize(node)?;
        if x.is_channels_last() && x.layout.reshape(dims).is_none() {
            self.run_deferred();
            x = copy::pack(&self.cx, &x)?;
            node.set(Ok(x.clone()));
        }
        copy::reshape(&self.cx, &x, dims)
    }
}

#[inline]
fn run_now(cx: &Context, op: &Op, inputs: &mut [CpuTensor], metas: &[Meta]) -> Result<Outputs> {
    let mut outputs = Outputs::new();
    let dtype = inputs.first().map_or(metas[0].dtype, |first| first.dtype);
    match op.core() {
        Some(core) => dispatch::run_core(cx, core, inputs, &mut outputs, dtype, &metas[0])?,
        None => dispatch::run_other(op, inputs, &mut outputs, cx, dtype, &metas[0])?,
    }
    // A kernel may leave its results in the type that it computes in.
    for (made, meta) in outputs.iter_mut().zip(metas) {
        if made.dtype != meta.dtype {
            *made = elementwise::cast(cx, made, meta.dtype)?;
        }
    }
    Ok(outputs)
}

/// Whether an op's result is another view of its input, where strides allow.
#[inline]
fn is_view(op: &Op) -> bool {
    use Op::*;
    matches!(op, Reshape { .. } | AsStrided { .. } | Permute { .. } | Expand { .. } | Slice { .. })
}

/// Whether an op writes into its input, which it has to copy while a deferred op holds that.
fn is_update(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        StridedAssign { .. }
            | SliceAssign { .. }
            | SliceAssignAt { .. }
            | Scatter { .. }
            | IndexAdd { .. }
            | CacheWrite
            | SgdStep { .. }
            | AdamStep { .. }
    )
}

impl ComputeServer for Session {
    type Tensor = Handle;

    fn set_stop_flag(&mut self, stop: StopFlag) {
        self.cx.stop = stop;
    }

    fn empty(&mut self, meta: &Meta) -> Result<Handle> {
        self.cx.zeros(meta).map(Handle::Stored)
    }

    fn write(&mut self, tensor: &mut Handle, offset: u64, data: &[u8]) -> Result<()> {
        let in_use = || Error::invalid("the tensor is in use");
        let Handle::Stored(tensor) = tensor else { return Err(in_use()) };
        let is_bool = tensor.dtype == DType::Bool;
        let bytes = &mut tensor.exclusive().ok_or_else(in_use)?[offset as usize..][..data.len()];
        bytes.copy_from_slice(data);
        if is_bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    }

    fn read(&mut self, tensor: &Handle) -> Result<Bytes> {
        let tensor = self.value(tensor.clone())?;
        let View { buffer, layout, dtype } = &*copy::contiguous(&self.cx, &tensor)?;
        let start = layout.offset * dtype.size();
        Ok(Bytes::from_owner(Pinned(buffer.clone(), start..start + layout.numel() * dtype.size())))
    }

    fn execute(
        &mut self,
        checked: &CheckedOp,
        inputs: &mut Vec<Handle>,
        outputs: &mut Vec<Handle>,
    ) -> Result<()> {
        let (op, metas) = (checked.op(), checked.outputs());
        // No kernel has to think about outputs that are all empty.
        if metas.iter().all(|meta| meta.shape.contains(&0)) {
            for meta in metas {
                outputs.push(self.empty(meta)?);
            }
            return Ok(());
        }
        if self.try_defer(op, inputs, metas, outputs)? {
            return Ok(());
        }
        let is_done = match &mut inputs[..] {
            [Handle::Stored(x)] => overwrite_small(&self.cx, op, x, None, &metas[0])?,
            [Handle::Stored(x), Handle::Stored(y)] => {
                overwrite_small(&self.cx, op, x, Some(y), &metas[0])?
            }
            _ => false,
        };
        if is_done {
            outputs.push(inputs.swap_remove(0));
            return Ok(());
        }
        if let (Op::Reshape { dims }, [Handle::Node(node)]) = (op, &inputs[..]) {
            outputs.push(Handle::Stored(self.reshape(node, dims)?));
            return Ok(());
        }
        if !is_view(op) && !self.deferred.is_empty() {
            let mut all = inputs.iter().map(Handle::meta).chain(metas.iter().copied());
            if is_update(op) || all.any(|meta| meta.shape.numel() >= self.large) {
                self.run_deferred();
            }
        }
        let mut values = SmallVec::<[CpuTensor; 4]>::new();
        for input in inputs.drain(..) {
            values.push(self.value(input)?);
        }
        let made = run_now(&self.cx, op, &mut values, metas)?;
        outputs.extend(made.into_iter().map(|x| match !is_view(op) && x.is_channels_last() {
            true => Handle::Node(Handle::Stored(x).into_node()),
            false => Handle::Stored(x),
        }));
        Ok(())
    }

    fn share(&mut self, tensor: &mut Handle) -> Option<Arc<SharedData>> {
        let Handle::Stored(tensor) = tensor else { return None };
        let (shared, held) = SharedBuffer::new(tensor.buffer.clone())?;
        *tensor = CpuTensor::new(held, tensor.dims(), tensor.dtype);
        Some(shared)
    }

    fn adopt(&mut self, shared: Arc<SharedData>, meta: &Meta) -> Option<Handle> {
        let held = self.cx.allocator.adopt(shared.downcast().ok()?)?;
        Some(Handle::Stored(CpuTensor::new(held, &meta.shape, meta.dtype)))
    }

    fn flush(&mut self) {
        self.run_deferred();
    }

    fn settle(&mut self) {
        self.run_deferred();
    }

    fn take_failure(&mut self) -> Option<Error> {
        self.first_failure.take()
    }

    fn sync(&mut self) -> Result<()> {
        self.take_failure().map_or(Ok(()), Err)
    }

    fn counters(&self, counters: &mut Counters) {
        counters.push(Counters::COPIES, self.cx.copies.load(Ordering::Relaxed));
        counters.push(Counters::FUSED_OPS, self.fused);
    }
}
