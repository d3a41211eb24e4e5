//! Reverse-mode differentiation. It is recorded here, on the client, and the backward pass is
//! ordinary ops, so a device knows nothing of it.

mod decomposed;
mod elementwise;
mod graph;
mod mode;
mod rules;

use std::sync::Arc;

pub(crate) use decomposed::pullback;
use graph::Node;
pub(crate) use graph::{Backward, Edge};
pub use mode::{no_grad, no_grad_async};
pub(crate) use rules::{Derivative, each_input, keeping, upcasting};
use tensor_ir::Op;

use crate::{Result, Tensor};

impl Tensor {
    /// Unlike PyTorch's `requires_grad_`, it leaves this tensor as it is. The same values as a new
    /// leaf, whose gradient [`backward`](Self::backward) computes.
    ///
    /// ```
    /// # #[cfg(feature = "cpu")] {
    /// # use tensor_core::{Device, Tensor};
    /// let x = Tensor::from_vec(vec![1f32, 2., 3.], [3], &Device::cpu())?.require_grad()?;
    /// x.square()?.sum()?.backward()?;
    /// assert_eq!(x.grad().expect("it took part").to_vec::<f32>()?, [2., 4., 6.]);
    /// # }
    /// # Ok::<(), tensor_core::Error>(())
    /// ```
    pub fn require_grad(&self) -> Result<Self> {
        if !self.dtype().is_float() {
            return Err(self.misuse("require_grad", "only floats have gradients"));
        }
        Ok(Self(self.0.clone(), Some(Node::leaf())))
    }

    /// Whether this is a leaf, or was computed from one outside [`no_grad`].
    #[inline]
    pub fn requires_grad(&self) -> bool {
        self.1.is_some()
    }

    /// Unlike PyTorch's, it is a value of its own, which a later in-place op on this tensor does
    /// not change. It has the same elements, and no gradient flows through it.
    pub fn detach(&self) -> Self {
        Self::untracked(self.0.clone())
    }

    /// What [`backward`](Self::backward) has added up for this leaf. Clones of a leaf share it.
    pub fn grad(&self) -> Option<Self> {
        self.1.as_ref()?.leaf_gradient()?.lock().clone()
    }

    /// Takes the gradient away, so that the next [`backward`](Self::backward) starts from none.
    pub fn take_grad(&self) -> Option<Self> {
        self.1.as_ref()?.leaf_gradient()?.lock().take()
    }

    /// Adds to the gradient of this leaf.
    pub fn add_grad(&self, gradient: Self) -> Result<()> {
        self.check_gradient("add_grad", &gradient)?;
        let sum = self
            .1
            .as_ref()
            .and_then(Edge::leaf_gradient)
            .ok_or_else(|| self.misuse("add_grad", "it is no leaf"))?;
        graph::accumulate(&mut sum.lock(), gradient.detach())
    }

    /// Adds this one number's gradient to each leaf that it was computed from.
    ///
    /// It queues ops and reads nothing. What the graph has kept is freed on the way, so a second
    /// pass through the same ops is an error.
    pub fn backward(&self) -> Result<()> {
        if self.numel() != 1 {
            return Err(self.misuse(
                "backward",
                "it is not one number; reduce it with sum or mean, or use backward_with",
            ));
        }
        self.backward_with(&self.ones_like()?)
    }

    /// As [`backward`](Self::backward), from the `gradient` of a tensor of any shape.
    pub fn backward_with(&self, gradient: &Self) -> Result<()> {
        self.check_gradient("backward", gradient)?;
        let edge = self.1.as_ref().ok_or_else(|| self.misuse("backward", "it was not computed from a tensor that requires a gradient, or only inside no_grad"))?;
        no_grad(|| graph::backward(edge, gradient.detach()))
            .map_err(|cause| cause.context("backward"))
    }

    /// Gives `outputs` a gradient of your own with respect to `inputs`, as a custom op needs.
    ///
    /// `backward` gets the gradient of each float output, and gives one for each input, or none.
    /// It should hold only [`detach`](Self::detach)ed tensors.
    pub fn with_gradient(
        outputs: Vec<Self>,
        inputs: &[&Self],
        backward: impl FnOnce(Vec<Self>) -> Result<Vec<Option<Self>>> + Send + 'static,
    ) -> Vec<Self> {
        if !Self::are_recorded(inputs) {
            return outputs.iter().map(Self::detach).collect();
        }
        let floats = outputs.iter().filter(|output| output.dtype().is_float());
        let shapes: Vec<_> = floats.map(|output| (*output.0.meta(), output.device())).collect();
        let node = Node::op(
            inputs,
            false,
            Box::new(move |mut given| {
                given.resize(shapes.len(), None);
                let or_zeros = |(given, (meta, device)): (Option<Self>, &(tensor_ir::Meta, _))| {
                    given.map_or_else(|| Self::zeros(&*meta.shape, meta.dtype, device), Ok)
                };
                backward(given.into_iter().zip(&shapes).map(or_zeros).collect::<Result<_>>()?)
                    .map(Into::into)
            }),
        );
        let mut places = 0..;
        let track = |output: Self| {
            let edge = output
                .dtype()
                .is_float()
                .then(|| places.next())
                .flatten()
                .map(|place| Edge::new(Arc::clone(&node), place));
            Self(output.0, edge)
        };
        outputs.into_iter().map(track).collect()
    }

    fn check_gradient(&self, doing: &str, gradient: &Self) -> Result<()> {
        match gradient.0.meta() == self.0.meta() && gradient.0.client() == self.0.client() {
            true => Ok(()),
            false => Err(self.misuse(
                doing,
                format_args!("its gradient on {} cannot be {gradient:?}", self.device()),
            )),
        }
    }

    /// Whether an op on `inputs` has to be recorded.
    #[inline]
    pub(crate) fn are_recorded(inputs: &[&Self]) -> bool {
        inputs.iter().any(|input| input.requires_grad()) && mode::is_recording()
    }

    /// This tensor, as what `op` has made of `inputs` beside its `other` outputs.
    pub(crate) fn recorded(self, op: &Op, inputs: &[&Self], others: &[Self]) -> Result<Self> {
        if !(Self::are_recorded(inputs) && self.dtype().is_float()) {
            return Ok(self);
        }
        let backward = rules::rule(op, inputs, &self, others)?;
        Ok(Self(
            self.0,
            Some(Edge::new(Node::op(inputs, rules::is_transposition(op), backward), 0)),
        ))
    }
}
