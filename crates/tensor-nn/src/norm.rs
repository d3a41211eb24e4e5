//! Norms that take their statistics from each sample alone.

use tensor_core::{Device, Error, Result, Tensor};

use crate::{Module, Parameter};

/// Unlike PyTorch's, it spans only the last dimension. It is [`Tensor::layer_norm`] with its
/// parameters.
#[derive(Clone, Debug, Module)]
pub struct LayerNorm {
    weight: Parameter,
    bias: Option<Parameter>,
    #[module(skip)]
    eps: f64,
}

impl LayerNorm {
    /// A norm that starts with a weight of ones and a bias of zeros.
    pub fn new(size: usize, eps: f64, device: &Device) -> Result<Self> {
        let weight = Parameter::full(size, 1.0, device)?;
        Ok(Self::from_parameters(weight, Some(Parameter::full(size, 0.0, device)?), eps))
    }

    /// A norm whose weight and bias have the size of the last dimension.
    pub fn from_parameters(
        weight: impl Into<Parameter>,
        bias: Option<Parameter>,
        eps: f64,
    ) -> Self {
        Self { weight: weight.into(), bias, eps }
    }

    /// The same norm with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Normalizes `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::value);
        x.layer_norm(&self.weight.value(), bias.as_ref(), self.eps)
    }
}

/// Unlike PyTorch's, it spans only the last dimension. It is [`Tensor::rms_norm`] with its weight.
#[derive(Clone, Debug, Module)]
pub struct RmsNorm {
    weight: Parameter,
    #[module(skip)]
    eps: f64,
}

impl RmsNorm {
    /// A norm that starts with a weight of ones.
    pub fn new(size: usize, eps: f64, device: &Device) -> Result<Self> {
        Ok(Self::from_parameters(Parameter::full(size, 1.0, device)?, eps))
    }

    /// A norm whose weight has the size of the last dimension.
    pub fn from_parameters(weight: impl Into<Parameter>, eps: f64) -> Self {
        Self { weight: weight.into(), eps }
    }

    /// Normalizes `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.rms_norm(&self.weight.value(), self.eps)
    }
}

/// [`Tensor::group_norm`] with its parameters.
#[derive(Clone, Debug, Module)]
pub struct GroupNorm {
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    #[module(skip)]
    groups: usize,
    #[module(skip)]
    eps: f64,
}

impl GroupNorm {
    /// A norm that starts with a weight of ones and a bias of zeros.
    pub fn new(groups: usize, channels: usize, eps: f64, device: &Device) -> Result<Self> {
        if groups == 0 || !channels.is_multiple_of(groups) {
            return Err(Error::invalid(format!(
                "group_norm: {groups} groups do not divide {channels} channels"
            )));
        }
        let weight = Parameter::full(channels, 1.0, device)?;
        let bias = Parameter::full(channels, 0.0, device)?;
        Ok(Self::from_parameters(groups, Some(weight), Some(bias), eps))
    }

    /// A norm whose weight and bias have a value for each channel.
    pub fn from_parameters(
        groups: usize,
        weight: Option<Parameter>,
        bias: Option<Parameter>,
        eps: f64,
    ) -> Self {
        Self { weight, bias, groups, eps }
    }

    /// Normalizes `[batch, channels, ...]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight.as_ref().map(Parameter::value);
        let bias = self.bias.as_ref().map(Parameter::value);
        x.group_norm(self.groups, weight.as_ref(), bias.as_ref(), self.eps)
    }
}

/// [`Tensor::instance_norm`] with its parameters. It keeps no running statistics.
#[derive(Clone, Debug, Module)]
pub struct InstanceNorm {
    weight: Option<Parameter>,
    bias: Option<Parameter>,
    #[module(skip)]
    eps: f64,
}

impl InstanceNorm {
    /// A norm with no parameters, as PyTorch's is by default.
    pub fn new(eps: f64) -> Self {
        Self::from_parameters(None, None, eps)
    }

    /// A norm that starts with a weight of ones and a bias of zeros.
    pub fn affine(channels: usize, eps: f64, device: &Device) -> Result<Self> {
        let weight = Parameter::full(channels, 1.0, device)?;
        let bias = Parameter::full(channels, 0.0, device)?;
        Ok(Self::from_parameters(Some(weight), Some(bias), eps))
    }

    /// A norm whose weight and bias have a value for each channel.
    pub fn from_parameters(weight: Option<Parameter>, bias: Option<Parameter>, eps: f64) -> Self {
        Self { weight, bias, eps }
    }

    /// Normalizes `[batch, channels, ...]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight.as_ref().map(Parameter::value);
        let bias = self.bias.as_ref().map(Parameter::value);
        x.instance_norm(weight.as_ref(), bias.as_ref(), self.eps)
    }
}
