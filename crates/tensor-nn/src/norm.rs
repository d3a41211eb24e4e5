//! Normalisations over the last dimension.

use tensor_core::{Result, Tensor};

/// [`Tensor::layer_norm`] with its parameters.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    eps: f64,
}

impl LayerNorm {
    /// A norm whose weight and bias have the size of the last dimension.
    pub fn new(weight: &Tensor, bias: Option<Tensor>, eps: f64) -> Self {
        Self { weight: weight.clone(), bias, eps }
    }

    /// Normalises `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.layer_norm(&self.weight, self.bias.as_ref(), self.eps)
    }
}

/// [`Tensor::rms_norm`] with its weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    /// A norm whose weight has the size of the last dimension.
    pub fn new(weight: &Tensor, eps: f64) -> Self {
        Self { weight: weight.clone(), eps }
    }

    /// Normalises `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.rms_norm(&self.weight, self.eps)
    }
}
