//! Optimizers. A step is ops on the parameters' own devices, in place, and reads nothing back.

mod adam;
mod sgd;
mod state;

use std::collections::HashSet;

pub use adam::{Adam, AdamLike, AdamW};
pub use sgd::Sgd;
pub use state::OptimizerState;
pub(crate) use state::{Entry, REMAINDER};
use tensor_core::{DType, Device, Error, Result, Tensor};

use crate::Parameter;

/// Changes parameters by their gradients.
pub trait Optimizer: Send + Sync {
    /// What it remembers from step to step.
    fn state(&self) -> &OptimizerState;

    /// The same, to change.
    fn state_mut(&mut self) -> &mut OptimizerState;

    /// Changes one weight, and the `slots` that are kept for it, in place. The state has already
    /// counted this step. A weight of half precision comes as `f32`.
    fn update(&self, weight: &mut Tensor, gradient: Tensor, slots: &[Parameter]) -> Result<()>;

    /// Unlike PyTorch's, it takes the gradients away, so no `zero_grad` is needed. It updates each
    /// parameter that has one.
    fn step(&mut self) -> Result<()> {
        self.state_mut().steps += 1;
        for index in 0..self.state().entries.len() {
            let Some(gradient) = self.state_mut().begin_update(index)? else { continue };
            let entry = &self.state().entries[index];
            entry.update(|weight| self.update(weight, gradient.upcast()?, &entry.slots))?;
        }
        Ok(())
    }

    /// Drops the gradients without a step.
    fn zero_grad(&self) {
        for entry in &self.state().entries {
            entry.parameter.value().take_grad();
        }
    }

    /// Sets the learning rate, as a [`Schedule`](crate::Schedule) calls for.
    fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        check_setting("learning rate", rate, 0.0..f64::INFINITY)?;
        self.state_mut().learning_rate = rate;
        Ok(())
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
    let mut total = first.clone();
    for (_, sum) in rest {
        total.add_(&sum.to_device(home)?)?;
    }
    let norm = total.sqrt()?;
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
