//! Sliding-window attention: which layers see only the latest tokens, and when.

use anyhow::{Result, bail, ensure};
use tensor_core::{DType, Tensor};

use crate::fields::Fields;

#[derive(Clone, Debug)]
pub(crate) struct Window {
    /// How many tokens a query sees, itself included.
    pub size: usize,
    /// Whether it holds for the prompt and in training too. transformers masks Qwen2's attention.
    /// Llama and GPT-2 have no such mask: only their cache forgets, once the prompt has been read.
    pub covers_prompt: bool,
    layers: Layers,
}

#[derive(Clone, Debug)]
enum Layers {
    From(usize),
    Listed(Vec<bool>),
}

impl Window {
    /// Llama's or GPT-2's.
    pub fn of_cache(json: &Fields, layers: usize) -> Result<Option<Self>> {
        Self::new(json, json.get("sliding_window")?, 0, layers, false)
    }

    pub fn of_qwen2(json: &Fields, layers: usize) -> Result<Option<Self>> {
        let size = match json.get("use_sliding_window")? {
            Some(true) if json.has("sliding_window") => json.get("sliding_window")?,
            Some(true) => Some(4096),
            _ => None,
        };
        Self::new(json, size, json.get("max_window_layers")?.unwrap_or(28), layers, true)
    }

    /// Without `layer_types`, the layers from number `first` on have the window.
    fn new(
        json: &Fields,
        size: Option<usize>,
        first: usize,
        count: usize,
        covers_prompt: bool,
    ) -> Result<Option<Self>> {
        let is_sliding = |kind: &String| match kind.as_str() {
            "full_attention" | "attention" => Ok(false),
            "sliding_attention" => Ok(true),
            other => bail!("the layer type {other:?} is not supported"),
        };
        let layers = match json.get::<Vec<String>>("layer_types")? {
            None if size.is_none() || first >= count => return Ok(None),
            None => Layers::From(first),
            Some(kinds) => {
                let listed = kinds.iter().map(is_sliding).collect::<Result<Vec<_>>>()?;
                if !listed.contains(&true) {
                    return Ok(None);
                }
                ensure!(
                    listed.len() == count,
                    "it has {} layer_types for {count} layers",
                    listed.len()
                );
                Layers::Listed(listed)
            }
        };
        let Some(size @ 2..) = size else {
            bail!("its sliding layers need a sliding_window of 2 or more that is in use");
        };
        Ok(Some(Self { size, covers_prompt, layers }))
    }

    pub fn applies_to(&self, layer: usize) -> bool {
        match &self.layers {
            Layers::From(first) => layer >= *first,
            Layers::Listed(listed) => listed[layer],
        }
    }

    /// `[queries, keys]`: whether each of `keys` keys is recent enough for the queries at `positions`.
    pub fn mask(&self, positions: &Tensor, keys: usize) -> tensor_core::Result<Tensor> {
        let keys = Tensor::arange(0, keys, 1, DType::I32, &positions.device())?;
        keys.gt(&positions.sub(self.size)?.unsqueeze(1)?)
    }
}
