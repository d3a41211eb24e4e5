//! Convolutional layers, and their transposes.

use tensor_core::{ConvOptions, Device, Error, Result, Tensor};

use crate::parameter::check_weights;
use crate::{Module, Parameter};

/// A convolution over `N` dimensions, with its parameters.
#[derive(Clone, Debug, Module)]
pub struct Conv<const N: usize> {
    weight: Parameter,
    bias: Option<Parameter>,
    #[module(skip)]
    options: ConvOptions<N>,
}

/// [`Tensor::conv1d`] with its parameters.
pub type Conv1d = Conv<1>;
/// [`Tensor::conv2d`] with its parameters.
pub type Conv2d = Conv<2>;
/// [`Tensor::conv3d`] with its parameters.
pub type Conv3d = Conv<3>;

impl<const N: usize> Conv<N> {
    /// A layer with a random weight and bias.
    pub fn new(
        inputs: usize,
        outputs: usize,
        kernel: [usize; N],
        options: ConvOptions<N>,
        device: &Device,
    ) -> Result<Self> {
        let (weight, bias) =
            random_parameters([outputs, inputs], outputs, kernel, options, device)?;
        Self::from_parameters(weight, Some(bias), options)
    }

    /// A layer with a weight of `[out, in / groups, kernel...]` and a bias of `[out]`.
    pub fn from_parameters(
        weight: impl Into<Parameter>,
        bias: Option<Parameter>,
        options: ConvOptions<N>,
    ) -> Result<Self> {
        let weight = weight.into();
        check_weights("conv", &weight, N + 2, bias.as_ref(), |shape| shape[0])?;
        Ok(Self { weight, bias, options })
    }

    /// The same layer with no bias, as before a batch norm.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

/// A transposed convolution over `N` dimensions, with its parameters.
#[derive(Clone, Debug, Module)]
pub struct ConvTranspose<const N: usize> {
    weight: Parameter,
    bias: Option<Parameter>,
    #[module(skip)]
    options: ConvOptions<N>,
    #[module(skip)]
    output_padding: [usize; N],
}

/// [`Tensor::conv_transpose1d`] with its parameters.
pub type ConvTranspose1d = ConvTranspose<1>;
/// [`Tensor::conv_transpose2d`] with its parameters.
pub type ConvTranspose2d = ConvTranspose<2>;
/// [`Tensor::conv_transpose3d`] with its parameters.
pub type ConvTranspose3d = ConvTranspose<3>;

impl<const N: usize> ConvTranspose<N> {
    /// A layer with a random weight and bias.
    pub fn new(
        inputs: usize,
        outputs: usize,
        kernel: [usize; N],
        options: ConvOptions<N>,
        device: &Device,
    ) -> Result<Self> {
        let (weight, bias) =
            random_parameters([inputs, outputs], outputs, kernel, options, device)?;
        Self::from_parameters(weight, Some(bias), options)
    }

    /// A layer with a weight of `[in, out / groups, kernel...]` and a bias of `[out]`.
    pub fn from_parameters(
        weight: impl Into<Parameter>,
        bias: Option<Parameter>,
        options: ConvOptions<N>,
    ) -> Result<Self> {
        let weight = weight.into();
        let outputs = |shape: &[usize]| shape[1].saturating_mul(options.group_count());
        check_weights("conv_transpose", &weight, N + 2, bias.as_ref(), outputs)?;
        Ok(Self { weight, bias, options, output_padding: [0; N] })
    }

    /// The same layer with no bias.
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Lengthens the output at the end of each dimension. With a stride, several sizes convolve to
    /// the input's, and this chooses among them.
    pub fn with_output_padding(self, output_padding: [usize; N]) -> Self {
        Self { output_padding, ..self }
    }
}

macro_rules! forward {
    ($($rank:literal, $shape:literal, $conv:ident, $transpose:ident;)*) => {$(
        impl Conv<$rank> {
            #[doc = concat!("Convolves `", $shape, "`.")]
            pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let bias = self.bias.as_ref().map(Parameter::value);
                x.$conv(&self.weight.value(), bias.as_ref(), self.options)
            }
        }

        impl ConvTranspose<$rank> {
            #[doc = concat!("The transposed convolution of `", $shape, "`.")]
            pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let bias = self.bias.as_ref().map(Parameter::value);
                x.$transpose(&self.weight.value(), bias.as_ref(), self.options, self.output_padding)
            }
        }
    )*};
}

forward! {
    1, "[batch, in, length]", conv1d, conv_transpose1d;
    2, "[batch, in, height, width]", conv2d, conv_transpose2d;
    3, "[batch, in, depth, height, width]", conv3d, conv_transpose3d;
}

/// A weight of `[first, second / groups, kernel...]` and a bias, initialized as PyTorch's.
fn random_parameters<const N: usize>(
    [first, second]: [usize; 2],
    outputs: usize,
    kernel: [usize; N],
    options: ConvOptions<N>,
    device: &Device,
) -> Result<(Parameter, Parameter)> {
    let groups = options.group_count();
    if groups == 0 || !first.is_multiple_of(groups) || !second.is_multiple_of(groups) {
        return Err(Error::invalid(format!(
            "conv: {groups} groups do not divide both {first} and {second} channels"
        )));
    }
    let shape = [&[first, second / groups][..], &kernel].concat();
    let fan_in = shape[1..].iter().copied().fold(1, usize::saturating_mul);
    Ok((Parameter::uniform(shape, fan_in, device)?, Parameter::uniform([outputs], fan_in, device)?))
}
