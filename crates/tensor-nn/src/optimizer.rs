//! Optimizers. A step is ops on the parameters' own devices, in place, and reads nothing back.

mod adam;
mod sgd;

use std::collections::HashSet;

pub use adam::{Adam, AdamLike, AdamW};
pub use sgd::Sgd;
use tensor_core::{DType, Device, Error, Result, Tensor};

use crate::Parameter;

/// Changes parameters by their gradients.
pub trait Optimizer: Send + Sync {
    /// What it remembers from step to step.
    fn state(&self) -> &OptimizerState;

    /// The same, to change.
    fn state_mut(&mut self) -> &mut OptimizerState;

    /// Changes one weight, and the `slots` that are kept for it, in place. The state has already
    /// counted this step.
    fn update(&self, weight: &mut Tensor, gradient: Tensor, slots: &[Parameter]) -> Result<()>;

    /// Changes each parameter that has a gradient, and takes that away.
    fn step(&mut self) -> Result<()> {
        self.state_mut().steps += 1;
        self.state().entries.iter().try_for_each(|Entry { parameter, slots, .. }| {
            parameter.update(|weight| {
                weight.take_grad().map_or(Ok(()), |gradient| self.update(weight, gradient, slots))
            })
        })
    }

    /// Drops the gradients without a step.
    fn zero_grad(&self) {
        self.state().entries.iter().for_each(|entry| drop(entry.parameter.value().take_grad()));
    }

    /// Sets the learning rate, as a [`Schedule`](crate::Schedule) calls for.
    fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        check_setting("learning rate", rate, 0.0..f64::INFINITY)?;
        self.state_mut().learning_rate = rate;
        Ok(())
    }
}

/// An optimizer's parameters, with all that a checkpoint keeps of it.
#[derive(Debug)]
pub struct OptimizerState {
    entries: Vec<Entry>,
    slot_names: &'static [&'static str],
    pub(crate) steps: u64,
    pub(crate) learning_rate: f64,
}

#[derive(Debug)]
struct Entry {
    name: String,
    parameter: Parameter,
    slots: Vec<Parameter>,
}

impl OptimizerState {
    /// The state for those of `parameters` that are trained. Each gets a tensor of zeros like
    /// itself for each of `slot_names`. One that is listed twice counts once.
    pub fn new(
        parameters: impl IntoIterator<Item = (String, Parameter)>,
        slot_names: &'static [&'static str],
        learning_rate: f64,
    ) -> Result<Self> {
        let mut seen = HashSet::new();
        let trained = parameters
            .into_iter()
            .filter(|(_, parameter)| parameter.is_trainable() && seen.insert(parameter.clone()));
        let entry = |(name, parameter): (String, Parameter)| {
            let slots = slot_names
                .iter()
                .map(|_| parameter.value().zeros_like().map(Parameter::from))
                .collect::<Result<_>>()?;
            Ok(Entry { name, parameter, slots })
        };
        let entries = trained.map(entry).collect::<Result<Vec<_>>>()?;
        if entries.is_empty() {
            return Err(Error::invalid(
                "the optimizer has no parameter that is trained; make them with Parameter::new",
            ));
        }
        check_setting("learning rate", learning_rate, 0.0..f64::INFINITY)?;
        Ok(Self { entries, slot_names, steps: 0, learning_rate })
    }

    /// How many steps were taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The learning rate.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// Each slot, under its parameter's name and its own.
    pub(crate) fn named_slots(&self) -> impl Iterator<Item = (String, Parameter)> {
        self.entries.iter().flat_map(|entry| {
            self.slot_names
                .iter()
                .zip(&entry.slots)
                .map(|(slot, it)| (format!("{}.{slot}", entry.name), it.clone()))
        })
    }
}

fn check_setting(name: &str, value: f64, range: std::ops::Range<f64>) -> Result<f64> {
    range
        .contains(&value)
        .then_some(value)
        .ok_or_else(|| Error::invalid(format!("the {name} is {value}, and must lie in {range:?}")))
}

/// Scales the gradients down until their joint Euclidean norm is at most `limit`, and gives the
/// norm that they had. They may be on several devices, and nothing is read back.
pub fn clip_grad_norm(parameters: &[(String, Parameter)], limit: f64) -> Result<Tensor> {
    check_setting("limit of the norm", limit, 0.0..f64::MAX)?;
    let mut seen = HashSet::new();
    let weights: Vec<_> =
        parameters.iter().filter(|(_, it)| seen.insert(it)).map(|(_, it)| it.value()).collect();
    let mut sums: Vec<(Device, Tensor)> = Vec::new();
    for gradient in weights.iter().filter_map(Tensor::grad) {
        let squares = gradient.to_dtype(DType::F32)?.square()?.sum()?;
        match sums.iter_mut().find(|(device, _)| *device == squares.device()) {
            Some((_, sum)) => sum.add_(&squares)?,
            None => sums.push((squares.device(), squares)),
        }
    }
    let ((home, first), rest) = sums.split_first().ok_or_else(|| {
        Error::invalid("clip_grad_norm: no parameter has a gradient; call backward first")
    })?;
    let norm = rest
        .iter()
        .try_fold(first.clone(), |total, (_, sum)| total + sum.to_device(home))?
        .sqrt()?;
    let scale = (limit / norm.add(1e-6)?)?.minimum(1)?;
    for (device, _) in &sums {
        let scale = scale.to_device(device)?;
        for weight in weights.iter().filter(|weight| weight.device() == *device) {
            let Some(mut gradient) = weight.take_grad() else { continue };
            gradient.mul_(&scale.to_dtype(weight.dtype())?)?;
            weight.add_grad(gradient)?;
        }
    }
    Ok(norm)
}
