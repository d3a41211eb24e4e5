//! Adam and AdamW.

use tensor_core::{Result, Tensor};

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

    /// The slots are decaying sums and not averages, which spares two passes over memory.
    fn update(&self, weight: &mut Tensor, mut gradient: Tensor, slots: &[Parameter]) -> Result<()> {
        let rate = self.state.learning_rate;
        match self.weight_decay {
            0.0 => {}
            decay if DECOUPLED => weight.mul_(1.0 - rate * decay)?,
            decay => gradient.add_(&weight.mul(decay)?)?,
        }
        slots[0].update(|sum| sum.mul_(self.betas[0]).and(sum.add_(&gradient)))?;
        let squares = { gradient }.pow(2)?;
        slots[1].update(|sum| sum.mul_(self.betas[1]).and(sum.add_(&{ squares })))?;

        // What turns each sum into an average without bias.
        let steps = self.state.parameter_steps() as f64;
        let [first, second] = self.betas.map(|beta| (1.0 - beta) / (1.0 - beta.powf(steps)));
        let mut divisor = slots[1].value().sqrt()?;
        divisor.add_(self.eps / second.sqrt())?;
        let mut change = (rate * first / second.sqrt() / divisor)?;
        change.mul_(&slots[0].value())?;
        weight.sub_(&change)
    }
}
