//! Decides which ops wait for those after them, and runs each chain of them as one kernel.
//!
//! A large element-wise op, matmul or convolution is deferred. All that is deferred runs before any
//! other large op and at the end of each batch, so it keeps no tensor alive for long.

mod compile;

use std::rc::Rc;

use smallvec::smallvec;
use tensor_compute::fusion::{self, Deferred, Fuser, Link};
use tensor_ir::{BinaryOp, DType, Error, Layout, Meta, Op, OpSpec, Result};

use crate::dispatch;
use crate::kernels::program::Epilogue;
use crate::kernels::{conv, copy, norm};
use crate::server::{Handle, Session};
use crate::tensor::CpuTensor;

pub type Node = fusion::Node<Session>;

/// With fewer elements, an op costs less than planning it.
pub const LARGE: usize = 16 << 10;

/// A deferred op.
pub struct Step {
    op: Op,
    /// The client's op, which a failure names. None for a step before that op's last.
    spec: Option<OpSpec>,
    /// How its result will lie in memory. That follows from its inputs alone, and not from what is
    /// fused, since a later sum goes in the order of memory.
    pub is_channels_last: bool,
}

/// Whether an op needs its inputs whole, and takes the ops after it as an epilogue.
fn has_epilogue(op: &Op) -> bool {
    matches!(op, Op::Matmul { .. } | Op::Conv2d { .. } | Op::ConvTranspose2d { .. })
}

fn is_elementwise(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Cast { .. }
            | Unary { .. }
            | Math { .. }
            | Binary { .. }
            | BinaryScalar { .. }
            | Compare { .. }
            | CompareScalar { .. }
            | Where
    )
}

/// Whether a program computes in the type that this dtype's kernels do, or has the same results.
fn is_fusible(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::Bool)
}

impl Session {
    /// Defers `op` and pushes its outputs, or gives false and leaves `inputs` as they are.
    #[inline]
    pub fn try_defer(
        &mut self,
        op: &Op,
        inputs: &mut Vec<Handle>,
        metas: &[Meta],
        outputs: &mut Vec<Handle>,
    ) -> Result<bool> {
        let out = metas[0];
        let is_large = out.shape.numel() >= self.large;
        if !is_large && inputs.iter().all(|input| matches!(input, Handle::Stored(_))) {
            return Ok(false);
        }
        let is_usable = |it: &Meta| is_fusible(it.dtype) && it.shape.numel() > 0;
        if !is_usable(&out) || !inputs.iter().all(|input| is_usable(&input.meta())) {
            return Ok(false);
        }
        // As in PyTorch the first decides, so an update in place keeps its layout.
        let first = inputs.iter().find(|input| input.meta().shape == out.shape);
        let is_channels_last = first.is_some_and(Handle::is_channels_last);
        let is_worth = is_large || is_channels_last;
        let defer = |session: &mut Self, inputs: &mut Vec<Handle>, is_channels_last| {
            let step = Step { op: op.clone(), spec: Some(op.spec()), is_channels_last };
            session.defer(step, inputs.drain(..).map(Handle::into_node).collect(), out)
        };
        let made = match op {
            _ if is_worth && is_elementwise(op) => defer(self, inputs, is_channels_last)?,
            _ if is_large && has_epilogue(op) && out.dtype == DType::F32 => {
                self.run_deferred();
                self.unrun = Some((op.clone(), self.values(inputs)?, out));
                defer(self, inputs, !matches!(op, Op::Matmul { .. }) && conv::is_permuted(&out))?
            }
            Op::Reshape { .. } if inputs[0].is_deferred() && !inputs[0].is_channels_last() => {
                defer(self, inputs, false)?
            }
            &Op::BatchNorm { eps } if is_worth => {
                let vectors = self.values(&inputs[1..])?;
                self.batch_norm(inputs.swap_remove(0), &vectors, (op.spec(), eps), out)?
            }
            &Op::BatchNormTrain { eps } if is_worth => {
                self.run_deferred();
                let mut vectors = self.values(inputs)?;
                // An expanded input whose output cannot fit is refused before its sums, and not hours later.
                self.cx.buffer(out.shape.numel(), out.dtype)?;
                let statistics = norm::batch_statistics::<f32>(&self.cx, &vectors.remove(0))?;
                vectors.extend(statistics.clone());
                let y = self.batch_norm(inputs.swap_remove(0), &vectors, (op.spec(), eps), out)?;
                outputs.push(self.deferred_handle(y));
                outputs.extend(statistics.map(Handle::Stored));
                return Ok(true);
            }
            _ => return Ok(false),
        };
        inputs.clear();
        outputs.push(self.deferred_handle(made));
        Ok(true)
    }

    /// Runs all that is deferred. A matmul or convolution runs even if its result has been dropped, since
    /// that is how programs time one.
    #[inline]
    pub fn run_deferred(&mut self) {
        self.materialize_all();
        if let Some((op, inputs, out)) = self.unrun.take()
            && let Err(cause) =
                dispatch::run_with_epilogue(&self.cx, &op, &inputs, &out, Epilogue::NONE)
        {
            self.note_failure(&cause.context(op.spec()));
        }
    }

    fn deferred_handle(&mut self, node: Rc<Node>) -> Handle {
        if !self.fuses {
            // A failure stays with the node.
            let _ = self.materialize(&node);
        }
        Handle::Node(node)
    }

    fn values(&mut self, handles: &[Handle]) -> Result<Vec<CpuTensor>> {
        handles.iter().map(|handle| self.value(handle.clone())).collect()
    }

    /// Batch norm as element-wise ops. `vectors` are the weight, bias, mean and variance.
    fn batch_norm(
        &mut self,
        x: Handle,
        vectors: &[CpuTensor],
        (spec, eps): (OpSpec, f64),
        out: Meta,
    ) -> Result<Rc<Node>> {
        let is_channels_last = x.is_channels_last();
        let factors = norm::factors::<f32>(&self.cx, &vectors[0], &vectors[3], eps)?;
        let wide = Meta::new(&out.shape, DType::F32)?;
        let mut y = x.into_node();
        let steps =
            [(BinaryOp::Sub, &vectors[2]), (BinaryOp::Mul, &factors), (BinaryOp::Add, &vectors[1])];
        for (op, vector) in steps {
            let ones = std::iter::repeat_n((1, 0), out.shape.len() - 2);
            let layout = Layout::of(vector.layout.offset, vector.layout.axes().chain(ones));
            let inputs = smallvec![y, Handle::Stored(vector.view(layout)).into_node()];
            let (meta, spec) = if op == BinaryOp::Add { (out, Some(spec)) } else { (wide, None) };
            y = self.defer(Step { op: Op::Binary { op }, spec, is_channels_last }, inputs, meta)?;
        }
        Ok(y)
    }
}

impl Fuser for Session {
    type Value = CpuTensor;
    type Step = Step;

    const MAX_WEIGHT: usize = 24;
    const MAX_LEAVES: usize = 16;

    fn deferred(&mut self) -> &mut Deferred<Self> {
        &mut self.deferred
    }

    fn weight(_: &Step) -> usize {
        1
    }

    fn joins(node: &Node, root: &Node) -> bool {
        let (Some(own), Some(last)) = (node.step(), root.step()) else { return false };
        // Both must have their elements in the same order in memory.
        let is_alike = match [own.is_channels_last, last.is_channels_last] {
            [false, false] => node.meta.shape.numel() == root.meta.shape.numel(),
            [true, true] => node.meta.shape == root.meta.shape,
            _ => false,
        };
        is_alike && (root.meta.dtype == DType::F32 || !has_epilogue(&own.op))
    }

    fn run(&mut self, chain: &[Link<Self>]) -> Result<Option<CpuTensor>> {
        let root = &chain[chain.len() - 1].node;
        let is_view = |link: &Link<Self>| {
            link.node.step().is_none_or(|step| matches!(step.op, Op::Reshape { .. }))
        };
        if chain.iter().all(is_view) {
            let x = self.materialize(&chain[0].node)?;
            return copy::reshape(&self.cx, &x, &root.meta.shape).map(Some);
        }
        let ops =
            chain.iter().filter(|link| !is_view(link)).filter_map(|link| link.node.step()?.spec);
        let ops = Vec::from_iter(ops);
        if chain.iter().any(|link| link.node.step().is_some_and(|step| has_epilogue(&step.op))) {
            self.unrun = None;
        }
        self.fused += ops.len().saturating_sub(1) as u64;
        let made = compile::run(&self.cx, chain);
        made.map(Some).map_err(|cause| match ops.first() {
            Some(first) => cause.context(first),
            None => cause,
        })
    }

    fn note_failure(&mut self, cause: &Error) {
        self.first_failure.get_or_insert_with(|| cause.clone());
    }
}
