//! Normalisations over the last dimension.

use tensor_core::{DType, Device, Result, Tensor};

use crate::{Module, Parameter};

/// A trained parameter of `size` numbers that are all `value`.
pub(crate) fn filled(size: usize, value: f64, device: &Device) -> Result<Parameter> {
    Parameter::new(&Tensor::full([size], value, DType::F32, device)?)
}

/// [`Tensor::layer_norm`] with its parameters.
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
        Ok(Self::from_parameters(filled(size, 1.0, device)?, Some(filled(size, 0.0, device)?), eps))
    }

    /// A norm whose weight and bias have the size of the last dimension.
    pub fn from_parameters(
        weight: impl Into<Parameter>,
        bias: Option<Parameter>,
        eps: f64,
    ) -> Self {
        Self { weight: weight.into(), bias, eps }
    }

    /// Normalises `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.layer_norm(
            &self.weight.value(),
            self.bias.as_ref().map(Parameter::value).as_ref(),
            self.eps,
        )
    }
}

/// [`Tensor::rms_norm`] with its weight.
#[derive(Clone, Debug, Module)]
pub struct RmsNorm {
    weight: Parameter,
    #[module(skip)]
    eps: f64,
}

impl RmsNorm {
    /// A norm that starts with a weight of ones.
    pub fn new(size: usize, eps: f64, device: &Device) -> Result<Self> {
        Ok(Self::from_parameters(filled(size, 1.0, device)?, eps))
    }

    /// A norm whose weight has the size of the last dimension.
    pub fn from_parameters(weight: impl Into<Parameter>, eps: f64) -> Self {
        Self { weight: weight.into(), eps }
    }

    /// Normalises `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.rms_norm(&self.weight.value(), self.eps)
    }
}
