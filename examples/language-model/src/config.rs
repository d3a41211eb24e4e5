//! A model's `config.json`, reduced to what one transformer needs to be any of the families.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use teletensor::Tensor;
use teletensor::nn::RotaryEmbedding;

use crate::files;

/// The largest size of any dimension. It keeps a damaged file's numbers from overflowing.
const MAX_SIZE: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    /// RMS norm, rotary positions and a gated feed-forward layer. Qwen2 adds biases to it.
    Llama,
    /// Layer norm, learned positions, and matrices stored as `[in, out]`.
    Gpt2,
}

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many transformer layers it has.
    pub layers: usize,
    /// The most tokens that it takes.
    pub context: usize,
    /// How many token ids there are.
    pub vocabulary: usize,
    pub(crate) family: Family,
    pub(crate) hidden: usize,
    pub(crate) inner: usize,
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) eps: f64,
    pub(crate) activation: fn(&Tensor) -> teletensor::Result<Tensor>,
    /// Empty for learned positions.
    pub(crate) frequencies: Vec<f32>,
    pub(crate) tied: bool,
    /// Whether the joined query-key-value, the attention output and the feed-forward layers have biases.
    pub(crate) biases: [bool; 3],
    scale_by_size: bool,
    scale_by_layer: bool,
}

#[derive(Deserialize)]
struct Stored {
    vocab_size: usize,
    #[serde(alias = "n_embd")]
    hidden_size: usize,
    #[serde(alias = "n_layer")]
    num_hidden_layers: usize,
    #[serde(alias = "n_head")]
    num_attention_heads: usize,
    #[serde(alias = "n_positions")]
    max_position_embeddings: usize,
    #[serde(alias = "n_inner")]
    intermediate_size: Option<usize>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(alias = "layer_norm_epsilon")]
    rms_norm_eps: Option<f64>,
    #[serde(alias = "activation_function")]
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Config {
    /// Reads `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(files::json(&path)?).with_context(|| path.display().to_string())
    }

    fn parse(json: Value) -> Result<Self> {
        let kind = json["model_type"].as_str().context("it has no model_type")?.to_owned();
        let family = match &*kind {
            "llama" | "qwen2" => Family::Llama,
            "gpt2" => Family::Gpt2,
            other => bail!("the model type {other:?} is not supported; llama, qwen2 and gpt2 are"),
        };
        ensure!(json["quantization_config"].is_null(), "quantized checkpoints are not supported");
        ensure!(json["use_sliding_window"] != true, "sliding-window attention is not supported");
        let stored: Stored = serde_json::from_value(json)?;
        let is_gpt2 = family == Family::Gpt2;

        let (hidden, heads) = (stored.hidden_size, stored.num_attention_heads);
        let key_heads = stored.num_key_value_heads.unwrap_or(heads);
        let head_size = stored.head_dim.unwrap_or(hidden / heads.max(1));
        let inner = stored.intermediate_size.unwrap_or(hidden.saturating_mul(4));
        let (layers, context, vocabulary) =
            (stored.num_hidden_layers, stored.max_position_embeddings, stored.vocab_size);
        for size in [hidden, heads, key_heads, head_size, inner, layers, context, vocabulary] {
            ensure!((1..=MAX_SIZE).contains(&size), "one of its sizes is {size}");
        }
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} heads are no multiple of {key_heads} key heads"
        );

        let activation =
            match stored.hidden_act.as_deref().unwrap_or(if is_gpt2 { "gelu_new" } else { "silu" })
            {
                "silu" | "swish" => Tensor::silu,
                "gelu_new" | "gelu_pytorch_tanh" => Tensor::gelu_tanh,
                "gelu" => Tensor::gelu,
                "relu" => Tensor::relu,
                other => bail!("the activation {other:?} is not supported"),
            };
        let rope = stored.rope_scaling.or(stored.rope_parameters).unwrap_or_default();
        let attention_bias = stored.attention_bias == Some(true);
        Ok(Self {
            layers,
            context,
            vocabulary,
            family,
            hidden,
            inner,
            heads,
            key_heads,
            head_size,
            eps: stored.rms_norm_eps.unwrap_or(if is_gpt2 { 1e-5 } else { 1e-6 }),
            activation,
            frequencies: if is_gpt2 {
                Vec::new()
            } else {
                rope.frequencies(head_size, stored.rope_theta)?
            },
            tied: stored.tie_word_embeddings.unwrap_or(is_gpt2),
            biases: match &*kind {
                "gpt2" => [true; 3],
                "qwen2" => [true, false, false],
                _ => [attention_bias, attention_bias, stored.mlp_bias == Some(true)],
            },
            scale_by_size: stored.scale_attn_weights != Some(false),
            scale_by_layer: stored.scale_attn_by_inverse_layer_idx == Some(true),
        })
    }

    /// What a layer's attention scores are multiplied by.
    pub(crate) fn attention_scale(&self, layer: usize) -> f64 {
        let by_size = if self.scale_by_size { (self.head_size as f64).sqrt() } else { 1.0 };
        let by_layer = if self.scale_by_layer { layer as f64 + 1.0 } else { 1.0 };
        1.0 / (by_size * by_layer)
    }
}

impl Rope {
    fn frequencies(&self, head_size: usize, base: Option<f64>) -> Result<Vec<f32>> {
        let need = |value: Option<f64>, name: &str| {
            value.with_context(|| format!("its rotary scaling has no {name}"))
        };
        let plain =
            RotaryEmbedding::frequencies(head_size, self.rope_theta.or(base).unwrap_or(10_000.0));
        let scaled = |scale: &dyn Fn(f64) -> f64| {
            plain.iter().map(|f| scale(f64::from(*f)) as f32).collect()
        };
        match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "default" => Ok(plain),
            "linear" => {
                need(self.factor, "factor").map(|factor| scaled(&|frequency| frequency / factor))
            }
            // Waves that turned often within the original context keep their speed, slow ones are
            // slowed by the factor, and those between are blended.
            "llama3" => {
                let factor = need(self.factor, "factor")?;
                let (low, high) = (
                    need(self.low_freq_factor, "low_freq_factor")?,
                    need(self.high_freq_factor, "high_freq_factor")?,
                );
                let original = need(
                    self.original_max_position_embeddings,
                    "original_max_position_embeddings",
                )?;
                Ok(scaled(&|frequency| {
                    let kept = ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / factor)
                }))
            }
            other => bail!("the rotary scaling {other:?} is not supported; linear and llama3 are"),
        }
    }
}
