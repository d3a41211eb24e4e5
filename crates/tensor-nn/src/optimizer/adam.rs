//! Adam and AdamW.

use tensor_core::{AdamParams, Error, Result, Tensor};

use super::{Optimizer, OptimizerState, check_setting};
use crate::Parameter;

/// [`Adam`] or [`AdamW`], which differ only in their weight decay.
#[derive(Debug)]
pub struct AdamLike<const DECOUPLED: bool> {
    state: OptimizerState,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
}

/// Adam. Its weight decay, none by default, is added to the gradient.
pub type Adam = AdamLike<false>;
/// AdamW. Its weight decay, 0.01 by default, shrinks the weight directly.
pub type AdamW = AdamLike<true>;

impl<const DECOUPLED: bool> AdamLike<DECOUPLED> {
    /// An optimizer for a module's [`named_parameters`](crate::Module::named_parameters), with
    /// betas of 0.9 and 0.999 and an eps of 1e-8.
    pub fn new(
        parameters: impl IntoIterator<Item = (String, Parameter)>,
        learning_rate: f64,
    ) -> Result<Self> {
        let state = OptimizerState::new(parameters, &["sum", "sum_of_squares"], learning_rate)?;
        Ok(Self {
            state,
            betas: [0.9, 0.999],
            eps: 1e-8,
            weight_decay: if DECOUPLED { 0.01 } else { 0.0 },
        })
    }

    /// How much of the gradients' average, and of their squares', each step keeps.
    pub fn with_betas(self, first: f64, second: f64) -> Result<Self> {
        Ok(Self {
            betas: [
                check_setting("first beta", first, 0.0..1.0)?,
                check_setting("second beta", second, 0.0..1.0)?,
            ],
            ..self
        })
    }

    /// What is added to the divisor.
    pub fn with_eps(self, eps: f64) -> Result<Self> {
        Ok(Self { eps: check_setting("eps", eps, 0.0..f64::INFINITY)?, ..self })
    }

    /// Sets the weight decay.
    pub fn with_weight_decay(self, weight_decay: f64) -> Result<Self> {
        Ok(Self {
            weight_decay: check_setting("weight decay", weight_decay, 0.0..f64::INFINITY)?,
            ..self
        })
    }
}

impl<const DECOUPLED: bool> Optimizer for AdamLike<DECOUPLED> {
    fn state(&self) -> &OptimizerState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut OptimizerState {
        &mut self.state
    }

    fn update(&self, weight: &mut Tensor, gradient: Tensor, slots: &[Parameter]) -> Result<()> {
        let params = AdamParams {
            rate: self.state.learning_rate,
            beta1: self.betas[0],
            beta2: self.betas[1],
            eps: self.eps,
            weight_decay: self.weight_decay,
            decoupled: DECOUPLED,
            // Checkpoints hold decaying sums.
            summed: true,
            step: self.state.parameter_steps(),
        };
        match slots {
            [first, second] if first != second => first.update(|first| {
                second.update(|second| weight.adam_step_([first, second], &gradient, params))
            }),
            _ => Err(Error::invalid("Adam needs two different slots for each weight")),
        }
    }
}
