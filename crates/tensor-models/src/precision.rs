//! Chooses the dtype of a model's activations.

use anyhow::{Context, Result};
use tensor_core::{DType, Device, Error};

use crate::checkpoint::Checkpoint;
use crate::parts::Layout;
use crate::weight::Tuning;

fn is_half(dtype: &DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

impl Checkpoint {
    /// The dtype of the activations when `devices` hold the model.
    pub(crate) fn activations_on<'a>(
        &self,
        devices: impl IntoIterator<Item = &'a Device>,
    ) -> Result<DType> {
        if let Some(dtype) = self.activations {
            if let Some(conflict) = self.conflict_with(dtype) {
                let message = format!("the activations cannot be {dtype}{conflict}");
                return Err(Error::invalid(message).into());
            }
            return Ok(dtype);
        }
        let half = self.layer_dtype()?.filter(is_half);
        let Some(half) = half.filter(|_| self.tuning == Tuning::Frozen) else {
            return Ok(DType::F32);
        };
        for device in devices {
            if !device.has_tensor_cores(half).with_context(|| device.to_string())? {
                return Ok(DType::F32);
            }
        }
        Ok(half)
    }

    /// The dtype that the matrices are converted to, if any. Half-precision activations are
    /// multiplied only by their own dtype.
    pub(crate) fn asked_dtype(&self) -> Option<DType> {
        self.dtype.or(self.activations.filter(is_half))
    }

    /// What keeps the activations from being `dtype`, with its remedy, as the end of a sentence.
    fn conflict_with(&self, dtype: DType) -> Option<String> {
        if dtype == DType::F32 {
            return None;
        }
        if !is_half(&dtype) {
            return Some("; give f32, f16 or bf16".into());
        }
        if self.tuning != Tuning::Frozen {
            return Some(" in training; give f32".into());
        }
        let weights = match (self.format, self.dtype) {
            (Some(format), _) => format.to_string(),
            (None, Some(weights)) if weights != dtype => weights.to_string(),
            (None, _) => return None,
        };
        Some(format!(" with {weights} weights; leave out --dtype, or give --activations f32"))
    }

    /// The dtype of the layers' matrices on the devices, unless they differ or one is quantized.
    /// The embeddings and the head may have any: their rows are cast, and the head takes `f32`.
    fn layer_dtype(&self) -> Result<Option<DType>> {
        let mut shared = None;
        for part in self.parts.layers.iter().flatten().filter(|it| it.layout != Layout::Vector) {
            let dtype = self.matrix_dtype(part)?;
            if self.matrix_format(part)?.is_some() || *shared.get_or_insert(dtype) != dtype {
                return Ok(None);
            }
        }
        Ok(shared)
    }
}
