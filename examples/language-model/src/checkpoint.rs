//! A model folder, checked as a whole before any of it is loaded.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use teletensor::nn::WeightFiles;
use teletensor::{DType, Device, Quantization};
use tensor_hub::progress;

use crate::config::{Config, Family};
use crate::decode::PROMPT_CHUNK;
use crate::load::Loader;
use crate::parts::{Expected, Part, Parts};
use crate::split::{Needs, Share};
use crate::{Model, Source, Tuning};

/// A model's configuration and weights, known to fit each other.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) config: Config,
    pub(crate) parts: Parts,
    pub(crate) files: WeightFiles,
    pub(crate) tuning: Tuning,
    /// The dtype of the matrices on the device, if it is not the stored one.
    dtype: Option<DType>,
    format: Option<Quantization>,
}

impl Checkpoint {
    /// Checks that `folder` has every tensor that its configuration calls for. Nothing is loaded.
    pub fn open(folder: &Path) -> Result<Self> {
        Source::Folder(folder.into()).checkpoint()
    }

    pub(crate) fn new(config: Config, files: WeightFiles, source: &str) -> Result<Self> {
        let parts = Parts::new(&config, &files);
        for (name, shape) in parts.tensors() {
            let (stored, at) = (files.get(name)?, || format!("{name} in {source}"));
            let dtype = stored.dtype().with_context(at)?;
            ensure!(dtype.is_float(), "{} is {dtype}; only float weights are supported", at());
            ensure!(
                stored.shape() == shape,
                "{} is {:?}, and config.json calls for {shape:?}",
                at(),
                stored.shape()
            );
        }
        Ok(Self { config, parts, files, tuning: Tuning::Frozen, dtype: None, format: None })
    }

    /// Keeps the matrices on the device as `dtype`: `f32`, `f16` or `bf16`. Activations are `f32`.
    pub fn with_dtype(self, dtype: Option<DType>) -> Self {
        Self { dtype, ..self }
    }

    /// Keeps the matrices quantized, where their sides are whole blocks and they are not trained.
    pub fn with_quantization(self, format: Option<Quantization>) -> Self {
        Self { format, ..self }
    }

    /// Says what is to be trained. Weights that are trained are `f32`.
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The memory that the model takes for a text of `capacity` tokens, `prompt` of them given.
    pub(crate) fn needs(&self, prompt: usize, capacity: usize) -> Result<Needs> {
        let &Config { hidden, inner, heads, key_heads, head_size, vocabulary, .. } = &self.config;
        let floats = |count: usize, times: usize| (4 * count as u64).saturating_mul(times as u64);
        let part = |part: &Part| {
            let tensor = |(_, shape): &Expected| {
                let count = shape.iter().product::<usize>() as u64;
                if let Some(format) = self.matrix_format(part)?.filter(|_| shape.len() > 1) {
                    return Ok(count / Quantization::BLOCK as u64 * format.block_bytes() as u64);
                }
                let size =
                    if shape.len() > 1 { self.matrix_dtype(part)? } else { DType::F32 }.size();
                Ok(count * size as u64)
            };
            part.tensors().map(tensor).sum::<Result<u64>>()
        };
        let layer = |parts: &[Part; 6]| {
            Ok(parts.iter().map(part).sum::<Result<u64>>()?
                + floats(2 * key_heads * head_size, capacity))
        };
        // What is alive at once while a piece of the prompt passes a layer, or while a slab of a
        // tensor is converted.
        let activations = floats(
            4 * (hidden + inner) + 3 * (heads + 2 * key_heads) * head_size,
            prompt.min(PROMPT_CHUNK),
        );
        let largest =
            self.parts.tensors().map(|(_, shape)| shape.iter().product()).max().unwrap_or(0);
        let converting = match (self.format, self.config.family) {
            (Some(_), Family::Gpt2) => floats(hidden * inner.max(3 * hidden), 3),
            // Each thread of a CPU widens a strip of a matrix.
            (Some(_), _) => floats(inner, 4096),
            (None, _) => floats(largest.min(1 << 20), if self.dtype.is_some() { 3 } else { 0 }),
        };
        Ok(Needs {
            ends: self.parts.ends().into_iter().map(part).sum::<Result<u64>>()?
                + floats(vocabulary, 4),
            layer: self
                .parts
                .layers
                .iter()
                .map(layer)
                .try_fold(0, |most, bytes: Result<u64>| bytes.map(|it| it.max(most)))?,
            working: converting.max(activations + floats(capacity, 8 * prompt.min(48))),
        })
    }

    /// Sends all of the weights to `device`, showing progress.
    pub fn load(self, device: &Device) -> Result<Model> {
        let whole = Share { device: device.clone(), layers: 0..self.config.layers };
        self.load_split(&[whole])
    }

    /// Sends each device the weights of its share, showing progress. The first also gets the tables.
    pub fn load_split(mut self, shares: &[Share]) -> Result<Model> {
        let first = &shares.first().context("no device is given")?.device;
        let bytes = |part: &Part, (name, shape): &Expected| {
            let data = self.files.get(name)?.data()?;
            let format =
                self.matrix_format(part)?.filter(|_| shape.len() > 1 && !self.is_turned(part));
            anyhow::Ok(
                format.iter().try_fold(data, |data, format| data.quantized(*format))?.bytes(),
            )
        };
        let parts = self.parts.ends().into_iter().chain(self.parts.layers.iter().flatten());
        let total = parts
            .flat_map(|part| part.tensors().map(move |it| (part, it)))
            .map(|(part, it)| bytes(part, it))
            .sum::<Result<_>>()?;
        let whither = if shares.len() == 1 {
            format!("{first:.48}")
        } else {
            format!("{} devices", shares.len())
        };
        let bar = progress::bar(&format!("sending the weights to {whither}"), total);
        self.files = self.files.on_progress(move |bytes| bar.inc(bytes));
        let model = Loader::new(&self).model(shares)?;
        for Share { device, .. } in shares {
            device.sync().with_context(|| device.to_string())?;
        }
        Ok(model)
    }

    /// Whether its matrices are stored as `[in, out]`, as those in GPT-2's layers are.
    pub(crate) fn is_turned(&self, part: &Part) -> bool {
        self.config.family == Family::Gpt2
            && !self.parts.ends().iter().any(|end| std::ptr::eq(*end, part))
    }

    pub(crate) fn matrix_format(&self, part: &Part) -> Result<Option<Quantization>> {
        let Some((name, shape)) = part.weights.first() else { return Ok(None) };
        let is_whole = |size: &usize| size.is_multiple_of(Quantization::BLOCK);
        let sides = if self.is_turned(part) { &shape[..] } else { &shape[1..] };
        let fits = shape.len() == 2 && sides.iter().all(is_whole);
        let fits =
            fits && self.tuning != Tuning::Full && self.files.get(name)?.dtype()? != DType::F64;
        Ok(self.format.filter(|_| fits))
    }

    pub(crate) fn matrix_dtype(&self, part: &Part) -> Result<DType> {
        let stored = self.files.get(&part.weights[0].0)?.dtype()?;
        Ok(if self.tuning == Tuning::Full || stored == DType::F64 {
            self.dtype.unwrap_or(DType::F32)
        } else {
            self.dtype.unwrap_or(stored)
        })
    }
}
