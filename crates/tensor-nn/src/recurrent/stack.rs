//! What recurrent layers share: their weights, and the loops over layers, directions and time.

use tensor_core::{DType, Device, Error, Result, Tensor};

use super::RnnOptions;
use crate::{Dropout, Members, Module, Parameter};

#[derive(Clone, Debug)]
pub struct Stack {
    /// For each layer, the forward direction and then any reverse one.
    cells: Vec<Cell>,
    dropout: Dropout,
    inputs: usize,
    hidden: usize,
    options: RnnOptions,
}

#[derive(Clone, Debug)]
struct Cell {
    weight_ih: Parameter,
    weight_hh: Parameter,
    bias_ih: Option<Parameter>,
    bias_hh: Option<Parameter>,
}

impl Module for Stack {
    fn members(&self) -> Members {
        let mut members = Members::default().module("dropout", &self.dropout);
        for (layer, cells) in self.cells.chunks(self.options.directions()).enumerate() {
            for (cell, suffix) in cells.iter().zip(["", "_reverse"]) {
                members = members
                    .parameter(format!("weight_ih_l{layer}{suffix}"), &cell.weight_ih)
                    .parameter(format!("weight_hh_l{layer}{suffix}"), &cell.weight_hh)
                    .parameter(format!("bias_ih_l{layer}{suffix}"), &cell.bias_ih)
                    .parameter(format!("bias_hh_l{layer}{suffix}"), &cell.bias_hh);
            }
        }
        members
    }
}

impl Stack {
    pub fn new(
        gates: usize,
        inputs: usize,
        hidden: usize,
        options: RnnOptions,
        device: &Device,
    ) -> Result<Self> {
        if options.layers == 0 || hidden == 0 {
            return Err(Error::invalid("it needs at least one layer and one hidden feature"));
        }
        let dropout = Dropout::new(options.dropout)?;
        let rows = hidden.saturating_mul(gates);
        let weight = |columns| Parameter::uniform([rows, columns], hidden, device);
        let bias = || options.bias.then(|| Parameter::uniform([rows], hidden, device)).transpose();
        let mut cells = Vec::new();
        for layer in 0..options.layers {
            let columns = if layer == 0 { inputs } else { hidden * options.directions() };
            for _ in 0..options.directions() {
                cells.push(Cell {
                    weight_ih: weight(columns)?,
                    weight_hh: weight(hidden)?,
                    bias_ih: bias()?,
                    bias_hh: bias()?,
                });
            }
        }
        Ok(Self { cells, dropout, inputs, hidden, options })
    }

    /// The last layer's outputs, and the last state. A state has `N` parts, of which the first is
    /// the output. `step` gives the next from the projected input, the projected output and the state.
    pub fn run<const N: usize>(
        &self,
        x: &Tensor,
        initial: Option<[&Tensor; N]>,
        step: impl Fn(&Tensor, &Tensor, &[Tensor; N]) -> Result<[Tensor; N]>,
    ) -> Result<(Tensor, [Tensor; N])> {
        let time = usize::from(self.options.batch_first);
        if x.rank() != 3 || x.shape()[2] != self.inputs || x.shape()[time] == 0 {
            let leading = ["length, batch", "batch, length"][time];
            return Err(Error::invalid(format!(
                "{x:?} is not [{leading}, {}] with a length of at least 1",
                self.inputs
            )));
        }
        let shape = [self.cells.len(), x.shape()[1 - time], self.hidden];
        let initial = match initial {
            Some(parts) => parts.map(Tensor::clone),
            None => {
                let zeros = Tensor::zeros(shape, x.dtype(), &x.device())?;
                std::array::from_fn(|_| zeros.clone())
            }
        };
        if let Some(part) = initial.iter().find(|part| part.shape() != shape) {
            return Err(Error::invalid(format!("the state {part:?} is not {shape:?}")));
        }

        let mut x = x.clone();
        let mut last = Vec::new();
        for (layer, cells) in self.cells.chunks(self.options.directions()).enumerate() {
            if layer > 0 {
                x = self.dropout.forward(&x)?;
            }
            let mut outputs = Vec::new();
            for (cell, is_reverse) in cells.iter().zip([false, true]) {
                let mut state = parts(|part| initial[part].select(0, last.len()))?;
                outputs.push(cell.scan(&x, time, is_reverse, &mut state, &step)?);
                last.push(state);
            }
            x = Tensor::cat(&outputs, 2)?;
        }
        let stacked = |part| Tensor::stack(&Vec::from_iter(last.iter().map(|it| &it[part])), 0);
        Ok((x, parts(stacked)?))
    }
}

impl Cell {
    /// Steps `state` through dimension `time` of `x`, and gives the outputs in `x`'s order.
    fn scan<const N: usize>(
        &self,
        x: &Tensor,
        time: usize,
        is_reverse: bool,
        state: &mut [Tensor; N],
        step: impl Fn(&Tensor, &Tensor, &[Tensor; N]) -> Result<[Tensor; N]>,
    ) -> Result<Tensor> {
        let bias =
            |bias: &Option<Parameter>| bias.as_ref().map(|it| it.value_beside(x)).transpose();
        let bias_hh = bias(&self.bias_hh)?;
        let mut weight_hh = self.weight_hh.value().t()?;
        // Its gradient is a sum over all steps, which half precision would round at each.
        if weight_hh.requires_grad() && x.dtype() == DType::F32 {
            weight_hh = weight_hh.upcast()?;
        }
        // The inputs of all steps are one matmul.
        let projected = affine(x, &self.weight_ih.value().t()?, bias(&self.bias_ih)?.as_ref())?;
        let mut inputs = projected.unbind(time)?;
        if is_reverse {
            inputs.reverse();
        }
        let mut outputs = Vec::new();
        for input in inputs {
            *state = step(&input, &affine(&state[0], &weight_hh, bias_hh.as_ref())?, state)?;
            outputs.push(state[0].clone());
        }
        if is_reverse {
            outputs.reverse();
        }
        Tensor::stack(&outputs, time)
    }
}

fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let y = x.matmul(weight)?;
    match bias {
        Some(bias) => y.add(bias),
        None => Ok(y),
    }
}

/// A state whose parts are made by their index.
fn parts<const N: usize>(part: impl Fn(usize) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let parts = (0..N).map(part).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| parts[index].clone()))
}
