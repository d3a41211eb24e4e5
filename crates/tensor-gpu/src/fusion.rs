//! Defers element-wise ops until their result is needed, and then runs each chain as one kernel.
//!
//! What joins a kernel depends on which tensors are still held at that moment, and not on where
//! the client's batches ended. So a step that is repeated compiles nothing new.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use smallvec::SmallVec;
use tensor_ir::{BinaryOp, Layout, Meta, Op, Result};

use crate::context::Context;
use crate::kernels::elementwise::{self, Step};
use crate::kernels::matmul::{self, Product};
use crate::view::View;

/// The most [`elementwise::weight`] in one kernel.
const MAX_WEIGHT: usize = 64;
/// The most tensors that one kernel reads. With its output and its flags, any adapter binds them.
const MAX_LEAVES: usize = 6;

pub type Inputs = SmallVec<[Rc<Node>; 3]>;

/// A tensor's values, or how to get them.
pub struct Node {
    pub meta: Meta,
    state: RefCell<State>,
}

enum State {
    Done(Result<View>),
    /// Zeros, in buffers that have not been cleared. An upload that fills them spares that.
    Blank(View),
    Deferred {
        op: Op,
        inputs: Inputs,
        /// Of this op and the deferred ones behind it.
        weight: usize,
        /// The stored tensors that those hold on to. The pointers only tell them apart.
        leaves: SmallVec<[*const Node; MAX_LEAVES]>,
    },
}

/// The nodes that may still be deferred, oldest first.
#[derive(Default)]
pub struct Deferred(Vec<Weak<Node>>);

impl Node {
    pub fn stored(meta: Meta, view: View) -> Rc<Self> {
        Rc::new(Self { meta, state: RefCell::new(State::Done(Ok(view))) })
    }

    pub fn blank(meta: Meta, view: View) -> Rc<Self> {
        Rc::new(Self { meta, state: RefCell::new(State::Blank(view)) })
    }

    /// Its buffers, while nothing has cleared or written them.
    pub fn if_blank(&self) -> Option<View> {
        if let State::Blank(view) = &*self.state.borrow() { Some(view.clone()) } else { None }
    }

    fn weight(&self) -> usize {
        if let State::Deferred { weight, .. } = *self.state.borrow() { weight } else { 0 }
    }

    /// Its op, while it is deferred.
    fn deferred_op(&self) -> Option<std::cell::Ref<'_, Op>> {
        std::cell::Ref::filter_map(self.state.borrow(), |state| {
            if let State::Deferred { op, .. } = state { Some(op) } else { None }
        })
        .ok()
    }

    fn inputs(&self) -> std::cell::Ref<'_, [Rc<Node>]> {
        std::cell::Ref::map(self.state.borrow(), |state| {
            if let State::Deferred { inputs, .. } = state { &inputs[..] } else { &[] }
        })
    }
}

/// A node that a chain reaches.
struct Reached {
    node: Rc<Node>,
    /// Where its inputs are in the list.
    inputs: SmallVec<[usize; 3]>,
    /// How many of its holders are outside the chain.
    outside: usize,
}

/// Adds `node` to `list`, after what it is computed from, and gives its place.
fn reach(node: &Rc<Node>, list: &mut Vec<Reached>) -> usize {
    if let Some(at) = list.iter().position(|known| Rc::ptr_eq(&known.node, node)) {
        list[at].outside -= 1;
        return at;
    }
    let inputs = node.inputs().iter().map(|input| reach(input, list)).collect();
    list.push(Reached { outside: Rc::strong_count(node) - 1, node: node.clone(), inputs });
    list.len() - 1
}

/// If `node` is a deferred matmul with at most `depth` tensors added to it: its op, and its two
/// sides followed by those.
fn as_matmul(node: &Rc<Node>, depth: usize) -> Option<(Op, SmallVec<[Rc<Node>; 4]>)> {
    match (&*node.deferred_op()?, &*node.inputs()) {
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
    /// The result of an element-wise op or of a thin matmul, without running it yet.
    pub fn defer(&mut self, op: Op, inputs: Inputs, meta: Meta) -> Result<Rc<Node>> {
        for input in inputs.iter().filter(|input| input.if_blank().is_some()) {
            self.materialize(input)?;
        }
        let (weight, leaves) = loop {
            let (mut weight, mut leaves) =
                (elementwise::weight(&op), SmallVec::<[_; MAX_LEAVES]>::new());
            for input in &inputs {
                let mut add = |leaf| leaves.extend((!leaves.contains(&leaf)).then_some(leaf));
                match &*input.state.borrow() {
                    State::Done(Err(cause)) => return Err(cause.clone()),
                    State::Done(Ok(_)) | State::Blank(_) => add(Rc::as_ptr(input)),
                    State::Deferred { weight: more, leaves: theirs, .. } => {
                        weight += more;
                        theirs.iter().copied().for_each(add);
                    }
                }
            }
            if weight <= MAX_WEIGHT && leaves.len() <= MAX_LEAVES {
                break (weight, leaves);
            }
            self.materialize_heaviest(&inputs)?;
        };
        let node = Rc::new(Node {
            meta,
            state: RefCell::new(State::Deferred { op, inputs, weight, leaves }),
        });
        let list = &mut self.deferred.0;
        if list.len() == list.capacity() {
            list.retain(|node| node.upgrade().is_some_and(|node| node.weight() > 0));
            list.reserve(list.len() + MAX_WEIGHT);
        }
        list.push(Rc::downgrade(&node));
        Ok(node)
    }

    fn materialize_heaviest(&mut self, inputs: &[Rc<Node>]) -> Result<()> {
        inputs
            .iter()
            .max_by_key(|input| input.weight())
            .map_or(Ok(()), |input| self.materialize(input).map(drop))
    }

    /// Runs every deferred op whose result is still held. Failures stay with those results.
    pub fn materialize_all(&mut self) {
        // The latest first, since they take in those that only they hold.
        while let Some(node) = self.deferred.0.pop() {
            let _ = node.upgrade().map(|node| self.materialize(&node));
        }
    }

    /// The values of `node`, which are computed now if they were deferred.
    pub fn materialize(&mut self, node: &Rc<Node>) -> Result<View> {
        if let State::Done(outcome) = &*node.state.borrow() {
            return outcome.clone();
        }
        let outcome = self.compute(node);
        if let Err(cause) = &outcome {
            self.faults.first_failure.get_or_insert_with(|| cause.clone());
        }
        node.state.replace(State::Done(outcome.clone()));
        outcome
    }

    fn compute(&mut self, root: &Rc<Node>) -> Result<View> {
        if let Some(view) = root.if_blank() {
            return self.clear(&view).map(|()| view);
        } else if let Some((op, operands)) = as_matmul(root, 2) {
            let views = operands
                .iter()
                .map(|node| self.materialize(node))
                .collect::<Result<SmallVec<[_; 4]>>>()?;
            let product = Product::of(&op, &views[0], &views[1]);
            return matmul::matmul(self, product, &views[2..], &root.meta)
                .map_err(|cause| cause.context(op.spec()));
        }
        loop {
            let mut chain = Vec::with_capacity(root.weight() + MAX_LEAVES);
            reach(root, &mut chain);
            // What is held elsewhere, or is broadcast, would be computed more than once.
            let apart = |it: &&Reached| match it.node.deferred_op().as_deref() {
                None => false,
                Some(op) if matmul::is_matmul(op) => true,
                Some(Op::Full { .. }) => it.outside > 0,
                Some(_) => it.outside > 0 || it.node.meta.shape.numel() != root.meta.shape.numel(),
            };
            let first: Inputs =
                chain[..chain.len() - 1].iter().filter(apart).map(|it| it.node.clone()).collect();
            if first.is_empty()
                && chain.iter().filter(|it| it.node.weight() == 0).count() <= MAX_LEAVES
            {
                if let Some(made) = self.run(&chain, &root.meta)? {
                    return Ok(made);
                }
                // The device has no room for this chain's kernel, so each op runs alone.
                let earlier = Vec::from_iter(chain.drain(..).map(|it| it.node));
                for node in earlier.into_iter().filter(|node| !Rc::ptr_eq(node, root)) {
                    self.materialize(&node)?;
                }
                continue;
            }
            drop(chain);
            if first.is_empty() {
                self.materialize_heaviest(&root.inputs())?;
            }
            first.iter().try_for_each(|node| self.materialize(node).map(drop))?;
        }
    }

    /// None if the chain needs a new kernel, and there may be no more.
    fn run(&mut self, chain: &[Reached], out: &Meta) -> Result<Option<View>> {
        let (states, mut reused) =
            (Vec::from_iter(chain.iter().map(|it| it.node.state.borrow())), None);
        let mut steps = Vec::with_capacity(chain.len());
        for (it, state) in chain.iter().zip(&states) {
            steps.push(match &**state {
                State::Done(Err(cause)) => return Err(cause.clone()),
                State::Done(Ok(view)) | State::Blank(view) => {
                    // A thread reads its own elements before it writes them, but narrow ones may share
                    // a word that is changed in two steps.
                    let fits = view.dtype == out.dtype
                        && (view.dtype.size() >= 4 || self.gpu.features.has_narrow_stores)
                        && view.numel() == out.shape.numel();
                    if reused.is_none() && fits && it.outside == 0 && view.is_exclusive() {
                        reused = Some(view.with(Layout::packed(&out.shape)));
                    }
                    Step::Load(view)
                }
                State::Deferred { op, .. } => {
                    Step::Apply { op, inputs: &it.inputs, dtype: it.node.meta.dtype }
                }
            });
        }
        let made = reused
            .map_or_else(|| self.allocate(&out.shape, out.dtype), Ok)
            .and_then(|out| Ok(elementwise::run(self, &steps, &out, None)?.then_some(out)));
        made.map_err(|cause| match steps.last() {
            Some(Step::Apply { op, .. }) => cause.context(op.spec()),
            _ => cause,
        })
    }
}
