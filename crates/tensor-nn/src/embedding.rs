//! The lookup table.

use tensor_core::{DType, Device, Result, Tensor};

use crate::linear::check_weights;
use crate::{Module, Parameter};

/// A table with one row for each id.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    weight: Parameter,
}

impl Embedding {
    /// A table of standard normal numbers.
    pub fn new(ids: usize, size: usize, device: &Device) -> Result<Self> {
        Self::from_parameters(Parameter::new(&Tensor::randn([ids, size], DType::F32, device)?)?)
    }

    /// A table of `[ids, size]`.
    pub fn from_parameters(weight: impl Into<Parameter>) -> Result<Self> {
        let weight = weight.into();
        check_weights("embedding", &weight, None, 2).map(|()| Self { weight })
    }

    /// The table, to tie a model's head to it.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// Takes integer ids of any shape to `[..., size]`, in the table's dtype.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.weight.value().index_select(0, ids)
    }
}
