//! Stochastic gradient descent.

use tensor_core::{Result, Tensor};

use super::{Optimizer, OptimizerState, check_setting};
use crate::Parameter;

/// Stochastic gradient descent, with momentum and weight decay as PyTorch has them.
#[derive(Debug)]
pub struct Sgd {
    state: OptimizerState,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// An optimizer for a module's [`named_parameters`](crate::Module::named_parameters). A
    /// `momentum` of 0 is none.
    pub fn new(
        parameters: impl IntoIterator<Item = (String, Parameter)>,
        learning_rate: f64,
        momentum: f64,
    ) -> Result<Self> {
        let slots: &[&str] =
            if check_setting("momentum", momentum, 0.0..1.0)? > 0.0 { &["velocity"] } else { &[] };
        Ok(Self {
            state: OptimizerState::new(parameters, slots, learning_rate)?,
            momentum,
            weight_decay: 0.0,
        })
    }

    /// Adds this much of each weight to its gradient.
    pub fn with_weight_decay(self, weight_decay: f64) -> Result<Self> {
        Ok(Self {
            weight_decay: check_setting("weight decay", weight_decay, 0.0..f64::INFINITY)?,
            ..self
        })
    }
}

impl Optimizer for Sgd {
    fn state(&self) -> &OptimizerState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut OptimizerState {
        &mut self.state
    }

    fn update(&self, weight: &mut Tensor, mut gradient: Tensor, slots: &[Parameter]) -> Result<()> {
        if self.weight_decay > 0.0 {
            gradient.add_(&weight.mul(self.weight_decay)?)?;
        }
        if let [velocity] = slots {
            velocity.update(|it| it.mul_(self.momentum).and(it.add_(&gradient)))?;
            gradient = velocity.value();
        }
        gradient.mul_(self.state.learning_rate)?;
        weight.sub_(&gradient)
    }
}
