//! The transformer, and what it remembers of one text.

use std::path::Path;

use teletensor::nn::{
    KvCache, LayerNorm, Members, Module, RmsNorm, RotaryEmbedding, cross_entropy,
    save_safetensors_with,
};
use teletensor::{AttentionOptions, DType, Device, Result, Tensor};

use crate::config::{Config, Family};
use crate::weight::{self, Weight};

/// A language model whose weights are on their devices.
#[derive(Debug)]
pub struct Model {
    pub(crate) config: Config,
    pub(crate) tokens: Weight,
    pub(crate) positions: Option<Weight>,
    /// The first stage's device also has the tables, the last norm and the head.
    pub(crate) stages: Vec<Stage>,
    pub(crate) norm: Norm,
    pub(crate) head: Linear,
    /// Each weight that the fields above hold, once: a tied head is not among them.
    pub(crate) weights: Vec<Weight>,
    /// The time to its farthest device and back, once that has been measured.
    pub(crate) round_trip: std::sync::OnceLock<std::time::Duration>,
}

/// Its members are only what is trained. The rest is in the folder that it was loaded from.
impl Module for Model {
    fn members(&self) -> Members {
        weight::trained(&self.weights)
    }
}

#[derive(Debug)]
pub(crate) struct Linear {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

/// Neighbouring layers on one device.
#[derive(Debug)]
pub(crate) struct Stage {
    pub device: Device,
    rotary: Option<RotaryEmbedding>,
    layers: Vec<Layer>,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    pub out: Linear,
    pub feed_norm: Norm,
    pub up: Linear,
    pub down: Linear,
    pub scale: f64,
    /// Whether the model's sliding window holds in it.
    pub slides: bool,
}

#[derive(Debug)]
pub(crate) enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

/// What a model has seen of one text.
#[derive(Debug)]
pub struct State {
    stages: Vec<StageState>,
    capacity: usize,
    /// Whether the prompt has been read. Some sliding windows hold only from then on.
    pub(crate) is_past_prompt: bool,
}

#[derive(Debug)]
struct StageState {
    /// How many tokens came before. It is a tensor, so that each step is the same ops.
    position: Tensor,
    caches: Vec<KvCache>,
}

impl Model {
    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The device that takes its tokens and gives its logits.
    pub fn device(&self) -> &Device {
        &self.stages[0].device
    }

    /// The state before a text of at most `capacity` tokens.
    pub fn start(&self, capacity: usize) -> Result<State> {
        let shape = [1, self.config.key_heads, capacity, self.config.head_size];
        let start = |Stage { device, layers, .. }: &Stage| {
            let caches = layers
                .iter()
                .map(|_| KvCache::new(shape, DType::F32, device))
                .collect::<Result<_>>()?;
            Ok(StageState { position: Tensor::zeros([1], DType::I32, device)?, caches })
        };
        let stages = self.stages.iter().map(start).collect::<Result<_>>()?;
        Ok(State { stages, capacity, is_past_prompt: false })
    }

    /// Takes the text's next token ids, `[count]`, and gives the logits of the token after them,
    /// `[1, vocabulary]`. Nothing is read back.
    pub fn forward(&self, ids: &Tensor, state: &mut State) -> Result<Tensor> {
        self.run(&ids.reshape([1, ids.numel()])?, Some(state))?.squeeze(0)
    }

    /// The logits after each token of whole texts: `[batch, count]` to `[batch, count, vocabulary]`.
    pub fn logits(&self, ids: &Tensor) -> Result<Tensor> {
        self.run(ids, None)
    }

    /// How badly it foresees each token of `ids`, `[batch, count]`, from those before: the mean
    /// cross-entropy.
    pub fn loss(&self, ids: &Tensor) -> Result<Tensor> {
        let count = ids.size(1)?.saturating_sub(1);
        cross_entropy(&self.logits(&ids.narrow(1, 0, count)?)?, &ids.narrow(1, 1, count)?, None)
    }

    /// Whether its head is its token table, so that [`save`](Self::save) writes only that. It is what
    /// `tie_word_embeddings` should say beside the saved file.
    pub fn is_tied(&self) -> bool {
        self.config.tied && self.tokens.adapter.is_none() && self.head.weight.adapter.is_none()
    }

    /// Writes every stored tensor as it is now, under its name in the checkpoint, with the adapter
    /// merged in. Only one at a time takes memory of its own.
    pub fn save(&self, path: &Path) -> Result<()> {
        let untied_head = (self.config.tied && !self.is_tied()).then_some(&self.head.weight);
        let parts: Vec<_> = self
            .weights
            .iter()
            .chain(untied_head)
            .flat_map(|weight| (0..weight.parts.len()).map(move |part| (weight, part)))
            .collect();
        save_safetensors_with(
            path,
            parts.iter().map(|(weight, part)| weight.describe(*part)),
            |at| parts[at].0.export(parts[at].1),
        )
    }

    /// With a `state`, the texts go on from it, and only their last tokens get logits.
    fn run(&self, ids: &Tensor, mut state: Option<&mut State>) -> Result<Tensor> {
        let count = ids.size(1)?;
        let positions = |device: &Device, state: Option<&StageState>| {
            state.iter().try_fold(Tensor::arange(0, count, 1, DType::I32, device)?, |own, state| {
                own + &state.position
            })
        };
        let mut x = self.tokens.look_up(ids)?;
        if let Some(table) = &self.positions {
            x = x.add(
                &table
                    .look_up(&positions(self.device(), state.as_ref().map(|it| &it.stages[0]))?)?,
            )?;
        }
        let keys = state.as_ref().map_or(count, |it| it.capacity);
        let is_past_prompt = state.as_ref().is_some_and(|it| it.is_past_prompt);
        let window = self.config.window.as_ref();
        let window = window.filter(|it| it.size < keys && (it.covers_prompt || is_past_prompt));
        let mut layers_left = self.config.layers;
        for (index, stage) in self.stages.iter().enumerate() {
            let mut state = state.as_mut().map(|it| &mut it.stages[index]);
            x = x.to_device(&stage.device)?;
            let angles = stage
                .rotary
                .as_ref()
                .map(|rotary| rotary.angles(&positions(&stage.device, state.as_deref())?))
                .transpose()?;
            let mask = window
                .map(|window| window.mask(&positions(&stage.device, state.as_deref())?, keys))
                .transpose()?;
            for (index, layer) in stage.layers.iter().enumerate() {
                let cache = state.as_mut().map(|it| (&mut it.caches[index], &it.position));
                let mut mixed =
                    layer.attend(&self.config, &x, angles.as_ref(), mask.as_ref(), cache)?;
                layers_left -= 1;
                // After the last attention, only the last token matters.
                if layers_left == 0 && count > 1 && state.is_some() {
                    (x, mixed) = (x.narrow(1, count - 1, 1)?, mixed.narrow(1, count - 1, 1)?);
                }
                x.add_(&layer.out.forward(&mixed)?)?;
                x.add_(&layer.feed_forward(&self.config, &x)?)?;
            }
            state.map_or(Ok(()), |it| it.position.add_(count))?;
        }
        self.head.forward(&self.norm.forward(&x.to_device(self.device())?)?)
    }
}

impl Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.bias.iter().try_fold(self.weight.project(x)?, |y, bias| y + bias.parameter.value())
    }
}

impl Stage {
    pub fn new(config: &Config, device: &Device, layers: Vec<Layer>) -> Result<Self> {
        let rotary = config.rope.as_ref().map(|it| RotaryEmbedding::new(&it.frequencies, device));
        Ok(Self { device: device.clone(), rotary: rotary.transpose()?, layers })
    }
}

impl Layer {
    fn attend(
        &self,
        config: &Config,
        x: &Tensor,
        angles: Option<&(Tensor, Tensor)>,
        window: Option<&Tensor>,
        cache: Option<(&mut KvCache, &Tensor)>,
    ) -> Result<Tensor> {
        let &Config { heads, key_heads, head_size, .. } = config;
        let (batch, count) = (x.shape()[0], x.shape()[1]);
        let all = self.qkv.forward(&self.attention_norm.forward(x)?)?;
        let all = all.reshape([batch, count, heads + 2 * key_heads, head_size])?.transpose(1, 2)?;
        // Queries and keys lie side by side, and turn in one op.
        let turned = match angles {
            Some((cos, sin)) => all.narrow(1, 0, heads + key_heads)?.rope(cos, sin)?,
            None => all.clone(),
        };
        let (queries, keys) = (turned.narrow(1, 0, heads)?, turned.narrow(1, heads, key_heads)?);
        let values = all.narrow(1, heads + key_heads, key_heads)?;
        let mut options = AttentionOptions::default().scale(self.scale);
        if let Some(mask) = window.filter(|_| self.slides) {
            options = options.mask(mask);
        }
        let mixed = match cache {
            Some((cache, position)) => {
                cache.attend([&queries, &keys, &values], position, options)?
            }
            None => queries.attention(&keys, &values, options.causal())?,
        };
        mixed.transpose(1, 2)?.reshape([batch, count, heads * head_size])
    }

    fn feed_forward(&self, config: &Config, x: &Tensor) -> Result<Tensor> {
        let (up, inner) = (self.up.forward(&self.feed_norm.forward(x)?)?, config.inner);
        let active = match config.family {
            Family::Llama => {
                (config.activation)(&up.narrow(2, 0, inner)?)?.mul(&up.narrow(2, inner, inner)?)?
            }
            Family::Gpt2 => (config.activation)(&up)?,
        };
        self.down.forward(&active)
    }
}

impl Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Rms(norm) => norm.forward(x),
            Self::Layer(norm) => norm.forward(x),
        }
    }
}
