//! Layers of one input and one output, and chains of them.

use std::fmt;

use tensor_core::{Result, Tensor};

use crate::{
    BatchNorm, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Dropout,
    Embedding, GroupNorm, InstanceNorm, LayerNorm, Linear, Members, Module, RmsNorm,
};

/// A module that takes one tensor to another, and so can be part of a [`Sequential`].
pub trait Layer: Module {
    /// The layer's output for `x`.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

/// The layers have `forward` as a method of their own too, so that callers need not import the trait.
macro_rules! layers {
    ($($layer:ty),*) => {$(
        impl Layer for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                <$layer>::forward(self, x)
            }
        }
    )*};
}
layers!(Linear, Embedding, Dropout, Sequential);
layers!(Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d);
layers!(LayerNorm, RmsNorm, BatchNorm, GroupNorm, InstanceNorm);

impl<L: Layer + ?Sized> Layer for Box<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (**self).forward(x)
    }
}

/// Layers that run one after another. Each is named by its index, and functions count too, so the
/// names are those of PyTorch's `Sequential`.
///
/// ```
/// # use tensor_core::{Device, Result, Tensor};
/// # use tensor_nn::{Linear, Sequential};
/// # fn mlp(device: &Device) -> Result<Sequential> {
/// let mlp = Sequential::new()
///     .append(Linear::new(16, 32, device)?) // 0.weight, 0.bias
///     .append_fn(Tensor::relu)
///     .append(Linear::new(32, 4, device)?) // 2.weight, 2.bias
///     .append_fn(|x| x.log_softmax(-1));
/// # Ok(mlp)
/// # }
/// ```
#[derive(Default, Module)]
#[must_use]
pub struct Sequential {
    #[module(flatten)]
    layers: Vec<Box<dyn Layer>>,
}

impl Sequential {
    /// One with no layers, which gives back its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    pub fn append(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.push(Box::new(layer));
        self
    }

    /// Adds a function, such as an activation or a pool. A parameter that it captures is no member.
    pub fn append_fn(
        self,
        function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.append(Function(function))
    }

    /// The layers, in order.
    pub fn layers(&self) -> &[Box<dyn Layer>] {
        &self.layers
    }

    /// Runs each layer on the output of the one before. An error names the layer's index.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut x = x.clone();
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.forward(&x).map_err(|e| e.context(format_args!("layer {index}")))?;
        }
        Ok(x)
    }
}

impl<L: Layer + 'static> FromIterator<L> for Sequential {
    fn from_iter<I: IntoIterator<Item = L>>(layers: I) -> Self {
        layers.into_iter().fold(Self::new(), Self::append)
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sequential ")?;
        f.debug_map().entries(self.named_parameters()).finish()
    }
}

struct Function<F>(F);

impl<F: Send + Sync> Module for Function<F> {
    fn members(&self) -> Members {
        Members::default()
    }
}

impl<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync> Layer for Function<F> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0(x)
    }
}
