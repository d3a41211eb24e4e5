//! A model's `config.json`, reduced to what one transformer needs to be any of the families.
//!
//! Each family reads its own keys with its own defaults, as its class in transformers does, so a
//! key of another family means nothing.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::activation::{self, Activation};
use crate::fields::Fields;
use crate::rope::Rope;
use crate::window::Window;

/// The largest size of any dimension. It keeps a damaged file's numbers from overflowing.
const MAX_SIZE: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    /// RMS norm, rotary positions and a gated MLP. Qwen2 adds biases to it.
    Llama,
    /// Layer norm, learned positions, and matrices stored as `[in, out]`.
    Gpt2,
}

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many transformer layers it has.
    pub layers: usize,
    /// Its context length, in tokens.
    pub context: usize,
    /// Its vocabulary size.
    pub vocabulary: usize,
    pub(crate) family: Family,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) eps: f64,
    pub(crate) activation: Activation,
    /// None for learned positions.
    pub(crate) rope: Option<Rope>,
    pub(crate) window: Option<Window>,
    /// Whether the head is the token embedding. A stored head that differs overrules the file's word.
    pub(crate) tied: bool,
    /// Whether the fused QKV, the attention output and the MLP have biases.
    pub(crate) biases: [bool; 3],
    scale_by_head_dim: bool,
    scale_by_layer: bool,
}

impl Config {
    /// Reads `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(&Fields::read(&path)?).with_context(|| path.display().to_string())
    }

    fn parse(json: &Fields) -> Result<Self> {
        let config = match json.require::<String>("model_type")?.as_str() {
            "llama" => Self::llama(json)?,
            "qwen2" => Self::qwen2(json)?,
            "gpt2" => Self::gpt2(json)?,
            other => bail!("the model type {other:?} is not supported; llama, qwen2 and gpt2 are"),
        };
        ensure!(
            json.raw("quantization_config").is_none(),
            "it has a quantization_config, and quantized checkpoints are not supported; \
             give the model that it was made from, and --dtype q8_0 or q4_0"
        );
        for key in ["attention_chunk_size", "per_layer_config"] {
            ensure!(!json.is_on(key), "{key} is not supported");
        }
        ensure!(json.get("is_causal")? != Some(false), "is_causal: false is not supported");
        if let Some(file) = json.get::<String>("transformers_weights")? {
            ensure!(
                ["model.safetensors", "model.safetensors.index.json"].contains(&file.as_str()),
                "transformers_weights is not supported; remove it, and name {file:?} model.safetensors"
            );
        }
        let Self { heads, kv_heads, .. } = config;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} heads are no multiple of {kv_heads} key heads"
        );
        Ok(config)
    }

    fn llama(json: &Fields) -> Result<Self> {
        let config = Self::rotary(json, 32_000, 11_008, 2048, None)?;
        let attention_bias = json.get("attention_bias")?.unwrap_or(false);
        Ok(Self {
            window: Window::of_cache(json, config.layers)?,
            biases: [attention_bias, attention_bias, json.get("mlp_bias")?.unwrap_or(false)],
            ..config
        })
    }

    fn qwen2(json: &Fields) -> Result<Self> {
        let kv_heads = (!json.has("num_key_value_heads")).then_some(32);
        let config = Self::rotary(json, 151_936, 22_016, 32_768, kv_heads)?;
        Ok(Self {
            window: Window::of_qwen2(json, config.layers)?,
            biases: [true, false, false],
            ..config
        })
    }

    /// What Llama and Qwen2 share. The arguments are the defaults in which they differ.
    fn rotary(
        json: &Fields,
        vocabulary: usize,
        intermediate: usize,
        context: usize,
        kv_heads: Option<usize>,
    ) -> Result<Self> {
        let hidden = size(json, "hidden_size", 4096)?;
        let heads = size(json, "num_attention_heads", 32)?;
        let head_dim = size(json, "head_dim", hidden / heads)?;
        let context = size(json, "max_position_embeddings", context)?;
        Ok(Self {
            layers: size(json, "num_hidden_layers", 32)?,
            context,
            vocabulary: size(json, "vocab_size", vocabulary)?,
            family: Family::Llama,
            hidden,
            intermediate: size(json, "intermediate_size", intermediate)?,
            heads,
            kv_heads: size(json, "num_key_value_heads", kv_heads.unwrap_or(heads))?,
            head_dim,
            eps: json.get("rms_norm_eps")?.unwrap_or(1e-6),
            activation: activation::named(
                json.get::<String>("hidden_act")?.as_deref().unwrap_or("silu"),
            )?,
            rope: Some(Rope::parse(json, head_dim, context)?),
            window: None,
            tied: json.get("tie_word_embeddings")?.unwrap_or(false),
            biases: [false; 3],
            scale_by_head_dim: true,
            scale_by_layer: false,
        })
    }

    fn gpt2(json: &Fields) -> Result<Self> {
        // Where a file has both names, the one that all families share counts.
        let either = |shared: &str, own: &str, default| {
            size(json, if json.raw(shared).is_some() { shared } else { own }, default)
        };
        let hidden = either("hidden_size", "n_embd", 768)?;
        let heads = either("num_attention_heads", "n_head", 12)?;
        let layers = either("num_hidden_layers", "n_layer", 12)?;
        ensure!(
            hidden.is_multiple_of(heads),
            "a width of {hidden} is no multiple of {heads} heads"
        );
        let activation: Option<String> = json.get("activation_function")?;
        Ok(Self {
            layers,
            context: either("max_position_embeddings", "n_positions", 1024)?,
            vocabulary: size(json, "vocab_size", 50_257)?,
            family: Family::Gpt2,
            hidden,
            intermediate: size(json, "n_inner", 4 * hidden)?,
            heads,
            kv_heads: heads,
            head_dim: hidden / heads,
            eps: json.get("layer_norm_epsilon")?.unwrap_or(1e-5),
            activation: activation::named(activation.as_deref().unwrap_or("gelu_new"))?,
            rope: None,
            window: Window::of_cache(json, layers)?,
            tied: json.get("tie_word_embeddings")?.unwrap_or(true),
            biases: [true; 3],
            scale_by_head_dim: json.get("scale_attn_weights")?.unwrap_or(true),
            scale_by_layer: json.get("scale_attn_by_inverse_layer_idx")?.unwrap_or(false),
        })
    }

    /// What a layer's attention scores are multiplied by.
    pub(crate) fn attention_scale(&self, layer: usize) -> f64 {
        let by_size = if self.scale_by_head_dim { (self.head_dim as f64).sqrt() } else { 1.0 };
        let by_layer = if self.scale_by_layer { layer as f64 + 1.0 } else { 1.0 };
        // The factor is meant for the queries and for the keys.
        let by_rope = self.rope.as_ref().map_or(1.0, |rope| rope.attention_factor.powi(2));
        by_rope / (by_size * by_layer)
    }
}

fn size(json: &Fields, key: &str, default: usize) -> Result<usize> {
    let size = json.get(key)?.unwrap_or(default);
    ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, and must be from 1 to {MAX_SIZE}");
    Ok(size)
}
