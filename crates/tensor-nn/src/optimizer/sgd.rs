//! Stochastic gradient descent.

use tensor_core::{Result, SgdParams, Tensor};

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

    fn update(&self, weight: &mut Tensor, gradient: Tensor, slots: &[Parameter]) -> Result<()> {
        let params = SgdParams {
            rate: self.state.learning_rate,
            momentum: self.momentum,
            dampening: 0.0,
            weight_decay: self.weight_decay,
            nesterov: false,
        };
        match slots {
            [velocity] => velocity.update(|it| weight.sgd_step_(Some(it), &gradient, params)),
            _ => weight.sgd_step_(None, &gradient, params),
        }
    }
}
