//! The transformer: its embeddings, its layers in stages on their devices, and its head.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use tensor_core::{DType, Device, Error, Pending, Result, Tensor};
use tensor_nn::{Members, Module, cross_entropy};

use crate::config::Config;
use crate::kv_cache::{KvCache, LayerCache};
use crate::layer::{Layer, Norm};
use crate::rotary::Rotary;
use crate::split::Placement;
use crate::step::{Inputs, Row, Step};
use crate::weight::{self, Weight};

/// A model whose weights are on their devices.
#[derive(Debug)]
pub struct Model {
    pub(crate) config: Config,
    pub(crate) activations: DType,
    pub(crate) cache_dtype: DType,
    pub(crate) tokens: Weight,
    pub(crate) positions: Option<Weight>,
    pub(crate) token_types: Option<Weight>,
    /// The first stage's device also has the embeddings, the norm and the head.
    pub(crate) stages: Vec<Stage>,
    /// It comes before the head, or after an encoder's embeddings.
    pub(crate) norm: Norm,
    /// An encoder has none.
    pub(crate) head: Option<Weight>,
    /// Each weight that the fields above hold, once: a tied head is not among them.
    pub(crate) weights: Vec<Weight>,
    pub(crate) round_trip: OnceLock<Duration>,
}

/// Its members are only what is trained. The rest is in the folder that it was loaded from.
impl Module for Model {
    fn members(&self) -> Members {
        weight::trained(&self.weights)
    }
}

/// Neighbouring layers on one device.
#[derive(Debug)]
pub(crate) struct Stage {
    pub device: Device,
    pub layers: Vec<Layer>,
    pub rotary: Option<Rotary>,
    /// That of the layers with a window, if it is another.
    pub local_rotary: Option<Rotary>,
}

/// The KV cache and the position of one sequence.
#[derive(Debug)]
pub struct State {
    cache: KvCache,
    len: usize,
}

impl Model {
    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The dtype of its layers' activations. Its logits are always `f32`.
    pub fn activations(&self) -> DType {
        self.activations
    }

    /// The device that takes its tokens and gives its logits.
    pub fn device(&self) -> &Device {
        &self.stages[0].device
    }

    /// Where its layers are.
    pub fn placements(&self) -> Vec<Placement> {
        let mut end = 0;
        let place = |Stage { device, layers, .. }: &Stage| {
            end += layers.len();
            Placement { device: device.clone(), layers: end - layers.len()..end }
        };
        self.stages.iter().map(place).collect()
    }

    /// The time to its farthest device and back. Each step has to reach them all.
    pub(crate) fn round_trip(&self) -> Result<Duration> {
        if let Some(known) = self.round_trip.get() {
            return Ok(*known);
        }
        let sync = || {
            let syncs = Vec::from_iter(self.stages.iter().map(|stage| stage.device.sync_async()));
            syncs.into_iter().try_for_each(Pending::wait)
        };
        // The first also waits for whatever was queued before.
        let start = sync().map(|()| Instant::now())?;
        sync().map(|()| *self.round_trip.get_or_init(|| start.elapsed()))
    }

    /// The state before a sequence of at most `capacity` tokens.
    pub fn start(&self, capacity: usize) -> Result<State> {
        let mut cache = KvCache::new(self, capacity);
        cache.grow(self, 1)?;
        Ok(State { cache, len: 0 })
    }

    /// Takes the sequence's next token ids, `[count]`, as more of its prompt, and gives the logits of
    /// the token after them, `[1, vocabulary]`. Nothing is read back.
    pub fn forward(&self, ids: &Tensor, state: &mut State) -> Result<Tensor> {
        let len = ids.numel();
        let is_long = self.config.is_long(state.len + len);
        if state.len > 0 && is_long != self.config.is_long(state.len) {
            return Err(Error::invalid(
                "the text has outgrown its rotary frequencies; start again",
            ));
        }
        let row = Row { position: state.len, len, blocks: &[0], is_decoding: false, is_long };
        let step = Step::new(&self.config, &[row]);
        let mut x = ids.clone();
        for index in 0..self.stages.len() {
            let on_device = x.to_device(&self.stages[index].device)?;
            x = self.run_stage(index, on_device, &step, &mut state.cache)?;
        }
        state.len += len;
        self.head(&x.to_device(self.device())?)?.reshape([1, self.config.vocabulary])
    }

    /// The logits after each token of whole sequences: `[batch, count]` to `[batch, count, vocabulary]`.
    pub fn logits(&self, ids: &Tensor) -> Result<Tensor> {
        self.head(&self.run_whole(ids, None)?)
    }

    /// The mean next-token cross-entropy loss of `ids`, `[batch, count]`.
    pub fn loss(&self, ids: &Tensor) -> Result<Tensor> {
        let count = ids.size(1)?.saturating_sub(1);
        cross_entropy(&self.logits(&ids.narrow(1, 0, count)?)?, &ids.narrow(1, 1, count)?, None)
    }

    /// An encoder's `f32` hidden states, `[batch, count, hidden]`, for `ids` and a `bool` mask that is
    /// false at their padding, both `[batch, count]`.
    pub fn encode(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        if !self.config.is_encoder() {
            return Err(Error::invalid("the model is no encoder, and gives no embeddings"));
        }
        self.run_whole(ids, Some(mask))?.to_dtype(DType::F32)
    }

    /// The last layer's result, on the first device.
    fn run_whole(&self, ids: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let mut x = ids.clone();
        for (index, stage) in self.stages.iter().enumerate() {
            let inputs = Inputs::of_whole(&self.config, ids.size(1)?, mask, &stage.device)?;
            x = x.to_device(&stage.device)?;
            if index == 0 {
                x = self.embed(&x, &inputs)?;
            }
            x = self.run_layers(stage, x, &inputs, &mut [])?;
        }
        x.to_device(self.device())
    }

    /// Takes a step through stage number `index`. `x` is on that stage's device: the step's token
    /// ids for the first, and for any other the result of the one before.
    pub(crate) fn run_stage(
        &self,
        index: usize,
        mut x: Tensor,
        step: &Step,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let stage = &self.stages[index];
        let cache = &mut cache.stages[index];
        let inputs = step.inputs(&stage.device, &mut cache.uploads)?;
        if index == 0 {
            x = self.embed(&x.reshape(step.shape())?, &inputs)?;
        }
        for layer in &mut cache.layers {
            step.copies.iter().try_for_each(|copy| layer.copy_block(*copy))?;
        }
        self.run_layers(stage, x, &inputs, &mut cache.layers)
    }

    fn embed(&self, ids: &Tensor, inputs: &Inputs) -> Result<Tensor> {
        let mut x = self.tokens.embed(ids, self.activations)?;
        if let Some(scale) = self.config.embedding_scale {
            x = x.mul(scale)?;
        }
        if let Some(embedding) = &self.positions {
            x = x.add(&embedding.embed(&inputs.positions, self.activations)?)?;
        }
        if let Some(embedding) = &self.token_types {
            let first_type = Tensor::zeros([1], DType::I32, self.device())?;
            x = self.norm.forward(&x.add(&embedding.embed(&first_type, self.activations)?)?)?;
        }
        Ok(x)
    }

    /// `caches` has one for each layer, or none.
    fn run_layers(
        &self,
        stage: &Stage,
        mut x: Tensor,
        inputs: &Inputs,
        caches: &mut [LayerCache],
    ) -> Result<Tensor> {
        let angles = |rotary: &Rotary| {
            rotary.angles(&inputs.positions, inputs.is_long.as_ref(), self.activations)
        };
        let global = stage.rotary.as_ref().map(angles).transpose()?;
        let local = stage.local_rotary.as_ref().map(angles).transpose()?;
        for (index, layer) in stage.layers.iter().enumerate() {
            let angles = local.as_ref().filter(|_| layer.is_sliding).or(global.as_ref());
            x = layer.forward(&self.config, x, inputs, angles, caches.get_mut(index))?;
        }
        Ok(x)
    }

    /// The logits for the last layer's result, which is on the first device.
    pub(crate) fn head(&self, x: &Tensor) -> Result<Tensor> {
        let Some(head) = &self.head else {
            return Err(Error::invalid("the model is an encoder, and gives no logits"));
        };
        // Half-precision logits would tie often. For one row, the head is as fast in `f32`.
        let logits = head.project(&self.norm.forward(&x.to_dtype(DType::F32)?)?)?;
        match self.config.logit_cap {
            Some(cap) => logits.div(cap)?.tanh()?.mul(cap),
            None => Ok(logits),
        }
    }
}
