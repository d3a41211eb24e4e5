//! The fully connected layer.

use tensor_core::{Device, Result, Tensor};

use crate::parameter::check_weights;
use crate::{Module, Parameter};

/// `x * weightᵀ + bias`.
#[derive(Clone, Debug, Module)]
pub struct Linear {
    weight: Parameter,
    bias: Option<Parameter>,
}

impl Linear {
    /// A layer with a random weight and bias.
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let weight = Parameter::uniform([outputs, inputs], inputs, device)?;
        Self::from_parameters(weight, Some(Parameter::uniform([outputs], inputs, device)?))
    }

    /// A layer with a weight of `[out, in]` and a bias of `[out]`.
    pub fn from_parameters(weight: impl Into<Parameter>, bias: Option<Parameter>) -> Result<Self> {
        let weight = weight.into();
        check_weights("linear", &weight, 2, bias.as_ref(), |shape| shape[0])?;
        Ok(Self { weight, bias })
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// The weight, `[out, in]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// Takes `[..., in]` to `[..., out]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => x.linear(&self.weight.value(), &bias.value()),
            None => x.matmul(&self.weight.value().t()?),
        }
    }
}
