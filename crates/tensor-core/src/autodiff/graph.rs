//! The record of what was computed from what. Walking it and dropping it are loops, so its depth
//! is no matter.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensor_ir::Meta;

use crate::{Error, Result, Tensor};

/// A gradient for each output or each input of an op; none stands for zeros.
pub type Gradients = SmallVec<[Option<Tensor>; 3]>;
/// From the outputs' gradients to the inputs'. It owns what the op has kept.
pub type Backward = Box<dyn FnOnce(Gradients) -> Result<Gradients> + Send>;

/// Where a tensor's gradient goes: one output of a node.
#[derive(Clone)]
pub struct Edge {
    node: Arc<Node>,
    output: usize,
}

pub struct Node {
    /// A node is made after all of its inputs, so falling numbers are a backward order.
    number: u64,
    is_transposition: bool,
    kind: Kind,
}

enum Kind {
    Leaf(Mutex<Option<Tensor>>),
    /// Empty once a backward pass has come through.
    Op(Mutex<Option<Record>>),
}

struct Record {
    /// Those that need a gradient, with the shape and dtype that it must have.
    inputs: SmallVec<[Option<(Edge, Meta)>; 2]>,
    backward: Backward,
}

impl Edge {
    pub fn new(node: Arc<Node>, output: usize) -> Self {
        Self { node, output }
    }

    pub fn leaf_gradient(&self) -> Option<&Mutex<Option<Tensor>>> {
        if let Kind::Leaf(gradient) = &self.node.kind { Some(gradient) } else { None }
    }

    pub fn is_last_of_leaf(&self) -> bool {
        self.leaf_gradient().is_some() && Arc::strong_count(&self.node) == 1
    }

    /// Whether the tensor is a view that swaps another's last two dimensions.
    pub fn is_transposition(&self) -> bool {
        self.node.is_transposition
    }
}

impl Node {
    fn new(kind: Kind, is_transposition: bool) -> Arc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { number: MADE.fetch_add(1, Ordering::Relaxed), is_transposition, kind })
    }

    pub fn leaf() -> Edge {
        Edge::new(Self::new(Kind::Leaf(Mutex::new(None)), false), 0)
    }

    pub fn op(inputs: &[&Tensor], is_transposition: bool, backward: Backward) -> Arc<Self> {
        let inputs = inputs.iter().map(|input| Some((input.1.clone()?, *input.0.meta()))).collect();
        Self::new(Kind::Op(Mutex::new(Some(Record { inputs, backward }))), is_transposition)
    }

    /// Drops the record, and gives the nodes that it held.
    fn take_inputs(&mut self) -> impl Iterator<Item = Arc<Self>> + use<> {
        let record =
            if let Kind::Op(record) = &mut self.kind { record.get_mut().take() } else { None };
        record.into_iter().flat_map(|record| record.inputs).flatten().map(|(edge, _)| edge.node)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let mut held: Vec<_> = self.take_inputs().collect();
        while let Some(node) = held.pop() {
            held.extend(Arc::into_inner(node).into_iter().flat_map(|mut last| last.take_inputs()));
        }
    }
}

pub fn accumulate(sum: &mut Option<Tensor>, gradient: Tensor) -> Result<()> {
    match sum {
        Some(sum) => sum.add_(&gradient)?,
        None => *sum = Some(gradient),
    }
    Ok(())
}

/// Sums `gradient` over what `input` was broadcast along, and gives it that dtype.
fn fit(gradient: Tensor, input: &Meta) -> Result<Tensor> {
    if gradient.0.meta() == input {
        return Ok(gradient);
    }
    let wrong = || {
        Error::invalid(format!(
            "a gradient of {} does not fit its input, {input}",
            gradient.0.meta()
        ))
    };
    let added = gradient.rank().checked_sub(input.shape.len()).ok_or_else(wrong)?;
    let spread = (0..gradient.rank())
        .filter(|dim| *dim < added || input.shape[dim - added] != gradient.shape()[*dim]);
    let spread: SmallVec<[usize; 8]> = spread.collect();
    if spread.iter().any(|dim| *dim >= added && input.shape[dim - added] != 1) {
        return Err(wrong());
    }
    let summed = if spread.is_empty() { gradient } else { gradient.sum_dim(&spread[..], false)? };
    summed.reshape(&*input.shape)?.to_dtype(input.dtype)
}

pub fn backward(root: &Edge, gradient: Tensor) -> Result<()> {
    let mut waiting = BTreeMap::<u64, (Arc<Node>, Gradients)>::new();
    let send = |waiting: &mut BTreeMap<_, (_, Gradients)>, Edge { node, output }, gradient| {
        let (_, sums) = waiting.entry(node.number).or_insert((node, Gradients::new()));
        sums.resize(sums.len().max(output + 1), None);
        accumulate(&mut sums[output], gradient)
    };
    send(&mut waiting, root.clone(), gradient)?;
    // Leaves get theirs at the end, so that a pass which fails changes none.
    let mut leaves = Vec::new();
    while let Some((_, (node, gradients))) = waiting.pop_last() {
        let Kind::Op(record) = &node.kind else {
            leaves.push((Edge::new(node, 0), gradients));
            continue;
        };
        let freed = || {
            Error::invalid(
                "an earlier backward has freed this graph; compute the result again, or detach what it reuses",
            )
        };
        let Record { inputs, backward } = record.lock().take().ok_or_else(freed)?;
        let gradients = backward(gradients)?;
        if gradients.len() != inputs.len() {
            return Err(Error::invalid(format!(
                "{} gradients were given for {} inputs",
                gradients.len(),
                inputs.len()
            )));
        }
        for ((edge, meta), gradient) in
            inputs.into_iter().zip(gradients).filter_map(|(input, gradient)| input.zip(gradient))
        {
            send(&mut waiting, edge, fit(gradient.detach(), &meta)?)?;
        }
    }
    for (leaf, mut gradients) in leaves {
        leaf.leaf_gradient()
            .zip(gradients.pop().flatten())
            .map_or(Ok(()), |(sum, gradient)| accumulate(&mut sum.lock(), gradient))?;
    }
    Ok(())
}
