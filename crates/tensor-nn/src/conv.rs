//! Convolutional layers.

use tensor_core::{ConvOptions, Device, Result, Tensor};

use crate::linear::check_weights;
use crate::{Members, Module, Parameter};

/// A convolution over `N` dimensions, with its parameters.
#[derive(Clone, Debug)]
pub struct Conv<const N: usize> {
    weight: Parameter,
    bias: Option<Parameter>,
    options: ConvOptions<N>,
}

/// [`Tensor::conv1d`] with its parameters.
pub type Conv1d = Conv<1>;
/// [`Tensor::conv2d`] with its parameters.
pub type Conv2d = Conv<2>;

impl<const N: usize> Conv<N> {
    /// A layer with a random weight and bias.
    pub fn new(
        inputs: usize,
        outputs: usize,
        kernel: [usize; N],
        options: ConvOptions<N>,
        device: &Device,
    ) -> Result<Self> {
        let shape = [&[outputs, inputs / options.group_count().max(1)][..], &kernel].concat();
        let taps = shape[1..].iter().fold(1, |taps: usize, size| taps.saturating_mul(*size));
        Self::from_parameters(
            Parameter::uniform(shape, taps, device)?,
            Some(Parameter::uniform([outputs], taps, device)?),
            options,
        )
    }

    /// A layer with a weight of `[out, in / groups, kernel...]` and a bias of `[out]`.
    pub fn from_parameters(
        weight: impl Into<Parameter>,
        bias: Option<Parameter>,
        options: ConvOptions<N>,
    ) -> Result<Self> {
        let weight = weight.into();
        check_weights("conv", &weight, bias.as_ref(), N + 2)?;
        Ok(Self { weight, bias, options })
    }
}

impl Conv1d {
    /// Convolves `[batch, in, length]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.conv1d(
            &self.weight.value(),
            self.bias.as_ref().map(Parameter::value).as_ref(),
            self.options,
        )
    }
}

impl Conv2d {
    /// Convolves `[batch, in, height, width]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.conv2d(
            &self.weight.value(),
            self.bias.as_ref().map(Parameter::value).as_ref(),
            self.options,
        )
    }
}

impl<const N: usize> Module for Conv<N> {
    fn members(&self) -> Members {
        Members::default().parameter("weight", &self.weight).parameter("bias", &self.bias)
    }
}
