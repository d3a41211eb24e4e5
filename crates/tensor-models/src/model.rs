//! The transformer, and its KV cache for one sequence.

use tensor_core::{AttentionOptions, DType, Device, Result, Tensor};
use tensor_nn::{KvCache, LayerNorm, Members, Module, RmsNorm, RotaryEmbedding, cross_entropy};

use crate::config::{Config, Family};
use crate::weight::{self, Weight};

/// A language model whose weights are on their devices.
#[derive(Debug)]
pub struct Model {
    pub(crate) config: Config,
    pub(crate) activations: DType,
    pub(crate) tokens: Weight,
    pub(crate) positions: Option<Weight>,
    /// The first stage's device also has the embeddings, the last norm and the head.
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
    pub mlp_norm: Norm,
    pub up: Linear,
    pub down: Linear,
    pub scale: f64,
    /// Whether the model's sliding window applies to it.
    pub is_sliding: bool,
}

#[derive(Debug)]
pub(crate) enum Norm {
    Rms(RmsNorm),
    Layer(LayerNorm),
}

/// The KV cache and the position of one sequence.
#[derive(Debug)]
pub struct State {
    stages: Vec<StageState>,
    capacity: usize,
    /// Whether the prefill is over. Some sliding windows hold only from then on.
    pub(crate) is_decoding: bool,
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

    /// The dtype of its layers' activations and of its KV cache. Its logits are always `f32`.
    pub fn activations(&self) -> DType {
        self.activations
    }

    /// The device that takes its tokens and gives its logits.
    pub fn device(&self) -> &Device {
        &self.stages[0].device
    }

    /// The state before a sequence of at most `capacity` tokens.
    pub fn start(&self, capacity: usize) -> Result<State> {
        let shape = [1, self.config.kv_heads, capacity, self.config.head_dim];
        let start = |Stage { device, layers, .. }: &Stage| {
            let caches = layers
                .iter()
                .map(|_| KvCache::new(shape, self.activations, device))
                .collect::<Result<_>>()?;
            Ok(StageState { position: Tensor::zeros([1], DType::I32, device)?, caches })
        };
        let stages = self.stages.iter().map(start).collect::<Result<_>>()?;
        Ok(State { stages, capacity, is_decoding: false })
    }

    /// Takes the sequence's next token ids, `[count]`, and gives the logits of the token after them,
    /// `[1, vocabulary]`. Nothing is read back.
    pub fn forward(&self, ids: &Tensor, state: &mut State) -> Result<Tensor> {
        self.run(&ids.reshape([1, ids.numel()])?, Some(state))?.squeeze(0)
    }

    /// The logits after each token of whole sequences: `[batch, count]` to `[batch, count, vocabulary]`.
    pub fn logits(&self, ids: &Tensor) -> Result<Tensor> {
        self.run(ids, None)
    }

    /// The mean next-token cross-entropy loss of `ids`, `[batch, count]`.
    pub fn loss(&self, ids: &Tensor) -> Result<Tensor> {
        let count = ids.size(1)?.saturating_sub(1);
        cross_entropy(&self.logits(&ids.narrow(1, 0, count)?)?, &ids.narrow(1, 1, count)?, None)
    }

    /// With a `state`, the sequences continue from it, and only their last tokens get logits.
    fn run(&self, ids: &Tensor, mut state: Option<&mut State>) -> Result<Tensor> {
        let count = ids.size(1)?;
        let positions = |device: &Device, state: Option<&StageState>| {
            let own = Tensor::arange(0, count, 1, DType::I32, device)?;
            if let Some(state) = state { own + &state.position } else { Ok(own) }
        };
        let mut x = self.tokens.embed(ids, self.activations)?;
        if let Some(embedding) = &self.positions {
            let first_stage = state.as_ref().map(|it| &it.stages[0]);
            let at = positions(self.device(), first_stage)?;
            x = x.add(&embedding.embed(&at, self.activations)?)?;
        }
        let keys = state.as_ref().map_or(count, |it| it.capacity);
        let is_decoding = state.as_ref().is_some_and(|it| it.is_decoding);
        let window = self.config.window.as_ref();
        let window = window.filter(|it| it.size < keys && (it.covers_prompt || is_decoding));
        let mut layers_left = self.config.layers;
        for (index, stage) in self.stages.iter().enumerate() {
            let mut state = state.as_mut().map(|it| &mut it.stages[index]);
            x = x.to_device(&stage.device)?;
            let angles = stage
                .rotary
                .as_ref()
                .map(|rotary| self.angles(rotary, &positions(&stage.device, state.as_deref())?))
                .transpose()?;
            let mask = window
                .map(|window| window.mask(&positions(&stage.device, state.as_deref())?, keys))
                .transpose()?;
            for (index, layer) in stage.layers.iter().enumerate() {
                let cache = state.as_mut().map(|it| (&mut it.caches[index], &it.position));
                let mut attended =
                    layer.attend(&self.config, &x, angles.as_ref(), mask.as_ref(), cache)?;
                layers_left -= 1;
                // After the last attention, only the last token matters.
                if layers_left == 0 && count > 1 && state.is_some() {
                    x = x.narrow(1, count - 1, 1)?;
                    attended = attended.narrow(1, count - 1, 1)?;
                }
                x.add_(&layer.out.forward(&attended)?)?;
                x.add_(&layer.mlp(&self.config, &x)?)?;
            }
            if let Some(state) = state {
                state.position.add_(count)?;
            }
        }
        // Half-precision logits would tie often. For one row, the head is as fast in `f32`.
        x = x.to_device(self.device())?.to_dtype(DType::F32)?;
        self.head.forward(&self.norm.forward(&x)?)
    }

    /// The cosines and sines for `rope`. Only these are rounded: an angle needs all of `f32`.
    fn angles(&self, rotary: &RotaryEmbedding, positions: &Tensor) -> Result<(Tensor, Tensor)> {
        let (cos, sin) = rotary.angles(positions)?;
        Ok((cos.to_dtype(self.activations)?, sin.to_dtype(self.activations)?))
    }
}

impl Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.weight.project(x)?;
        if let Some(bias) = &self.bias { y + bias.parameter.value() } else { Ok(y) }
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
        let &Config { heads, kv_heads, head_dim, .. } = config;
        let batch = x.shape()[0];
        let count = x.shape()[1];
        let all = self.qkv.forward(&self.attention_norm.forward(x)?)?;
        let all = all.reshape([batch, count, heads + 2 * kv_heads, head_dim])?.transpose(1, 2)?;
        // Queries and keys lie side by side, and are rotated in one op.
        let rotated = match angles {
            Some((cos, sin)) => all.narrow(1, 0, heads + kv_heads)?.rope(cos, sin)?,
            None => all.clone(),
        };
        let queries = rotated.narrow(1, 0, heads)?;
        let keys = rotated.narrow(1, heads, kv_heads)?;
        let values = all.narrow(1, heads + kv_heads, kv_heads)?;
        let mut options = AttentionOptions::default().scale(self.scale);
        if let Some(mask) = window.filter(|_| self.is_sliding) {
            options = options.mask(mask);
        }
        let attended = match cache {
            Some((cache, position)) => {
                cache.attend([&queries, &keys, &values], position, options)?
            }
            None => queries.attention(&keys, &values, options.causal())?,
        };
        attended.transpose(1, 2)?.reshape([batch, count, heads * head_dim])
    }

    fn mlp(&self, config: &Config, x: &Tensor) -> Result<Tensor> {
        let up = self.up.forward(&self.mlp_norm.forward(x)?)?;
        let intermediate = config.intermediate;
        let active = match config.family {
            Family::Llama => (config.activation)(&up.narrow(2, 0, intermediate)?)?
                .mul(&up.narrow(2, intermediate, intermediate)?)?,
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
