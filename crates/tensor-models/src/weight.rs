//! One weight on its device, with how it is trained and what its checkpoint calls it.

use tensor_core::{DType, Quantization, Result, Tensor, TensorSpec};
use tensor_nn::{Members, Parameter};

use crate::parts::Expected;

/// What of a model is trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tuning {
    /// Nothing.
    #[default]
    Frozen,
    /// Every weight.
    Full,
    /// Only a LoRA of this rank for each linear layer in the blocks.
    Lora(usize),
}

/// A frozen LoRA: `down @ up` is added to a linear layer's weight or to an embedding.
#[derive(Clone, Debug)]
pub struct Lora {
    /// `[in, rank]`; for an embedding, a row for each id.
    pub down: Tensor,
    /// `[rank, out]`
    pub up: Tensor,
    /// Whether its base weight is stored as `[in, out]`.
    pub is_transposed: bool,
}

#[derive(Clone, Debug)]
pub struct Weight {
    /// The stored tensors that are fused in it.
    pub parts: Vec<Expected>,
    pub parameter: Parameter,
    /// Whether a matrix is `[in, out]` rather than `[out, in]`.
    pub is_transposed: bool,
    /// If it is quantized, the parameter is the blocks of `[out, in]`.
    pub format: Option<Quantization>,
    /// The LoRA that is trained: `[in, rank]` and `[rank, out]`.
    pub lora: Option<[Parameter; 2]>,
    /// The LoRA of the adapter that the model was loaded with.
    pub adapter: Option<Lora>,
}

impl Weight {
    /// The matrix as `[in, out]`.
    fn matrix(&self) -> Result<Tensor> {
        match self.format {
            Some(format) => self.parameter.value().dequantize(format)?.t(),
            None if self.is_transposed => Ok(self.parameter.value()),
            None => self.parameter.value().t(),
        }
    }

    /// The rows of an embedding for `ids`, as `dtype`.
    pub fn embed(&self, ids: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut rows = self.parameter.value().index_select(0, ids)?;
        if let Some(format) = self.format {
            rows = rows.dequantize(format)?;
        }
        if let Some(Lora { down, up, .. }) = &self.adapter {
            rows = (rows.to_dtype(DType::F32)? + down.index_select(0, ids)?.matmul(up))?;
        }
        rows.to_dtype(dtype)
    }

    /// Adds a LoRA to train, which starts as zero.
    pub fn with_lora(self, rank: usize) -> Result<Self> {
        let matrix = self.matrix()?;
        let inputs = matrix.shape()[0];
        let outputs = matrix.shape()[1];
        let down = Parameter::uniform([inputs, rank], inputs, &matrix.device())?;
        let up = Parameter::new(&Tensor::zeros([rank, outputs], DType::F32, &matrix.device())?)?;
        Ok(Self { lora: Some([down, up]), ..self })
    }

    /// Takes `[..., in]` to `[..., out]`.
    pub fn project(&self, x: &Tensor) -> Result<Tensor> {
        let mut y = match self.format {
            Some(format) => x.matmul_quantized(&self.parameter.value(), format)?,
            None => x.matmul(&self.matrix()?)?,
        };
        if let Some(Lora { down, up, .. }) = &self.adapter {
            y = (y + x.matmul(down)?.matmul(up))?;
        }
        if let Some([down, up]) = &self.lora {
            y = (y + x.matmul(&down.value())?.matmul(&up.value()))?;
        }
        Ok(y)
    }

    /// Takes `[tokens, slots or 1, in]` to `[tokens, slots, out]`, by the matrices that `index` names
    /// among those of `count` experts.
    pub fn project_by_expert(&self, x: &Tensor, index: &Tensor, count: usize) -> Result<Tensor> {
        let mut stacked = self.parameter.value();
        if stacked.rank() == 2 {
            stacked = stacked.reshape([count, stacked.shape()[0] / count, stacked.shape()[1]])?;
        }
        match self.format {
            Some(format) => x.expert_matmul_quantized(&stacked, index, format),
            None => x.expert_matmul(&stacked.t()?, index),
        }
    }

    /// The name and the form of a stored tensor. One with a LoRA is `f32`, so none of that is lost.
    pub fn describe(&self, part: usize) -> (String, TensorSpec) {
        let dtype = if self.lora.is_some() || self.adapter.is_some() || self.format.is_some() {
            DType::F32
        } else {
            self.parameter.value().dtype()
        };
        (self.parts[part].0.clone(), TensorSpec::new(&self.parts[part].1, dtype))
    }

    /// A stored tensor as it is now.
    pub fn export(&self, part: usize) -> Result<Tensor> {
        let start = self.parts[..part].iter().map(|(_, shape)| shape[0]).sum();
        let rows = |x: Tensor| x.detach().narrow(0, start, self.parts[part].1[0]);
        let value = match self.format {
            Some(_) if self.is_transposed => self.matrix()?,
            Some(_) => self.matrix()?.t()?,
            None => self.parameter.value(),
        };
        let trained = self.lora.as_ref().map(|[down, up]| Lora {
            down: down.value().detach(),
            up: up.value().detach(),
            is_transposed: self.is_transposed,
        });
        let mut value = rows(value)?;
        for Lora { down, up, is_transposed } in self.adapter.iter().chain(&trained) {
            let down = down.to_dtype(DType::F32)?;
            let up = up.to_dtype(DType::F32)?;
            let delta = if *is_transposed {
                rows(down)?.matmul(&up)
            } else {
                rows(up.t()?)?.matmul(&down.t()?)
            };
            value = (delta? + value.to_dtype(DType::F32))?;
        }
        Ok(value)
    }
}

/// What of `weights` is trained, each under the name of its first stored tensor.
pub fn trained(weights: &[Weight]) -> Members {
    let mut members = Members::default();
    for Weight { parts, parameter, lora, .. } in weights {
        let name = &parts[0].0;
        if let Some([down, up]) = lora {
            members = members.parameter(format_args!("{name}.down"), down);
            members = members.parameter(format_args!("{name}.up"), up);
        } else if parameter.is_trainable() {
            members = members.parameter(name, parameter);
        }
    }
    members
}
