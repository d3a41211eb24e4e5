//! Dropout.

use tensor_core::{DType, Error, Result, Tensor};

use crate::{Mode, Module};

/// While training, zeroes elements at random, and scales the others to keep the mean.
#[derive(Clone, Debug, Module)]
pub struct Dropout {
    #[module(skip)]
    probability: f64,
    mode: Mode,
}

impl Dropout {
    /// A layer that zeroes an element with this `probability`.
    pub fn new(probability: f64) -> Result<Self> {
        if !(0.0..=1.0).contains(&probability) {
            return Err(Error::invalid(format!(
                "dropout: the probability {probability} is not from 0 to 1"
            )));
        }
        Ok(Self { probability, mode: Mode::default() })
    }

    /// Draws from the random numbers of `x`'s device.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.probability == 0.0 || !self.mode.is_training() {
            return Ok(x.clone());
        }
        let dropped = Tensor::rand(x.shape(), DType::F32, &x.device())?.lt(self.probability)?;
        let scale = if self.probability < 1.0 { 1.0 / (1.0 - self.probability) } else { 0.0 };
        x.mul(scale)?.masked_fill(&dropped, 0)
    }
}
