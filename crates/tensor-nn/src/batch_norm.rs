//! Normalisation over a batch.

use tensor_core::{DType, Device, Error, Result, Tensor};

use crate::norm::filled;
use crate::{Members, Mode, Module, Parameter};

/// Brings each channel of `[batch, channels, ...]` to mean 0 and variance 1, then scales and shifts
/// it. Training uses the batch's own statistics, and evaluation their running averages.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_var: Parameter,
    momentum: f64,
    eps: f64,
    mode: Mode,
}

impl BatchNorm {
    /// A norm with a momentum of 0.1 and an eps of 1e-5.
    pub fn new(channels: usize, device: &Device) -> Result<Self> {
        let running = |value: f64| {
            Tensor::full([channels], value, DType::F32, device).map(|it| Parameter::frozen(&it))
        };
        Ok(Self {
            weight: filled(channels, 1.0, device)?,
            bias: filled(channels, 0.0, device)?,
            running_mean: running(0.0)?,
            running_var: running(1.0)?,
            momentum: 0.1,
            eps: 1e-5,
            mode: Mode::default(),
        })
    }

    /// How far each batch moves the running averages.
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// What is added to the variance.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Normalises `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let channels = self.weight.value().numel();
        let count = x.numel() / channels.max(1);
        if x.shape().get(1) != Some(&channels) || (self.mode.is_training() && count < 2) {
            return Err(Error::invalid(format!(
                "batch_norm: {x:?} is not [batch, {channels}, ...] with several values in each channel"
            )));
        }
        let others: Vec<_> = (0..x.rank()).filter(|dim| *dim != 1).collect();
        let by_channel = |values: Tensor| {
            values.reshape(Vec::from_iter(
                (0..x.rank()).map(|dim| if dim == 1 { channels } else { 1 }),
            ))
        };
        let (centred, variance) = if self.mode.is_training() {
            let mean = x.mean_dim(&others[..], false)?;
            let centred = x.sub(&by_channel(mean.clone())?)?;
            let variance = centred.square()?.mean_dim(&others[..], false)?;
            for (running, seen, scale) in [
                (&self.running_mean, &mean, 1.0),
                (&self.running_var, &variance, count as f64 / (count - 1) as f64),
            ] {
                running.update(|it| {
                    it.mul_(1.0 - self.momentum).and(it.add_(&seen.mul(scale * self.momentum)?))
                })?;
            }
            (centred, variance)
        } else {
            (x.sub(&by_channel(self.running_mean.value())?)?, self.running_var.value())
        };
        let scale = variance.add(self.eps)?.rsqrt()?.mul(&self.weight.value())?;
        centred * by_channel(scale)? + by_channel(self.bias.value())?
    }
}

impl Module for BatchNorm {
    fn members(&self) -> Members {
        let trained =
            Members::default().parameter("weight", &self.weight).parameter("bias", &self.bias);
        trained
            .parameter("running_mean", &self.running_mean)
            .parameter("running_var", &self.running_var)
            .mode(&self.mode)
    }
}
