//! A GGUF file's configuration: its metadata, put under transformers' keys for its family to read.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tensor_nn::WeightFiles;

use super::{Config, NormKind};
use crate::families;
use crate::fields::Fields;
use crate::names::{GGUF, GGUF_ENCODER, GGUF_FUSED};

/// The keys that a file must have, after its architecture's name, and what transformers calls them.
const REQUIRED: [(&str, &str); 4] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("attention.head_count", "num_attention_heads"),
];

/// Where a file lacks one of these, a family's default would be wrong: the key is set to `null`.
const OPTIONAL: [(&str, &str); 8] = [
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];

/// Where a file lacks one of these, the family's default holds.
const DEFAULTED: [(&str, &str); 6] = [
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];

const SCALING: [(&str, &str); 6] = [
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

/// The metadata of one architecture.
struct Metadata<'a> {
    all: &'a Fields,
    architecture: String,
}

impl Metadata<'_> {
    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn raw(&self, key: &str) -> Option<&Value> {
        self.all.raw(&self.key(key))
    }

    fn size(&self, key: &str) -> Result<Option<usize>> {
        self.all.get(&self.key(key))
    }

    /// Copies those of `keys` that it has. Zero stands for none.
    fn copy(&self, keys: &[(&str, &str)], into: &mut Fields) {
        for (own, theirs) in keys {
            if let Some(value) = self.raw(own) {
                into.set(theirs, (value.as_f64() != Some(0.0)).then(|| value.clone()));
            }
        }
    }

    /// What transformers calls `rope_scaling`. LongRoPE's and Llama 3's factors are tensors.
    fn rope_scaling(&self) -> Result<Option<Fields>> {
        let mut scaling = Fields::default();
        self.copy(&[("rope.scale_linear", "factor")], &mut scaling);
        self.copy(&SCALING, &mut scaling);
        let kind: Option<String> = self.all.get(&self.key("rope.scaling.type"))?;
        match kind.as_deref() {
            Some("none" | "longrope") => return Ok(None),
            None | Some("linear") if scaling.raw("factor").is_none() => return Ok(None),
            kind => scaling.set("rope_type", kind.unwrap_or("linear")),
        }
        Ok(Some(scaling))
    }

    fn as_config_json(&self, weights: &WeightFiles) -> Result<Fields> {
        let mut json = Fields::default();
        for (own, theirs) in REQUIRED {
            json.set(theirs, self.all.require::<usize>(&self.key(own))?);
        }
        OPTIONAL.iter().for_each(|(_, theirs)| json.set(theirs, Value::Null));
        self.copy(&OPTIONAL, &mut json);
        self.copy(&DEFAULTED, &mut json);
        json.set("rope_scaling", self.rope_scaling()?);

        let rows = |name| weights.get(name).map(|tensor| tensor.shape().first().copied());
        json.set("vocab_size", rows("token_embd.weight")?);
        json.set("type_vocab_size", rows("token_types.weight").ok().flatten());
        json.set("tie_word_embeddings", rows("output.weight").is_err());

        let heads = super::size(&json, "num_attention_heads", 1)?;
        let head_dim =
            super::size(&json, "head_dim", json.require::<usize>("hidden_size")? / heads)?;
        json.set("head_dim", head_dim);
        if let Some(rotated) = self.size("rope.dimension_count")?.filter(|it| *it != head_dim) {
            json.set("partial_rotary_factor", rotated as f64 / head_dim as f64);
        }
        Ok(json)
    }
}

impl Config {
    /// The configuration of a GGUF file, whose `metadata` is under its own keys.
    pub(crate) fn of_gguf(metadata: &Fields, weights: &WeightFiles) -> Result<Self> {
        let architecture: String = metadata.require("general.architecture")?;
        let family = families::of_architecture(&architecture)?;
        let metadata = Metadata { all: metadata, architecture };
        let mut json = metadata.as_config_json(weights)?;
        (family.complete_gguf)(&mut json)?;
        let mut config = (family.configure)(json)?;

        let has = |name: &str| weights.get(name).is_ok();
        let experts = metadata.size("expert_count")?.unwrap_or(0);
        ensure!(
            experts == 0 || config.experts.is_some(),
            "the architecture {:?} is not supported with experts",
            metadata.architecture
        );
        config.is_gguf = true;
        config.names = match () {
            () if config.is_encoder() => &GGUF_ENCODER,
            () if has("blk.0.attn_qkv.weight") => &GGUF_FUSED,
            () => &GGUF,
        };
        config.biases = [config.names.qkv[0], "attn_output", "ffn_down"]
            .map(|module| has(&format!("blk.0.{module}.bias")));
        // The converter has added the one.
        if config.norm == NormKind::RmsPlusOne {
            config.norm = NormKind::Rms;
        }
        // Mistral's files are of Llama's architecture, and a window in one is Mistral's.
        if let Some(window) = &mut config.window {
            window.covers_prompt = true;
        }

        let Some(rope) = &mut config.rope else { return Ok(config) };
        if let Some(rotated) = metadata.size("rope.dimension_count")? {
            let key = metadata.key("rope.dimension_count");
            ensure!(rotated == 2 * rope.pairs(), "{key}: {rotated} is not supported");
        }
        // The converter reorders the rows of these queries and keys.
        rope.is_interleaved = metadata.architecture == "llama";
        let attention_factor = metadata.all.positive(&metadata.key("rope.scaling.attn_factor"))?;
        rope.attention_factor *= attention_factor.unwrap_or(1.0);
        if has("rope_factors_long.weight") {
            let key = "rope.scaling.original_context_length";
            let original = metadata.size(key)?;
            rope.long_after = Some(original.with_context(|| format!("it has no {key}"))?);
            rope.stored_divisors = &["rope_factors_short", "rope_factors_long"];
        } else if has("rope_freqs.weight") {
            rope.stored_divisors = &["rope_freqs"];
        }
        Ok(config)
    }
}
