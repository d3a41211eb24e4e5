//! Recurrent layers, with PyTorch's parameter names and gate order.

mod stack;

use stack::Stack;
use tensor_core::{Device, Result, Tensor};

use crate::Module;

/// The layout of an [`Lstm`] or a [`Gru`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct RnnOptions {
    layers: usize,
    bidirectional: bool,
    batch_first: bool,
    bias: bool,
    dropout: f64,
}

impl Default for RnnOptions {
    fn default() -> Self {
        Self { layers: 1, bidirectional: false, batch_first: false, bias: true, dropout: 0.0 }
    }
}

impl RnnOptions {
    /// How many layers are stacked. The default is 1.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Each layer also reads the sequence backwards, and joins the outputs of both directions.
    pub fn bidirectional(self) -> Self {
        Self { bidirectional: true, ..self }
    }

    /// Inputs and outputs are `[batch, length, size]`, and not `[length, batch, size]`. States keep
    /// their shape.
    pub fn batch_first(self) -> Self {
        Self { batch_first: true, ..self }
    }

    /// The layers have no biases.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// The dropout between layers while training. The default is none.
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    fn directions(&self) -> usize {
        if self.bidirectional { 2 } else { 1 }
    }
}

/// Long short-term memory. Its weights hold the input, forget, cell and output gates, in that order.
#[derive(Clone, Debug, Module)]
pub struct Lstm(#[module(flatten)] Stack);

impl Lstm {
    /// Layers with random weights, which take `inputs` features to `hidden` in each direction.
    pub fn new(inputs: usize, hidden: usize, options: RnnOptions, device: &Device) -> Result<Self> {
        Stack::new(4, inputs, hidden, options, device).map(Self).map_err(|e| e.context("lstm"))
    }

    /// Takes `[length, batch, inputs]` to `[length, batch, directions * hidden]` and the last hidden
    /// and cell states. Each state is `[layers * directions, batch, hidden]`, and starts as zeros
    /// unless it is given.
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<&(Tensor, Tensor)>,
    ) -> Result<(Tensor, (Tensor, Tensor))> {
        let step = |from_input: &Tensor, from_hidden: &Tensor, [_, cell]: &[Tensor; 2]| {
            let [input, forget, candidate, output] = gates(&from_input.add(from_hidden)?)?;
            let added = input.sigmoid()?.mul(&candidate.tanh()?)?;
            let cell = forget.sigmoid()?.mul(cell)?.add(&added)?;
            Ok([output.sigmoid()?.mul(&cell.tanh()?)?, cell])
        };
        let state = state.map(|(hidden, cell)| [hidden, cell]);
        let (y, [hidden, cell]) = self.0.run(x, state, step).map_err(|e| e.context("lstm"))?;
        Ok((y, (hidden, cell)))
    }
}

/// Gated recurrent units. Their weights hold the reset, update and new gates, in that order.
#[derive(Clone, Debug, Module)]
pub struct Gru(#[module(flatten)] Stack);

impl Gru {
    /// Layers with random weights, which take `inputs` features to `hidden` in each direction.
    pub fn new(inputs: usize, hidden: usize, options: RnnOptions, device: &Device) -> Result<Self> {
        Stack::new(3, inputs, hidden, options, device).map(Self).map_err(|e| e.context("gru"))
    }

    /// Takes `[length, batch, inputs]` to `[length, batch, directions * hidden]` and the last state.
    /// The state is `[layers * directions, batch, hidden]`, and starts as zeros unless it is given.
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let step = |from_input: &Tensor, from_hidden: &Tensor, [hidden]: &[Tensor; 1]| {
            let [input_reset, input_update, input_new] = gates(from_input)?;
            let [hidden_reset, hidden_update, hidden_new] = gates(from_hidden)?;
            let reset = input_reset.add(&hidden_reset)?.sigmoid()?;
            let update = input_update.add(&hidden_update)?.sigmoid()?;
            let new = reset.mul(&hidden_new)?.add(&input_new)?.tanh()?;
            Ok([hidden.sub(&new)?.mul(&update)?.add(&new)?])
        };
        let (y, [hidden]) =
            self.0.run(x, state.map(|hidden| [hidden]), step).map_err(|e| e.context("gru"))?;
        Ok((y, hidden))
    }
}

/// Cuts `[batch, N * hidden]` into its `N` gates.
fn gates<const N: usize>(all: &Tensor) -> Result<[Tensor; N]> {
    let gates = all.unflatten(1, [N, all.size(1)? / N])?.unbind(1)?;
    Ok(std::array::from_fn(|index| gates[index].clone()))
}
