//! Sliding-window attention: which layers see only the latest tokens, and when.

use anyhow::{Result, bail, ensure};

use crate::fields::Fields;

/// More layers than any model has, so that a damaged file's count takes no memory.
const MAX_LAYERS: usize = 1 << 12;

#[derive(Clone, Debug)]
pub(crate) struct Window {
    /// How many tokens a query sees, itself included.
    pub size: usize,
    /// Whether it holds for the prompt and in training too. Llama and GPT-2 have no such mask in
    /// transformers: only their cache forgets, once the prompt has been read.
    pub covers_prompt: bool,
    layers: Vec<bool>,
}

impl Window {
    /// Llama's or GPT-2's.
    pub fn of_cache(json: &Fields, layers: usize) -> Result<Option<Self>> {
        let window = Self::new(json, json.get("sliding_window")?, layers, |_| true)?;
        Ok(window.map(|window| Self { covers_prompt: false, ..window }))
    }

    /// That of a family whose mask is the same in all layers, whatever `layer_types` says.
    pub fn of_all_layers(json: &Fields, size: Option<usize>, count: usize) -> Result<Option<Self>> {
        let window = Self::new(json, size, count, |_| true)?;
        ensure!(
            size.is_none() || window.as_ref().is_some_and(|it| !it.layers.contains(&false)),
            "layer_types without the sliding_window are not supported for this model type"
        );
        Ok(window)
    }

    /// Without `layer_types`, `by_default` says which of `count` layers have the window.
    pub fn new(
        json: &Fields,
        size: Option<usize>,
        count: usize,
        by_default: impl Fn(usize) -> bool,
    ) -> Result<Option<Self>> {
        let is_sliding = |kind: &String| match kind.as_str() {
            "full_attention" | "attention" => Ok(false),
            "sliding_attention" => Ok(true),
            other => bail!("the layer type {other:?} is not supported"),
        };
        let layers: Vec<_> = match json.get::<Vec<String>>("layer_types")? {
            None if size.is_none() => return Ok(None),
            None => (0..count.min(MAX_LAYERS)).map(by_default).collect(),
            Some(kinds) => kinds.iter().map(is_sliding).collect::<Result<_>>()?,
        };
        if !layers.contains(&true) {
            return Ok(None);
        }
        ensure!(layers.len() == count, "it has {} layer_types for {count} layers", layers.len());
        let Some(size @ 2..) = size else {
            bail!("its sliding layers need a sliding_window of 2 or more that is in use");
        };
        Ok(Some(Self { size, covers_prompt: true, layers }))
    }

    pub fn applies_to(&self, layer: usize) -> bool {
        self.layers[layer]
    }
}
