//! What an optimizer remembers from step to step.

use std::collections::HashSet;

use tensor_core::{DType, Error, Result, Tensor};

use super::check_setting;
use crate::Parameter;

/// The name of [`Entry::remainder`] among the slots.
pub(crate) const REMAINDER: &str = "remainder";

/// An optimizer's parameters, with all that a checkpoint keeps of it.
#[derive(Debug)]
pub struct OptimizerState {
    pub(crate) entries: Vec<Entry>,
    pub(crate) slot_names: &'static [&'static str],
    pub(crate) steps: u64,
    parameter_steps: u64,
    pub(crate) learning_rate: f64,
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub parameter: Parameter,
    /// Empty for a parameter that has been frozen from the start.
    pub slots: Vec<Parameter>,
    /// What a weight of half precision lacks of its value in `f32`. Without it, a change below the
    /// weight's last bit would be rounded away at every step.
    pub remainder: Option<Parameter>,
    /// How many steps have changed it.
    pub steps: u64,
}

impl Entry {
    /// The dtype of its slots.
    pub fn slot_dtype(&self) -> DType {
        match self.parameter.value().dtype() {
            DType::F16 | DType::BF16 => DType::F32,
            other => other,
        }
    }

    /// Gives it new slots of zeros.
    pub fn reset(&mut self, slot_names: &[&str]) -> Result<()> {
        let (weight, dtype) = (self.parameter.value(), self.slot_dtype());
        let zeros = || Tensor::zeros(weight.shape(), dtype, &weight.device()).map(Parameter::from);
        self.slots = slot_names.iter().map(|_| zeros()).collect::<Result<_>>()?;
        self.remainder = (dtype != weight.dtype()).then(zeros).transpose()?;
        Ok(())
    }

    /// Changes the weight, which `change` sees in the dtype of the slots.
    pub fn update(&self, change: impl FnOnce(&mut Tensor) -> Result<()>) -> Result<()> {
        let Some(remainder) = &self.remainder else { return self.parameter.update(change) };
        self.parameter.update(|weight| {
            let mut exact = (weight.to_dtype(DType::F32) + remainder.value())?;
            change(&mut exact)?;
            weight.slice_assign_(vec![0; weight.rank()], &exact.to_dtype(weight.dtype())?)?;
            remainder.set(&(exact - weight.to_dtype(DType::F32))?)
        })
    }
}

impl OptimizerState {
    /// The state for `parameters`, which are all trained from now on, but for those that are frozen
    /// or hold no floats. Each gets a tensor of zeros for each of `slot_names`, in `f32` if it has
    /// half precision. One that is listed twice counts once.
    pub fn new(
        parameters: impl IntoIterator<Item = (String, Parameter)>,
        slot_names: &'static [&'static str],
        learning_rate: f64,
    ) -> Result<Self> {
        check_setting("learning rate", learning_rate, 0.0..f64::INFINITY)?;
        let mut seen = HashSet::new();
        let mut entries = Vec::new();
        for (name, parameter) in parameters.into_iter().filter(|(_, it)| seen.insert(it.clone())) {
            parameter.train_unless_frozen()?;
            let mut entry = Entry { name, parameter, slots: Vec::new(), remainder: None, steps: 0 };
            if entry.parameter.is_trainable() {
                entry.reset(slot_names)?;
            }
            entries.push(entry);
        }
        if !entries.iter().any(|entry| entry.parameter.is_trainable()) {
            return Err(Error::invalid(
                "the optimizer has no parameter that is trained; all are frozen, or hold no floats",
            ));
        }
        Ok(Self { entries, slot_names, steps: 0, parameter_steps: 0, learning_rate })
    }

    /// How many steps were taken.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// In [`update`](super::Optimizer::update): how many steps, this one included, have had a
    /// gradient for that weight.
    pub fn parameter_steps(&self) -> u64 {
        self.parameter_steps
    }

    /// The learning rate.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// Takes the gradient of entry `index` and counts its step, if it has one.
    pub(super) fn begin_update(&mut self, index: usize) -> Result<Option<Tensor>> {
        let entry = &mut self.entries[index];
        let Some(gradient) = entry.parameter.value().take_grad() else { return Ok(None) };
        // One that was frozen at the start gets its slots here.
        if entry.slots.is_empty() && entry.remainder.is_none() {
            entry.reset(self.slot_names)?;
        }
        entry.steps += 1;
        self.parameter_steps = entry.steps;
        Ok(Some(gradient))
    }

    /// Each slot, under its parameter's name and its own.
    pub(crate) fn named_slots(&self) -> impl Iterator<Item = (String, Parameter)> {
        self.entries.iter().flat_map(|entry| {
            let remainder = entry.remainder.iter().map(|it| (&REMAINDER, it));
            let slots = self.slot_names.iter().zip(&entry.slots).chain(remainder);
            slots.map(|(slot, it)| (format!("{}.{slot}", entry.name), it.clone()))
        })
    }
}
