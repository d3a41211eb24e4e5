//! The lookup table.

use tensor_core::{DType, Device, Result, Tensor};

use crate::parameter::check_weights;
use crate::{Module, Parameter};

/// A table with one row for each id.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    weight: Parameter,
    /// Whether half-precision rows come out as `f32`.
    #[module(skip)]
    upcasts: bool,
}

impl Embedding {
    /// A table of standard normal numbers.
    pub fn new(ids: usize, size: usize, device: &Device) -> Result<Self> {
        Self::from_parameters(Parameter::new(&Tensor::randn([ids, size], DType::F32, device)?)?)
    }

    /// A table of `[ids, size]`.
    pub fn from_parameters(weight: impl Into<Parameter>) -> Result<Self> {
        let weight = weight.into();
        check_weights("embedding", &weight, 2, None, |shape| shape[0])?;
        let upcasts = weight.value().dtype() == DType::F32;
        Ok(Self { weight, upcasts })
    }

    /// Gives the rows of a half-precision table as `f32`. Only those that are looked up are
    /// converted.
    pub fn with_f32_output(self) -> Self {
        Self { upcasts: true, ..self }
    }

    /// The table, to tie a model's head to it.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// Takes integer ids of any shape to `[..., size]`, in the table's dtype. A table that was made
    /// as `f32` gives `f32` even after its weights become half precision.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let rows = self.weight.value().index_select(0, ids)?;
        if self.upcasts { rows.upcast() } else { Ok(rows) }
    }
}
