//! Runs a chain of element-wise ops, or a thin matmul with what is added to it, as one kernel.
//!
//! Ops stay deferred past the end of a batch, so a step that is repeated compiles nothing new.

use std::rc::Rc;

use smallvec::SmallVec;
use tensor_compute::fusion::{self, Deferred, Fuser, Link};
use tensor_ir::{BinaryOp, Error, Layout, Meta, Op, Result};

use crate::context::Context;
use crate::kernels::elementwise::{self, Step};
use crate::kernels::matmul::{self, Product};
use crate::view::View;

pub type Node = fusion::Node<Context>;
pub type Inputs = fusion::Inputs<Context>;

#[derive(Clone)]
pub struct Stored {
    view: View,
    /// It stands for zeros, and its buffers have not been cleared. An upload that fills them spares that.
    is_blank: bool,
}

pub fn stored(meta: Meta, view: View) -> Rc<Node> {
    Node::stored(meta, Stored { view, is_blank: false })
}

pub fn blank(meta: Meta, view: View) -> Rc<Node> {
    Node::stored(meta, Stored { view, is_blank: true })
}

/// The buffers of `node`, while nothing has cleared or written them.
pub fn if_blank(node: &Node) -> Option<View> {
    node.outcome()?.as_ref().ok().filter(|it| it.is_blank).map(|it| it.view.clone())
}

/// If `node` is a deferred matmul with at most `depth` tensors added to it: its op, and its two
/// sides followed by those.
fn as_matmul(node: &Rc<Node>, depth: usize) -> Option<(Op, SmallVec<[Rc<Node>; 4]>)> {
    match (&*node.step()?, &*node.inputs()) {
        (op, sides) if matmul::is_matmul(op) => Some((op.clone(), sides.iter().cloned().collect())),
        (Op::Binary { op: BinaryOp::Add }, [a, b]) if depth > 0 => {
            [(a, b), (b, a)].into_iter().find_map(|(inner, addend)| {
                let (op, mut all) = (Rc::strong_count(inner) == 1 && inner.meta == node.meta)
                    .then(|| as_matmul(inner, depth - 1))??;
                all.push(addend.clone());
                Some((op, all))
            })
        }
        _ => None,
    }
}

impl Context {
    /// The values of `node`, which are computed or cleared now if they were not.
    pub fn view_of(&mut self, node: &Rc<Node>) -> Result<View> {
        if let Some(view) = if_blank(node) {
            let cleared = self.clear(&view).inspect_err(|cause| self.note_failure(cause));
            node.set(cleared.map(|()| Stored { view, is_blank: false }));
        }
        Ok(self.materialize(node)?.view)
    }

    /// The result of an element-wise op or of a thin matmul, without running it yet.
    pub fn defer_op(&mut self, op: &Op, inputs: Inputs, meta: Meta) -> Result<Rc<Node>> {
        for input in inputs.iter().filter(|input| if_blank(input).is_some()) {
            self.view_of(input)?;
        }
        self.defer(op.clone(), inputs, meta)
    }

    fn run_matmul(&mut self, op: &Op, operands: &[Rc<Node>], out: &Meta) -> Result<Stored> {
        let views = operands.iter().map(|node| self.view_of(node));
        let views = views.collect::<Result<SmallVec<[_; 4]>>>()?;
        let view = matmul::matmul(self, Product::of(op, &views[0], &views[1]), &views[2..], out)
            .map_err(|cause| cause.context(op.spec()))?;
        Ok(Stored { view, is_blank: false })
    }
}

impl Fuser for Context {
    type Value = Stored;
    type Step = Op;

    const MAX_WEIGHT: usize = 64;
    /// With a kernel's output and its flags, any adapter binds these.
    const MAX_LEAVES: usize = 6;

    fn deferred(&mut self) -> &mut Deferred<Self> {
        &mut self.deferred
    }

    fn weight(op: &Op) -> usize {
        elementwise::weight(op)
    }

    fn joins(node: &Node, root: &Node) -> bool {
        match node.step().as_deref() {
            Some(op) if matmul::is_matmul(op) => false,
            Some(Op::Full { .. }) => true,
            // What is broadcast would be computed more than once.
            _ => node.meta.shape.numel() == root.meta.shape.numel(),
        }
    }

    fn run_pattern(&mut self, root: &Rc<Node>) -> Option<Result<Stored>> {
        as_matmul(root, 2).map(|(op, operands)| self.run_matmul(&op, &operands, &root.meta))
    }

    /// None if the chain needs a new kernel, and the device has no room for more.
    fn run(&mut self, chain: &[Link<Self>]) -> Result<Option<Stored>> {
        let out = &chain[chain.len() - 1].node.meta;
        let states = Vec::from_iter(chain.iter().map(|it| (it.node.step(), it.node.outcome())));
        let mut reused = None;
        let mut steps = Vec::with_capacity(chain.len());
        for (it, (op, outcome)) in chain.iter().zip(&states) {
            if let Some(op) = op {
                steps.push(Step::Apply { op, inputs: &it.inputs, dtype: it.node.meta.dtype });
            } else if let Some(outcome) = outcome {
                let view = &outcome.as_ref().map_err(Error::clone)?.view;
                // A thread reads its own elements before it writes them, but narrow ones may share
                // a word that is changed in two steps.
                let fits = view.dtype == out.dtype
                    && (view.dtype.size() >= 4 || self.gpu.features.has_narrow_stores)
                    && view.numel() == out.shape.numel();
                if reused.is_none() && fits && it.outside == 0 && view.is_exclusive() {
                    reused = Some(view.with(Layout::packed(&out.shape)));
                }
                steps.push(Step::Load(view));
            }
        }
        let made =
            reused.map_or_else(|| self.allocate(&out.shape, out.dtype), Ok).and_then(|view| {
                let has_run = elementwise::run(self, &steps, &view, None)?;
                Ok(has_run.then_some(Stored { view, is_blank: false }))
            });
        made.map_err(|cause| match steps.last() {
            Some(Step::Apply { op, .. }) => cause.context(op.spec()),
            _ => cause,
        })
    }

    fn note_failure(&mut self, cause: &Error) {
        self.faults.first_failure.get_or_insert_with(|| cause.clone());
    }
}
