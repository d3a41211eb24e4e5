//! Builds a model on its devices from a checkpoint's tensors.

use anyhow::Result;
use tensor_core::{DType, Device, Tensor};
use tensor_nn::Parameter;

use crate::checkpoint::Checkpoint;
use crate::config::NormKind;
use crate::layer::{Layer, Linear, Mlp, Norm};
use crate::model::{Model, Stage};
use crate::parts::{Expected, Layout, Part};
use crate::precision::Form;
use crate::rope::Rope;
use crate::rotary::Rotary;
use crate::split::Placement;
use crate::weight::{Lora, Tuning, Weight};

pub struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    /// The layers' biases and adapters take this dtype too, so that a layer needs no cast.
    activations: DType,
    weights: Vec<Weight>,
}

fn names(tensors: &[Expected]) -> Vec<&String> {
    tensors.iter().map(|(name, _)| name).collect()
}

impl<'a> Loader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, activations: DType) -> Self {
        Self { checkpoint, activations, weights: Vec::new() }
    }

    /// There is at least one placement.
    pub fn model(mut self, placements: &[Placement], cache_dtype: DType) -> Result<Model> {
        let Checkpoint { config, parts, .. } = self.checkpoint;
        let first = &placements[0].device;
        let tokens = self.matrix(&parts.tokens, DType::F32, first)?;
        self.weights.push(tokens.clone());
        let positions = self.optional_matrix(&parts.positions, first)?;
        let token_types = self.optional_matrix(&parts.token_types, first)?;
        let mut stages = Vec::new();
        for Placement { device, layers } in placements {
            stages.push(Stage {
                device: device.clone(),
                layers: layers.clone().map(|it| self.layer(it, device)).collect::<Result<_>>()?,
                rotary: self.rotary(config.rope.as_ref(), device)?,
                local_rotary: self.rotary(config.local_rope.as_ref(), device)?,
            });
        }
        let norm = self.norm(&parts.norm, first)?;
        let head = if config.tied {
            // An adapter changes the two apart, though they share their matrix.
            let adapter = self.adapter(&parts.head, DType::F32, first)?;
            Some(Weight { parts: parts.head.weights.clone(), adapter, ..tokens.clone() })
        } else {
            self.optional_matrix(&parts.head, first)?
        };
        Ok(Model {
            config: config.clone(),
            activations: self.activations,
            cache_dtype,
            tokens,
            positions,
            token_types,
            stages,
            norm,
            head,
            weights: self.weights,
            round_trip: Default::default(),
        })
    }

    fn rotary(&self, rope: Option<&Rope>, device: &Device) -> Result<Option<Rotary>> {
        let Some(rope) = rope else { return Ok(None) };
        let shape = [rope.frequencies.len(), rope.pairs()];
        let mut frequencies = Tensor::from_vec(rope.frequencies.concat(), shape, device)?;
        if !rope.stored_divisors.is_empty() {
            let stored = names(&self.checkpoint.parts.rope_divisors.weights);
            let divisors = self.checkpoint.files.load_joined(&stored, DType::F32, device)?;
            frequencies = frequencies.div(&divisors.reshape([stored.len(), rope.pairs()])?)?;
        }
        Ok(Some(Rotary::new(rope, frequencies)))
    }

    fn layer(&mut self, index: usize, device: &Device) -> Result<Layer> {
        let Checkpoint { config, parts, .. } = self.checkpoint;
        let parts = &parts.layers[index];
        let [query_norm, key_norm] = &parts.qk_norms;
        Ok(Layer {
            attention_norm: self.norm(&parts.attention_norm, device)?,
            qkv: self.linear(&parts.qkv, device)?,
            query_norm: self.norm(query_norm, device)?,
            key_norm: self.norm(key_norm, device)?,
            out: self.linear(&parts.out, device)?,
            attention_out_norm: self.norm(&parts.attention_out_norm, device)?,
            mlp_norm: self.norm(&parts.mlp_norm, device)?,
            mlp: match config.experts_of(index) {
                Some(experts) => {
                    let [gate, up, down] = &parts.experts;
                    Mlp::Experts {
                        experts: experts.clone(),
                        router: self.kept_matrix(&parts.router, self.activations, device)?,
                        matrices: Box::new([
                            self.kept_matrix(gate, self.activations, device)?,
                            self.kept_matrix(up, self.activations, device)?,
                            self.kept_matrix(down, self.activations, device)?,
                        ]),
                    }
                }
                None => Mlp::Dense {
                    up: self.linear(&parts.up, device)?,
                    down: self.linear(&parts.down, device)?,
                },
            },
            mlp_out_norm: self.norm(&parts.mlp_out_norm, device)?,
            scale: config.attention_scale(index),
            is_sliding: config.window.as_ref().is_some_and(|it| it.applies_to(index)),
            is_last: index + 1 == config.layers,
        })
    }

    fn weight(&self, parts: &[Expected], value: Tensor) -> Result<Weight> {
        let parameter = Parameter::from(value);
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

    /// The matrices of `part`, which all have one form, fused.
    fn matrix(&self, part: &Part, adapter_dtype: DType, device: &Device) -> Result<Weight> {
        let files = &self.checkpoint.files;
        let names = names(&part.weights);
        let is_transposed = part.layout == Layout::Transposed;
        let form = self.checkpoint.form(part, &part.weights[0])?;
        let value = match form {
            Form::Floats(dtype) => files.load_joined(&names, dtype, device)?,
            Form::Blocks(_) => files.load_joined(&names, DType::U8, device)?,
            // Blocks run along the inputs, so a matrix that is stored the other way is transposed on the device.
            Form::Quantized(format) if is_transposed => {
                let dtype = files.get(names[0])?.dtype()?;
                files.load_joined(&names, dtype, device)?.t()?.quantize(format)?
            }
            Form::Quantized(format) => files.load_quantized(&names, format, device)?,
            Form::Dequantized(format, dtype) => {
                files.load_joined(&names, DType::U8, device)?.dequantize(format)?.to_dtype(dtype)?
            }
        };
        let adapter = self.adapter(part, adapter_dtype, device)?;
        let weight = self.weight(&part.weights, value)?;
        Ok(Weight { is_transposed, format: form.format(), adapter, ..weight })
    }

    fn keep(&mut self, weight: Weight) -> Weight {
        self.weights.push(weight.clone());
        weight
    }

    fn kept_matrix(&mut self, part: &Part, dtype: DType, device: &Device) -> Result<Weight> {
        Ok(self.keep(self.matrix(part, dtype, device)?))
    }

    fn optional_matrix(&mut self, part: &Part, device: &Device) -> Result<Option<Weight>> {
        (!part.weights.is_empty()).then(|| self.kept_matrix(part, DType::F32, device)).transpose()
    }

    fn vector(
        &mut self,
        parts: &[Expected],
        dtype: DType,
        device: &Device,
    ) -> Result<Option<Parameter>> {
        if parts.is_empty() {
            return Ok(None);
        }
        let value = self.checkpoint.files.load_joined(&names(parts), dtype, device)?;
        Ok(Some(self.keep(self.weight(parts, value)?).parameter))
    }

    fn linear(&mut self, part: &Part, device: &Device) -> Result<Linear> {
        let checkpoint = self.checkpoint;
        let format = |(name, _): &Expected| checkpoint.stored_formats.get(name);
        let mut weights = Vec::new();
        for alike in part.weights.chunk_by(|a, b| format(a) == format(b)) {
            let alike = Part { weights: alike.into(), biases: Vec::new(), layout: part.layout };
            let mut weight = self.matrix(&alike, self.activations, device)?;
            if let Tuning::Lora(rank) = checkpoint.tuning {
                weight = weight.with_lora(rank)?;
            }
            weights.push(self.keep(weight));
        }
        Ok(Linear { weights, bias: self.vector(&part.biases, self.activations, device)? })
    }

    fn norm(&mut self, part: &Part, device: &Device) -> Result<Norm> {
        let Some(weight) = self.vector(&part.weights, DType::F32, device)? else {
            return Ok(Norm::None);
        };
        let eps = self.checkpoint.config.eps;
        Ok(match self.checkpoint.config.norm {
            NormKind::Rms => Norm::Rms { weight, eps },
            NormKind::RmsPlusOne if weight.is_trainable() => Norm::RmsPlusOne { weight, eps },
            NormKind::RmsPlusOne => Norm::Rms { weight: weight.value().add(1.0)?.into(), eps },
            NormKind::Layer => {
                Norm::Layer { weight, bias: self.vector(&part.biases, DType::F32, device)?, eps }
            }
        })
    }
}
