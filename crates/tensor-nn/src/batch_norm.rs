//! Normalization over a batch.

use tensor_core::{Device, Result, Tensor};

use crate::{Mode, Module, Parameter};

/// Unlike PyTorch's, it serves any rank and has no `num_batches_tracked`.
///
/// It brings each channel of `[batch, channels, ...]` to mean 0 and variance 1, then scales and
/// shifts it. Training uses the batch's own statistics, and evaluation their running averages.
#[derive(Clone, Debug, Module)]
pub struct BatchNorm {
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    #[module(skip)]
    momentum: f64,
    #[module(skip)]
    eps: f64,
    mode: Mode,
}

impl BatchNorm {
    /// A norm with a momentum of 0.1 and an eps of 1e-5.
    pub fn new(channels: usize, device: &Device) -> Result<Self> {
        let full = |value| Parameter::full(channels, value, device);
        Ok(Self::from_parameters(full(1.0)?, full(0.0)?, &full(0.0)?.value(), &full(1.0)?.value()))
    }

    /// The same, from tensors with a value for each channel.
    pub fn from_parameters(
        weight: impl Into<Parameter>,
        bias: impl Into<Parameter>,
        running_mean: &Tensor,
        running_var: &Tensor,
    ) -> Self {
        Self {
            weight: weight.into(),
            bias: bias.into(),
            running_mean: Parameter::frozen(running_mean),
            running_var: Parameter::frozen(running_var),
            momentum: 0.1,
            eps: 1e-5,
            mode: Mode::default(),
        }
    }

    /// How far each batch moves the running averages.
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// What is added to the variance.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Normalizes `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight.value();
        let bias = self.bias.value();
        if !self.mode.is_training() {
            let mean = self.running_mean.value();
            let var = self.running_var.value();
            return x.batch_norm(&mean, &var, Some(&weight), Some(&bias), self.eps);
        }
        let (y, mean, var) = x.batch_norm_train(Some(&weight), Some(&bias), self.eps)?;
        let count = x.numel() as f64 / mean.numel() as f64;
        self.update_average(&self.running_mean, &mean)?;
        // The running variance is unbiased, as PyTorch's is.
        self.update_average(&self.running_var, &var.detach().mul(count / (count - 1.0))?)?;
        Ok(y)
    }

    fn update_average(&self, average: &Parameter, batch: &Tensor) -> Result<()> {
        let kept = average.value_beside(batch)?.mul(1.0 - self.momentum)?;
        average.set(&kept.add(&batch.detach().mul(self.momentum)?)?)
    }
}
