//! A model folder: checked as a whole, then loaded.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use teletensor::nn::{Embedding, LayerNorm, Linear, RmsNorm, WeightFiles};
use teletensor::{DType, Device, Tensor};

use crate::config::{Config, Family};
use crate::decode::PROMPT_CHUNK;
use crate::model::{Layer, Model, Norm, Stage};
use crate::parts::{Expected, Part, Parts};
use crate::progress;
use crate::split::{Needs, Share};

/// A model's configuration and weights, known to fit each other.
#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    parts: Parts,
    files: WeightFiles,
    /// The dtype of the matrices on the device, if it is not the stored one.
    dtype: Option<DType>,
}

impl Checkpoint {
    /// Checks that `folder` has every tensor that its configuration calls for. Nothing is loaded.
    pub fn open(folder: &Path) -> Result<Self> {
        let (config, files) = (Config::read(folder)?, WeightFiles::open(folder)?);
        let parts = Parts::new(&config, &files);
        for (name, shape) in parts.tensors() {
            let (stored, at) = (files.get(name)?, || format!("{name} in {}", folder.display()));
            let dtype = stored.dtype().with_context(at)?;
            ensure!(dtype.is_float(), "{} is {dtype}; only float weights are supported", at());
            ensure!(
                stored.shape() == shape,
                "{} is {:?}, and config.json calls for {shape:?}",
                at(),
                stored.shape()
            );
        }
        Ok(Self { config, parts, files, dtype: None })
    }

    /// Keeps the matrices on the device as `dtype`: `f32`, `f16` or `bf16`. Activations are `f32`.
    pub fn with_dtype(self, dtype: Option<DType>) -> Self {
        Self { dtype, ..self }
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
                let size =
                    if shape.len() > 1 { self.matrix_dtype(part)? } else { DType::F32 }.size();
                Ok(shape.iter().product::<usize>() as u64 * size as u64)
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
        let converting = if self.dtype.is_some() { floats(largest.min(1 << 20), 3) } else { 0 };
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
        let total = self
            .parts
            .tensors()
            .filter_map(|(name, _)| self.files.get(name).ok())
            .map(|it| it.bytes())
            .sum();
        let whither = if shares.len() == 1 {
            format!("{first:.48}")
        } else {
            format!("{} devices", shares.len())
        };
        let bar = progress::bar(&format!("sending the weights to {whither}"), total);
        self.files = self.files.on_progress(move |bytes| bar.inc(bytes));

        let Parts { tokens, positions, norm, head, layers } = &self.parts;
        let table =
            |part: &Part| (!part.weights.is_empty()).then(|| self.matrix(part, first)).transpose();
        let stage = |Share { device, layers: range }: &Share| {
            let layers = range
                .clone()
                .map(|index| self.layer(index, &layers[index], device))
                .collect::<Result<_>>()?;
            Ok(Stage::new(&self.config, device, layers)?)
        };
        let tokens = self.matrix(tokens, first)?;
        let model = Model {
            tokens: Embedding::new(&tokens)?,
            positions: table(positions)?.as_ref().map(Embedding::new).transpose()?,
            stages: shares.iter().map(stage).collect::<Result<_>>()?,
            norm: self.norm(norm, first)?,
            head: Linear::new(&table(head)?.unwrap_or(tokens), None)?,
            config: self.config,
        };
        for Share { device, .. } in shares {
            device.sync().with_context(|| device.to_string())?;
        }
        Ok(model)
    }

    fn layer(
        &self,
        index: usize,
        [first, qkv, out, second, up, down]: &[Part; 6],
        device: &Device,
    ) -> Result<Layer> {
        Ok(Layer {
            attention_norm: self.norm(first, device)?,
            qkv: self.linear(qkv, device)?,
            out: self.linear(out, device)?,
            feed_norm: self.norm(second, device)?,
            up: self.linear(up, device)?,
            down: self.linear(down, device)?,
            scale: self.config.attention_scale(index),
        })
    }

    fn joined(&self, tensors: &[Expected], dtype: DType, device: &Device) -> Result<Tensor> {
        let names: Vec<_> = tensors.iter().map(|(name, _)| name).collect();
        Ok(self.files.load_joined(&names, dtype, device)?)
    }

    fn matrix_dtype(&self, part: &Part) -> Result<DType> {
        let stored = self.files.get(&part.weights[0].0)?.dtype()?;
        Ok(self.dtype.unwrap_or(if stored == DType::F64 { DType::F32 } else { stored }))
    }

    fn matrix(&self, part: &Part, device: &Device) -> Result<Tensor> {
        self.joined(&part.weights, self.matrix_dtype(part)?, device)
    }

    fn bias(&self, part: &Part, device: &Device) -> Result<Option<Tensor>> {
        (!part.biases.is_empty()).then(|| self.joined(&part.biases, DType::F32, device)).transpose()
    }

    fn linear(&self, part: &Part, device: &Device) -> Result<Linear> {
        let weight = self.matrix(part, device)?;
        let weight = if self.config.family == Family::Gpt2 { weight.t()? } else { weight };
        Ok(Linear::new(&weight, self.bias(part, device)?)?)
    }

    fn norm(&self, part: &Part, device: &Device) -> Result<Norm> {
        let weight = self.joined(&part.weights, DType::F32, device)?;
        Ok(match self.config.family {
            Family::Llama => Norm::Rms(RmsNorm::new(&weight, self.config.eps)),
            Family::Gpt2 => {
                Norm::Layer(LayerNorm::new(&weight, self.bias(part, device)?, self.config.eps))
            }
        })
    }
}
