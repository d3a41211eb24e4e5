//! Builds a model on its devices from a checkpoint's tensors.

use anyhow::Result;
use tensor_core::{DType, Device};
use tensor_nn::{LayerNorm, Parameter, RmsNorm};

use crate::checkpoint::Checkpoint;
use crate::config::Family;
use crate::model::{Layer, Linear, Model, Norm, Stage};
use crate::parts::{Expected, Layout, Part, Parts};
use crate::split::Placement;
use crate::weight::{Lora, Tuning, Weight};

pub struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    /// The layers' biases and adapters take this dtype too, so that a layer needs no cast.
    activations: DType,
    weights: Vec<Weight>,
}

impl<'a> Loader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, activations: DType) -> Self {
        Self { checkpoint, activations, weights: Vec::new() }
    }

    /// There is at least one placement.
    pub fn model(mut self, placements: &[Placement]) -> Result<Model> {
        let Checkpoint {
            config, parts: Parts { tokens, positions, norm, head, layers, .. }, ..
        } = self.checkpoint;
        let first = &placements[0].device;
        let tokens = self.embedding(tokens, first)?;
        let positions = (!positions.weights.is_empty())
            .then(|| self.embedding(positions, first))
            .transpose()?;
        let mut stages = Vec::new();
        for Placement { device, layers: range } in placements {
            let layers = range
                .clone()
                .map(|index| self.layer(index, &layers[index], device))
                .collect::<Result<_>>()?;
            stages.push(Stage::new(config, device, layers)?);
        }
        Ok(Model {
            config: config.clone(),
            activations: self.activations,
            round_trip: Default::default(),
            positions,
            stages,
            norm: self.norm(norm, first)?,
            head: Linear {
                weight: if config.tied {
                    // An adapter changes the two apart, though they share their matrix.
                    let adapter = self.adapter(head, DType::F32, first)?;
                    Weight { parts: head.weights.clone(), adapter, ..tokens.clone() }
                } else {
                    self.embedding(head, first)?
                },
                bias: None,
            },
            tokens,
            weights: self.weights,
        })
    }

    fn layer(
        &mut self,
        index: usize,
        [first, qkv, out, second, up, down]: &[Part; 6],
        device: &Device,
    ) -> Result<Layer> {
        Ok(Layer {
            attention_norm: self.norm(first, device)?,
            qkv: self.linear(qkv, device)?,
            out: self.linear(out, device)?,
            mlp_norm: self.norm(second, device)?,
            up: self.linear(up, device)?,
            down: self.linear(down, device)?,
            scale: self.checkpoint.config.attention_scale(index),
            is_sliding: self
                .checkpoint
                .config
                .window
                .as_ref()
                .is_some_and(|it| it.applies_to(index)),
        })
    }

    fn fused(&self, parts: &[Expected], dtype: DType, device: &Device) -> Result<Weight> {
        let names: Vec<_> = parts.iter().map(|(name, _)| name).collect();
        let parameter = Parameter::from(self.checkpoint.files.load_joined(&names, dtype, device)?);
        parameter.set_trainable(self.checkpoint.tuning == Tuning::Full)?;
        Ok(Weight {
            parts: parts.into(),
            parameter,
            is_transposed: false,
            format: None,
            lora: None,
            adapter: None,
        })
    }

    fn adapter(&self, part: &Part, dtype: DType, device: &Device) -> Result<Option<Lora>> {
        let adapter = self.checkpoint.adapter.as_ref();
        adapter.map_or(Ok(None), |adapter| adapter.load(part, dtype, device))
    }

    fn matrix(&self, part: &Part, adapter_dtype: DType, device: &Device) -> Result<Weight> {
        let is_transposed = part.layout == Layout::Transposed;
        let adapter = self.adapter(part, adapter_dtype, device)?;
        let weight = || self.fused(&part.weights, self.checkpoint.matrix_dtype(part)?, device);
        let Some(format) = self.checkpoint.matrix_format(part)? else {
            return Ok(Weight { is_transposed, adapter, ..weight()? });
        };
        // Blocks run along the inputs, so a matrix that is stored the other way is transposed on the device.
        let blocks = if is_transposed {
            weight()?.parameter.value().t()?.quantize(format)?
        } else {
            let names: Vec<_> = part.weights.iter().map(|(name, _)| name).collect();
            self.checkpoint.files.load_quantized(&names, format, device)?
        };
        Ok(Weight {
            parts: part.weights.clone(),
            parameter: blocks.into(),
            is_transposed,
            format: Some(format),
            lora: None,
            adapter,
        })
    }

    fn keep(&mut self, weight: Weight) -> Weight {
        self.weights.push(weight.clone());
        weight
    }

    fn embedding(&mut self, part: &Part, device: &Device) -> Result<Weight> {
        Ok(self.keep(self.matrix(part, DType::F32, device)?))
    }

    fn vector(&mut self, parts: &[Expected], dtype: DType, device: &Device) -> Result<Weight> {
        Ok(self.keep(self.fused(parts, dtype, device)?))
    }

    fn bias(&mut self, part: &Part, dtype: DType, device: &Device) -> Result<Option<Weight>> {
        (!part.biases.is_empty()).then(|| self.vector(&part.biases, dtype, device)).transpose()
    }

    fn linear(&mut self, part: &Part, device: &Device) -> Result<Linear> {
        let mut weight = self.matrix(part, self.activations, device)?;
        if let Tuning::Lora(rank) = self.checkpoint.tuning {
            weight = weight.with_lora(rank)?;
        }
        Ok(Linear { weight: self.keep(weight), bias: self.bias(part, self.activations, device)? })
    }

    fn norm(&mut self, part: &Part, device: &Device) -> Result<Norm> {
        let weight = self.vector(&part.weights, DType::F32, device)?.parameter;
        let eps = self.checkpoint.config.eps;
        Ok(match self.checkpoint.config.family {
            Family::Llama => Norm::Rms(RmsNorm::from_parameters(weight, eps)),
            Family::Gpt2 => Norm::Layer(LayerNorm::from_parameters(
                weight,
                self.bias(part, DType::F32, device)?.map(|it| it.parameter),
                eps,
            )),
        })
    }
}
