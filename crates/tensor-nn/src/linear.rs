//! The fully connected layer.

use tensor_core::{Device, Error, Result, Tensor};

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

    /// A layer with a weight of `[out, in]` and a bias of `[out]`. The weight may have half
    /// precision where the inputs and the bias are `f32`.
    pub fn from_parameters(weight: impl Into<Parameter>, bias: Option<Parameter>) -> Result<Self> {
        let weight = weight.into();
        check_weights("linear", &weight, bias.as_ref(), 2)?;
        Ok(Self { weight, bias })
    }

    /// Takes `[..., in]` to `[..., out]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let product = x.matmul(&self.weight.value().t()?)?;
        self.bias.iter().try_fold(product, |product, bias| product + bias.value())
    }
}

/// Checks that a layer's weight has `rank`, and its bias one value for each output.
pub(crate) fn check_weights(
    layer: &str,
    weight: &Parameter,
    bias: Option<&Parameter>,
    rank: usize,
) -> Result<()> {
    match (weight.value(), bias.map(Parameter::value)) {
        (weight, _) if weight.rank() != rank => Err(Error::invalid(format!(
            "{layer}: the weight {weight:?} does not have {rank} dimensions"
        ))),
        (weight, Some(bias)) if bias.shape() != &weight.shape()[..1] => Err(Error::invalid(
            format!("{layer}: the bias {bias:?} does not fit the weight {weight:?}"),
        )),
        _ => Ok(()),
    }
}
