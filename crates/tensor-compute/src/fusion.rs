//! Plans fusion: defers ops until their result is needed, and finds the chain that one kernel runs.
//!
//! What joins a kernel depends on which tensors are still held at that moment. A result that only
//! the chain holds is never stored.

use std::cell::{Cell, Ref, RefCell};
use std::rc::{Rc, Weak};

use smallvec::SmallVec;
use tensor_ir::{Error, Meta, Result};

use crate::runner::guarded;

/// The inputs of a deferred op.
pub type Inputs<F> = SmallVec<[Rc<Node<F>>; 3]>;

/// A tensor's values, or how to get them.
pub struct Node<F: Fuser> {
    /// Its shape and dtype.
    pub meta: Meta,
    state: RefCell<State<F>>,
    /// Whether a deferred op has taken it as an input.
    is_input: Cell<bool>,
}

enum State<F: Fuser> {
    Done(Result<F::Value>),
    Deferred {
        step: F::Step,
        inputs: Inputs<F>,
        /// Of this op and the deferred ones behind it.
        weight: usize,
        /// The stored tensors that those hold on to. The pointers only tell them apart.
        leaves: SmallVec<[*const Node<F>; 6]>,
    },
}

/// The nodes that may still be deferred, oldest first.
pub struct Deferred<F: Fuser>(Vec<Weak<Node<F>>>);

impl<F: Fuser> Default for Deferred<F> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<F: Fuser> Deferred<F> {
    /// Whether nothing has been deferred since all was last run.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<F: Fuser> Node<F> {
    /// A node whose values exist.
    pub fn stored(meta: Meta, value: F::Value) -> Rc<Self> {
        Self::new(meta, State::Done(Ok(value)))
    }

    fn new(meta: Meta, state: State<F>) -> Rc<Self> {
        Rc::new(Self { meta, state: RefCell::new(state), is_input: Cell::new(false) })
    }

    /// Its values, or why it has none. None while it is deferred.
    pub fn outcome(&self) -> Option<Ref<'_, Result<F::Value>>> {
        Ref::filter_map(self.state.borrow(), |state| match state {
            State::Done(outcome) => Some(outcome),
            State::Deferred { .. } => None,
        })
        .ok()
    }

    /// Gives it `outcome` in place of what it has.
    pub fn set(&self, outcome: Result<F::Value>) {
        self.state.replace(State::Done(outcome));
    }

    /// Its op, while it is deferred.
    pub fn step(&self) -> Option<Ref<'_, F::Step>> {
        Ref::filter_map(self.state.borrow(), |state| match state {
            State::Deferred { step, .. } => Some(step),
            State::Done(_) => None,
        })
        .ok()
    }

    /// The inputs of that op.
    pub fn inputs(&self) -> Ref<'_, [Rc<Self>]> {
        Ref::map(self.state.borrow(), |state| match state {
            State::Deferred { inputs, .. } => &inputs[..],
            State::Done(_) => &[],
        })
    }

    fn weight(&self) -> usize {
        if let State::Deferred { weight, .. } = *self.state.borrow() { weight } else { 0 }
    }
}

/// A node of a chain: a stored tensor, or an op on earlier links.
pub struct Link<F: Fuser> {
    /// The node.
    pub node: Rc<Node<F>>,
    /// Where its inputs are in the chain.
    pub inputs: SmallVec<[usize; 3]>,
    /// How many of its holders are outside the chain.
    pub outside: usize,
}

/// Adds `node` to `chain`, after what it is computed from, and gives its place.
fn reach<F: Fuser>(node: &Rc<Node<F>>, chain: &mut Vec<Link<F>>) -> usize {
    if let Some(at) = chain.iter().position(|known| Rc::ptr_eq(&known.node, node)) {
        chain[at].outside -= 1;
        return at;
    }
    let inputs = node.inputs().iter().map(|input| reach(input, chain)).collect();
    chain.push(Link { outside: Rc::strong_count(node) - 1, node: node.clone(), inputs });
    chain.len() - 1
}

/// A backend's session that runs chains of ops as one kernel.
pub trait Fuser: Sized {
    /// A stored tensor.
    type Value: Clone;
    /// A deferred op.
    type Step;

    /// The most [`weight`](Self::weight) in one kernel.
    const MAX_WEIGHT: usize;
    /// The most stored tensors that one kernel reads.
    const MAX_LEAVES: usize;

    /// The session's list.
    fn deferred(&mut self) -> &mut Deferred<Self>;

    /// How much of a kernel an op takes up: at least 1.
    fn weight(step: &Self::Step) -> usize;

    /// Whether the kernel of `root` can compute the deferred `node`, which nothing else holds.
    fn joins(node: &Node<Self>, root: &Node<Self>) -> bool;

    /// Runs the kernel that gives the last link's values. With none, each op runs alone instead.
    fn run(&mut self, chain: &[Link<Self>]) -> Result<Option<Self::Value>>;

    /// Computes `root`, if it and the ops behind it are a pattern that has a kernel of its own.
    fn run_pattern(&mut self, _root: &Rc<Node<Self>>) -> Option<Result<Self::Value>> {
        None
    }

    /// Notes that a deferred op has failed.
    fn note_failure(&mut self, cause: &Error);

    /// The result of an op, without running it yet.
    fn defer(
        &mut self,
        step: Self::Step,
        inputs: Inputs<Self>,
        meta: Meta,
    ) -> Result<Rc<Node<Self>>> {
        let (weight, leaves) = loop {
            let mut weight = Self::weight(&step);
            let mut leaves = SmallVec::new();
            for input in &inputs {
                let mut add = |leaf| leaves.extend((!leaves.contains(&leaf)).then_some(leaf));
                match &*input.state.borrow() {
                    State::Done(Err(cause)) => return Err(cause.clone()),
                    State::Done(Ok(_)) => add(Rc::as_ptr(input)),
                    State::Deferred { weight: more, leaves: theirs, .. } => {
                        weight += more;
                        theirs.iter().copied().for_each(add);
                    }
                }
            }
            if weight <= Self::MAX_WEIGHT && leaves.len() <= Self::MAX_LEAVES {
                break (weight, leaves);
            }
            materialize_heaviest(self, &inputs)?;
        };
        inputs.iter().for_each(|input| input.is_input.set(true));
        let node = Node::new(meta, State::Deferred { step, inputs, weight, leaves });
        let list = &mut self.deferred().0;
        if list.len() == list.capacity() {
            list.retain(|node| node.upgrade().is_some_and(|node| node.weight() > 0));
            list.reserve(list.len() + Self::MAX_WEIGHT);
        }
        list.push(Rc::downgrade(&node));
        Ok(node)
    }

    /// The values of `node`, which are computed now if they were deferred.
    fn materialize(&mut self, node: &Rc<Node<Self>>) -> Result<Self::Value> {
        if let Some(outcome) = node.outcome() {
            return outcome.clone();
        }
        let outcome = guarded(|| self.run_pattern(node).unwrap_or_else(|| compute(self, node)));
        if let Err(cause) = &outcome {
            self.note_failure(cause);
        }
        node.set(outcome.clone());
        outcome
    }

    /// Runs every deferred op whose result is still held. Failures stay with those results.
    #[inline]
    fn materialize_all(&mut self) {
        if self.deferred().is_empty() {
            return;
        }
        // The ends of chains run in the program's order, so that memory is freed as early as it would
        // be. Of the rest the latest run first, since they take in those that only they hold.
        let list = std::mem::take(&mut self.deferred().0);
        let ends = list.iter().filter_map(Weak::upgrade).filter(|node| !node.is_input.get());
        for node in ends.chain(list.iter().rev().filter_map(Weak::upgrade)) {
            let _ = self.materialize(&node);
        }
    }
}

fn materialize_heaviest<F: Fuser>(fuser: &mut F, inputs: &[Rc<Node<F>>]) -> Result<()> {
    let heaviest = inputs.iter().max_by_key(|input| input.weight());
    heaviest.map_or(Ok(()), |input| fuser.materialize(input).map(drop))
}

fn compute<F: Fuser>(fuser: &mut F, root: &Rc<Node<F>>) -> Result<F::Value> {
    loop {
        let mut chain = Vec::with_capacity(root.weight() + F::MAX_LEAVES);
        reach(root, &mut chain);
        // What is held elsewhere would be computed more than once.
        let is_apart =
            |it: &&Link<F>| it.node.weight() > 0 && (it.outside > 0 || !F::joins(&it.node, root));
        let earlier = &chain[..chain.len() - 1];
        let first: Inputs<F> = earlier.iter().filter(is_apart).map(|it| it.node.clone()).collect();
        let leaves = chain.iter().filter(|it| it.node.weight() == 0).count();
        if first.is_empty() && leaves <= F::MAX_LEAVES {
            if let Some(made) = fuser.run(&chain)? {
                return Ok(made);
            }
            chain.pop();
            for link in chain {
                fuser.materialize(&link.node)?;
            }
            continue;
        }
        drop(chain);
        if first.is_empty() {
            materialize_heaviest(fuser, &root.inputs())?;
        }
        first.iter().try_for_each(|node| fuser.materialize(node).map(drop))?;
    }
}
