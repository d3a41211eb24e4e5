//! Dropout.

use tensor_core::{DType, Error, Result, Tensor};

use crate::{Members, Mode, Module};

/// While training, zeroes each element by chance, and scales the others to keep the mean.
#[derive(Clone, Debug)]
pub struct Dropout {
    chance: f64,
    mode: Mode,
}

impl Dropout {
    /// A layer that zeroes an element with this `chance`, from 0 to 1.
    pub fn new(chance: f64) -> Result<Self> {
        match (0.0..=1.0).contains(&chance) {
            true => Ok(Self { chance, mode: Mode::default() }),
            false => {
                Err(Error::invalid(format!("dropout: the chance {chance} is not from 0 to 1")))
            }
        }
    }

    /// Draws from the random numbers of `x`'s device.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.chance == 0.0 || !self.mode.is_training() {
            return Ok(x.clone());
        }
        let dropped = Tensor::rand(x.shape(), DType::F32, &x.device())?.lt(self.chance)?;
        x.mul(if self.chance < 1.0 { 1.0 / (1.0 - self.chance) } else { 0.0 })?
            .masked_fill(&dropped, 0)
    }
}

impl Module for Dropout {
    fn members(&self) -> Members {
        Members::default().mode(&self.mode)
    }
}
