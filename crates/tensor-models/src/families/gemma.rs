//! Gemma 2, and the text model of Gemma 3: norms around each block, and windows in most layers.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Family;
use crate::activation;
use crate::config::{Config, NormKind, NormPlacement, size};
use crate::fields::Fields;
use crate::names::{LLAMA, Names};
use crate::rope::Rope;
use crate::window::Window;

pub const GEMMA2: Family =
    Family { complete_gguf: |json| query_scale(json, 46), ..Family::new("gemma2", gemma2) };
pub const GEMMA3_TEXT: Family = Family {
    architecture: Some("gemma3"),
    complete_gguf: |json| query_scale(json, 62),
    ..Family::new("gemma3_text", gemma3_text)
};
/// With a vision tower, which is not loaded.
pub const GEMMA3: Family = Family { architecture: None, ..Family::new("gemma3", gemma3) };

const NAMES: Names = Names {
    roots: &[
        ("model.", "lm_head"),
        ("model.language_model.", "lm_head"),
        ("language_model.model.", "language_model.lm_head"),
    ],
    attention_out_norm: "post_attention_layernorm",
    mlp_norm: "pre_feedforward_layernorm",
    mlp_out_norm: "post_feedforward_layernorm",
    ..LLAMA
};

/// A GGUF file lacks the scale. It is the head's size, but for the 27B model of `largest` layers.
fn query_scale(json: &mut Fields, largest: usize) -> Result<()> {
    let scalar = if size(json, "num_hidden_layers", 1)? == largest {
        size(json, "hidden_size", 1)? / size(json, "num_attention_heads", 1)?
    } else {
        size(json, "head_dim", 256)?
    };
    json.set("query_pre_attn_scalar", scalar);
    Ok(())
}

/// Every layer has the window, but for the last of each `period`.
fn gemma(json: Fields, period: usize) -> Result<Config> {
    let json = json.with_defaults(json!({
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": true,
    }));
    let key = "use_bidirectional_attention";
    ensure!(!json.is_on(key), "{key} is not supported");
    let config = Config::rotary(&json)?;
    let bias = json.get("attention_bias")?.unwrap_or(false);
    let is_sliding = |layer: usize| !(layer + 1).is_multiple_of(period);
    Ok(Config {
        names: &NAMES,
        activation: activation::read(&json, "hidden_activation", "gelu_pytorch_tanh")?,
        norm: NormKind::RmsPlusOne,
        norm_placement: NormPlacement::Around,
        window: Window::new(&json, json.get("sliding_window")?, config.layers, is_sliding)?,
        biases: [bias, bias, false],
        embedding_scale: Some((config.hidden as f64).sqrt()),
        query_scale: json.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip(),
        logit_cap: json.positive("final_logit_softcapping")?,
        ..config
    })
}

fn gemma2(json: Fields) -> Result<Config> {
    let json = json.with_defaults(json!({
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }));
    Ok(Config { attention_cap: json.positive("attn_logit_softcapping")?, ..gemma(json, 2)? })
}

fn gemma3_text(json: Fields) -> Result<Config> {
    let mut json = json.with_defaults(json!({
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }));
    // The layers with a window have a rotary embedding of their own.
    let by_layer_type: Fields = json.get("rope_parameters")?.unwrap_or_default();
    let mut local = Fields::default();
    local.set("rope_parameters", by_layer_type.raw("sliding_attention").cloned());
    local.set("rope_theta", json.raw("rope_local_base_freq").cloned());
    let global: Fields = by_layer_type.get("full_attention")?.unwrap_or_default();
    let scaling: Fields = json.get("rope_scaling")?.unwrap_or_default();
    json.set("rope_scaling", scaling.with_defaults(global.into()));
    json.set("rope_parameters", Fields::default());

    let period = size(&json, "sliding_window_pattern", 6)?;
    let config = gemma(json, period)?;
    let local_rope = Rope::parse(&local, config.head_dim, config.context)?;
    Ok(Config { has_qk_norm: true, local_rope: Some(local_rope), ..config })
}

fn gemma3(json: Fields) -> Result<Config> {
    let config = gemma3_text(json.get("text_config")?.unwrap_or_default())?;
    let tied = json.get("tie_word_embeddings")?.unwrap_or(true);
    // With its vision tower, transformers leaves the logits without a soft cap.
    Ok(Config { tied, logit_cap: None, is_part_of_model: true, ..config })
}
