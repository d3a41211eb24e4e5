//! Chooses the form of each weight on its device, and the dtypes of the activations and the KV cache.

use anyhow::{Context, Result, ensure};
use tensor_core::{DType, Device, Error, Quantization};

use crate::checkpoint::Checkpoint;
use crate::parts::{Expected, LayerParts, Layout, Part};
use crate::weight::Tuning;

fn is_half(dtype: &DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// How a stored tensor lies on its device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Floats(DType),
    /// As the blocks that it is stored as.
    Blocks(Quantization),
    /// As blocks that are made from its stored floats.
    Quantized(Quantization),
    /// As floats that are made from its stored blocks.
    Dequantized(Quantization, DType),
}

impl Form {
    /// The format of its blocks on the device.
    pub fn format(self) -> Option<Quantization> {
        match self {
            Self::Blocks(format) | Self::Quantized(format) => Some(format),
            Self::Floats(_) | Self::Dequantized(..) => None,
        }
    }

    /// What `count` values take.
    pub fn bytes(self, count: u64) -> u64 {
        match self {
            Self::Blocks(format) | Self::Quantized(format) => {
                count / format.block_len() as u64 * format.block_bytes() as u64
            }
            Self::Floats(dtype) | Self::Dequantized(_, dtype) => count * dtype.size() as u64,
        }
    }
}

impl Checkpoint {
    /// Refuses options that this checkpoint cannot follow.
    pub(crate) fn check_options(&self) -> Result<()> {
        if let Some(format) = self.format {
            ensure!(format.is_writable(), "nothing quantizes to {format}; give q8_0 or q4_0");
            ensure!(
                self.stored_formats.is_empty(),
                "the model is quantized already; leave out --dtype, or give its file for {format}"
            );
        }
        let config = &self.config;
        for (is_so, what) in [
            (config.is_gguf, "a GGUF file"),
            (config.is_encoder(), "an encoder"),
            (config.is_part_of_model, "a model with a vision tower"),
        ] {
            ensure!(
                !is_so || self.tuning == Tuning::Frozen,
                "training {what} is not supported; give a language model as safetensors"
            );
        }
        Ok(())
    }

    /// The form of one of the tensors of `part`.
    pub(crate) fn form(&self, part: &Part, (name, shape): &Expected) -> Result<Form> {
        if shape.len() == 1 {
            return Ok(Form::Floats(DType::F32));
        }
        if let Some(&format) = self.stored_formats.get(name) {
            let dequantized = self.asked_dtype().map(|dtype| Form::Dequantized(format, dtype));
            return Ok(dequantized.unwrap_or(Form::Blocks(format)));
        }
        // The floats of a part are fused, so the first of them speaks for all.
        let first = part.weights.iter().find(|(name, _)| !self.stored_formats.contains_key(name));
        let stored = self.files.get(first.map_or(name, |(name, _)| name))?.dtype()?;
        if self.tuning == Tuning::Full || stored == DType::F64 {
            return Ok(Form::Floats(self.asked_dtype().unwrap_or(DType::F32)));
        }
        let sides = if part.layout == Layout::Transposed { 0 } else { shape.len() - 1 };
        let fits = |format: &Quantization| {
            shape[sides..].iter().all(|size| size.is_multiple_of(format.block_len()))
        };
        Ok(match self.format.filter(fits) {
            Some(_) if self.is_sensitive(part) => Form::Quantized(Quantization::Q8_0),
            Some(format) => Form::Quantized(format),
            None => Form::Floats(self.asked_dtype().unwrap_or(stored)),
        })
    }

    /// Whether four bits would cost the model far more here than they save.
    fn is_sensitive(&self, part: &Part) -> bool {
        let routers = self.parts.layers.iter().map(|layer| &layer.router);
        self.parts.ends().into_iter().chain(routers).any(|it| std::ptr::eq(it, part))
    }

    /// The dtype of the KV cache under `activations`. Beside a file's own blocks it is `f16`, as in
    /// llama.cpp: they have cost far more precision, and are chosen to save memory.
    pub(crate) fn cache_dtype(&self, activations: DType) -> Result<DType> {
        let keeps_blocks = !self.stored_formats.is_empty() && self.asked_dtype().is_none();
        let is_narrow = keeps_blocks && self.activations.is_none();
        let cache = self.cache.unwrap_or(if is_narrow { DType::F16 } else { activations });
        if cache == activations || (activations == DType::F32 && is_half(&cache)) {
            return Ok(cache);
        }
        Err(Error::invalid(format!(
            "the KV cache cannot be {cache} under {activations} activations; \
             give it their dtype, or f16 or bf16 with --activations f32"
        ))
        .into())
    }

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
        let half = half.filter(|half| self.cache.is_none_or(|cache| cache == *half));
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
        let parts = self.parts.layers.iter().flat_map(LayerParts::all);
        for part in parts.filter(|it| it.layout != Layout::Vector) {
            for tensor in &part.weights {
                match self.form(part, tensor)? {
                    Form::Floats(dtype) | Form::Dequantized(_, dtype)
                        if *shared.get_or_insert(dtype) == dtype => {}
                    _ => return Ok(None),
                }
            }
        }
        Ok(shared)
    }
}
