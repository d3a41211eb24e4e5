//! One weight on its device, with how it is trained and what its checkpoint calls it.

use teletensor::nn::{Members, Parameter};
use teletensor::{DType, Quantization, Result, Tensor, TensorSpec};

use crate::parts::Expected;

/// What of a model is trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tuning {
    /// Nothing.
    #[default]
    Frozen,
    /// Every weight.
    Full,
    /// Only a change of this rank to each matrix in the layers (LoRA).
    LowRank(usize),
}

/// An adapter's frozen change to a matrix or a table: `down @ up`.
#[derive(Clone, Debug)]
pub struct Lora {
    /// `[in, rank]`; for a table, a row for each id.
    pub down: Tensor,
    /// `[rank, out]`
    pub up: Tensor,
    /// Whether what it changes is stored as `[in, out]`.
    pub inputs_first: bool,
}

#[derive(Clone, Debug)]
pub struct Weight {
    /// The stored tensors that are joined in it.
    pub parts: Vec<Expected>,
    pub parameter: Parameter,
    /// Whether a matrix is `[in, out]` rather than `[out, in]`.
    pub inputs_first: bool,
    /// If it is quantized, the parameter is the blocks of `[out, in]`.
    pub format: Option<Quantization>,
    /// `[in, rank]` and `[rank, out]`, whose product is added to the matrix.
    pub change: Option<[Parameter; 2]>,
    pub adapter: Option<Lora>,
}

impl Weight {
    /// The matrix as `[in, out]`.
    fn matrix(&self) -> Result<Tensor> {
        match self.format {
            Some(format) => self.parameter.value().dequantize(format)?.t(),
            None if self.inputs_first => Ok(self.parameter.value()),
            None => self.parameter.value().t(),
        }
    }

    /// The `f32` rows of a table for `ids`.
    pub fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        let rows = self.parameter.value().index_select(0, ids)?;
        let rows = match self.format {
            Some(format) => rows.dequantize(format)?,
            None => rows.to_dtype(DType::F32)?,
        };
        match &self.adapter {
            Some(Lora { down, up, .. }) => rows + down.index_select(0, ids)?.matmul(up),
            None => Ok(rows),
        }
    }

    /// Adds a change that starts as zero.
    pub fn with_change(self, rank: usize) -> Result<Self> {
        let matrix = self.matrix()?;
        let down =
            Parameter::uniform([matrix.shape()[0], rank], matrix.shape()[0], &matrix.device())?;
        let up = Parameter::new(&Tensor::zeros(
            [rank, matrix.shape()[1]],
            DType::F32,
            &matrix.device(),
        )?)?;
        Ok(Self { change: Some([down, up]), ..self })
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
        if let Some([down, up]) = &self.change {
            y = (y + x.matmul(&down.value())?.matmul(&up.value()))?;
        }
        Ok(y)
    }

    /// The name and the form of a stored tensor. One with a change is `f32`, so none of that is lost.
    pub fn describe(&self, part: usize) -> (String, TensorSpec) {
        let dtype = if self.change.is_some() || self.adapter.is_some() || self.format.is_some() {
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
            Some(_) if self.inputs_first => self.matrix()?,
            Some(_) => self.matrix()?.t()?,
            None => self.parameter.value(),
        };
        let trained = self.change.as_ref().map(|[down, up]| Lora {
            down: down.value().detach(),
            up: up.value().detach(),
            inputs_first: self.inputs_first,
        });
        let mut value = rows(value)?;
        for Lora { down, up, inputs_first } in self.adapter.iter().chain(&trained) {
            let change = if *inputs_first {
                rows(down.clone())?.matmul(up)
            } else {
                rows(up.t()?)?.matmul(&down.t()?)
            };
            value = (change? + value.to_dtype(DType::F32))?;
        }
        Ok(value)
    }
}

/// What of `weights` is trained, each under the name of its first stored tensor.
pub fn trained(weights: &[Weight]) -> Members {
    weights.iter().fold(Members::default(), |members, Weight { parts, parameter, change, .. }| {
        match (&parts[0].0, change) {
            (name, Some([down, up])) => members
                .parameter(format_args!("{name}.down"), down)
                .parameter(format_args!("{name}.up"), up),
            (name, None) => members.parameter(name, Some(parameter).filter(|it| it.is_trainable())),
        }
    })
}
