//! A model's configuration, reduced to what one transformer needs to be any of the families.

mod gguf;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::activation::{self, Activation};
use crate::families;
use crate::fields::Fields;
use crate::names::{self, Names};
use crate::rope::Rope;
use crate::window::Window;

/// The largest size of any dimension. It keeps a damaged file's numbers from overflowing.
const MAX_SIZE: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NormKind {
    Rms,
    /// Its stored weight is one less than its scale.
    RmsPlusOne,
    Layer,
}

/// Where the norms of the attention and of the MLP stand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NormPlacement {
    Before,
    /// Also on what each adds to the residual.
    Around,
    /// Only on the residual, once each has been added.
    After,
}

/// A mixture of experts in the place of the MLP.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub count: usize,
    /// How many of them a token takes.
    pub active: usize,
    pub intermediate: usize,
    /// Whether the weights of a token's experts are made to add up to 1.
    pub is_normalized: bool,
    /// The last layer of each so many has experts, unless it is listed as dense.
    pub period: usize,
    pub dense_layers: Vec<usize>,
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
    pub(crate) names: &'static Names,
    pub(crate) is_gguf: bool,
    /// Whether the checkpoint has more than this transformer, such as a vision tower.
    pub(crate) is_part_of_model: bool,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) activation: Activation,
    pub(crate) is_gated: bool,
    pub(crate) experts: Option<Experts>,
    pub(crate) norm: NormKind,
    pub(crate) norm_placement: NormPlacement,
    pub(crate) has_qk_norm: bool,
    pub(crate) eps: f64,
    /// None for learned positions.
    pub(crate) rope: Option<Rope>,
    /// That of the layers with a window, if it is another.
    pub(crate) local_rope: Option<Rope>,
    pub(crate) window: Option<Window>,
    /// Whether the head is the token embedding. A stored head that differs overrules the file's word.
    pub(crate) tied: bool,
    /// Whether the fused QKV, the attention output and the MLP have biases.
    pub(crate) biases: [bool; 3],
    /// Only an encoder has any.
    pub(crate) token_types: Option<usize>,
    pub(crate) embedding_scale: Option<f64>,
    pub(crate) query_scale: f64,
    pub(crate) scale_by_layer: bool,
    /// The soft caps of the attention scores and of the logits.
    pub(crate) attention_cap: Option<f64>,
    pub(crate) logit_cap: Option<f64>,
}

impl Config {
    /// Reads `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(&Fields::read(&path)?).with_context(|| path.display().to_string())
    }

    fn parse(json: &Fields) -> Result<Self> {
        let family = families::of_model_type(&json.require::<String>("model_type")?)?;
        let config = (family.configure)(json.clone())?;
        ensure!(
            json.raw("quantization_config").is_none(),
            "it has a quantization_config, and such quantized checkpoints are not supported; \
             give a GGUF file, or the model that it was made from and --dtype q8_0 or q4_0"
        );
        for key in ["attention_chunk_size", "per_layer_config"] {
            ensure!(!json.is_on(key), "{key} is not supported");
        }
        let is_causal = json.get("is_causal")?.unwrap_or(!config.is_encoder());
        ensure!(is_causal != config.is_encoder(), "is_causal: {is_causal} is not supported");
        if let Some(file) = json.get::<String>("transformers_weights")? {
            ensure!(
                ["model.safetensors", "model.safetensors.index.json"].contains(&file.as_str()),
                "transformers_weights is not supported; remove it, and name {file:?} model.safetensors"
            );
        }
        Ok(config)
    }

    /// Llama, with its defaults, but for its window and its biases.
    pub(crate) fn rotary(json: &Fields) -> Result<Self> {
        let config = Self::sized(json)?;
        let rope = Rope::parse(json, config.head_dim, config.context)?;
        // Qwen's users add YaRN to a file, and leave its `max_position_embeddings`.
        let context = config.context.max(rope.context.unwrap_or(0).min(MAX_SIZE));
        Ok(Self { context, rope: Some(rope), ..config })
    }

    /// The first transformers' form: learned positions, layer norms, biases, and no gate.
    pub(crate) fn classic(json: &Fields) -> Result<Self> {
        let config = Self::sized(json)?;
        let Self { hidden, heads, .. } = config;
        ensure!(
            hidden.is_multiple_of(heads),
            "a width of {hidden} is no multiple of {heads} heads"
        );
        Ok(Self { is_gated: false, norm: NormKind::Layer, biases: [true; 3], ..config })
    }

    /// As [`rotary`](Self::rotary), without the rotary embedding.
    pub(crate) fn sized(json: &Fields) -> Result<Self> {
        let hidden = size(json, "hidden_size", 4096)?;
        let heads = size(json, "num_attention_heads", 32)?;
        let kv_heads = size(json, "num_key_value_heads", heads)?;
        let head_dim = size(json, "head_dim", hidden / heads)?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} heads are no multiple of {kv_heads} key heads"
        );
        Ok(Self {
            layers: size(json, "num_hidden_layers", 32)?,
            context: size(json, "max_position_embeddings", 2048)?,
            vocabulary: size(json, "vocab_size", 32_000)?,
            names: &names::LLAMA,
            is_gguf: false,
            is_part_of_model: false,
            hidden,
            intermediate: size(json, "intermediate_size", 11_008)?,
            heads,
            kv_heads,
            head_dim,
            activation: activation::read(json, "hidden_act", "silu")?,
            is_gated: true,
            experts: None,
            norm: NormKind::Rms,
            norm_placement: NormPlacement::Before,
            has_qk_norm: false,
            eps: json.get("rms_norm_eps")?.unwrap_or(1e-6),
            rope: None,
            local_rope: None,
            window: None,
            tied: json.get("tie_word_embeddings")?.unwrap_or(false),
            biases: [false; 3],
            token_types: None,
            embedding_scale: None,
            query_scale: (head_dim as f64).sqrt().recip(),
            scale_by_layer: false,
            attention_cap: None,
            logit_cap: None,
        })
    }

    /// Whether it gives embeddings, and no logits.
    pub fn is_encoder(&self) -> bool {
        self.token_types.is_some()
    }

    /// The width of its hidden states.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// What a layer's attention scores are multiplied by.
    pub(crate) fn attention_scale(&self, layer: usize) -> f64 {
        self.query_scale / if self.scale_by_layer { layer as f64 + 1.0 } else { 1.0 }
    }

    /// A layer's experts, if it has any.
    pub(crate) fn experts_of(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| {
            (layer + 1).is_multiple_of(experts.period) && !experts.dense_layers.contains(&layer)
        })
    }

    /// Whether a text of `len` tokens takes the rotary frequencies that are meant for long ones.
    pub(crate) fn is_long(&self, len: usize) -> bool {
        self.rope.as_ref().and_then(|rope| rope.long_after).is_some_and(|after| len > after)
    }

    /// Whether decoding forgets tokens that a prefill of the same text would see.
    pub(crate) fn only_cache_forgets(&self) -> bool {
        self.window.as_ref().is_some_and(|window| !window.covers_prompt)
    }
}

pub(crate) fn size(json: &Fields, key: &str, default: usize) -> Result<usize> {
    let size = json.get(key)?.unwrap_or(default);
    ensure!((1..=MAX_SIZE).contains(&size), "{key} is {size}, and must be from 1 to {MAX_SIZE}");
    Ok(size)
}
