//! The transformer, and what it remembers of one text.

use teletensor::nn::{Embedding, KvCache, LayerNorm, Linear, RmsNorm, RotaryEmbedding};
use teletensor::{DType, Device, Result, Tensor};

use crate::config::{Config, Family};

/// A language model whose weights are on their devices.
#[derive(Debug)]
pub struct Model {
    pub(crate) config: Config,
    pub(crate) tokens: Embedding,
    pub(crate) positions: Option<Embedding>,
    /// The first stage's device also has the tables, the last norm and the head.
    pub(crate) stages: Vec<Stage>,
    pub(crate) norm: Norm,
    pub(crate) head: Linear,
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
}

#[derive(Debug)]
pub(crate) enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

/// What a model has seen of one text.
#[derive(Debug)]
pub struct State(Vec<StageState>);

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
        self.stages.iter().map(start).collect::<Result<_>>().map(State)
    }

    /// Takes the text's next token ids, `[count]`, and gives the logits of the token after them,
    /// `[1, vocabulary]`. Nothing is read back.
    pub fn forward(&self, ids: &Tensor, state: &mut State) -> Result<Tensor> {
        let count = ids.numel();
        let mut x = self.tokens.forward(ids)?.to_dtype(DType::F32)?;
        if let Some(table) = &self.positions {
            x = x.add(&table.forward(&state.0[0].positions(count)?)?.to_dtype(DType::F32)?)?;
        }
        let mut layers_left = self.config.layers;
        for (stage, state) in self.stages.iter().zip(&mut state.0) {
            x = x.to_device(&stage.device)?;
            let angles = stage
                .rotary
                .as_ref()
                .map(|rotary| rotary.angles(&state.positions(count)?))
                .transpose()?;
            for (layer, cache) in stage.layers.iter().zip(&mut state.caches) {
                let mut mixed =
                    layer.attend(&self.config, &x, angles.as_ref(), cache, &state.position)?;
                layers_left -= 1;
                // After the last attention, only the last token matters.
                if layers_left == 0 && count > 1 {
                    (x, mixed) = (x.narrow(0, count - 1, 1)?, mixed.narrow(0, count - 1, 1)?);
                }
                x.add_(&layer.out.forward(&mixed)?)?;
                x.add_(&layer.feed_forward(&self.config, &x)?)?;
            }
            state.position.add_(count)?;
        }
        self.head.forward(&self.norm.forward(&x.to_device(self.device())?)?)
    }
}

impl Stage {
    pub fn new(config: &Config, device: &Device, layers: Vec<Layer>) -> Result<Self> {
        let rotary = (config.family == Family::Llama)
            .then(|| RotaryEmbedding::new(&config.frequencies, device));
        Ok(Self { device: device.clone(), rotary: rotary.transpose()?, layers })
    }
}

impl StageState {
    /// The positions of the next `count` tokens.
    fn positions(&self, count: usize) -> Result<Tensor> {
        Tensor::arange(0, count, 1, DType::I32, &self.position.device())?.add(&self.position)
    }
}

impl Layer {
    fn attend(
        &self,
        config: &Config,
        x: &Tensor,
        angles: Option<&(Tensor, Tensor)>,
        cache: &mut KvCache,
        position: &Tensor,
    ) -> Result<Tensor> {
        let &Config { heads, key_heads, head_size, .. } = config;
        let count = x.shape()[0];
        let all = self.qkv.forward(&self.attention_norm.forward(x)?)?;
        let all = all.reshape([1, count, heads + 2 * key_heads, head_size])?.transpose(1, 2)?;
        // Queries and keys lie side by side, and turn in one op.
        let turned = match angles {
            Some((cos, sin)) => all.narrow(1, 0, heads + key_heads)?.rope(cos, sin)?,
            None => all.clone(),
        };
        let (queries, keys) = (turned.narrow(1, 0, heads)?, turned.narrow(1, heads, key_heads)?);
        let values = all.narrow(1, heads + key_heads, key_heads)?;
        let mixed = cache.attend([&queries, &keys, &values], position, Some(self.scale))?;
        mixed.transpose(1, 2)?.reshape([count, heads * head_size])
    }

    fn feed_forward(&self, config: &Config, x: &Tensor) -> Result<Tensor> {
        let (up, inner) = (self.up.forward(&self.feed_norm.forward(x)?)?, config.inner);
        let active = match config.family {
            Family::Llama => {
                (config.activation)(&up.narrow(1, 0, inner)?)?.mul(&up.narrow(1, inner, inner)?)?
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
