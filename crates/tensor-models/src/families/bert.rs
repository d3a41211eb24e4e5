//! BERT: an encoder, with layer norms after each residual.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Family;
use crate::activation;
use crate::config::{Config, NormPlacement, size};
use crate::fields::Fields;
use crate::names::{LLAMA, Names};

pub const BERT: Family = Family::new("bert", configure);

const NAMES: Names = Names {
    roots: &[("bert.", "")],
    tokens: "embeddings.word_embeddings",
    positions: "embeddings.position_embeddings",
    token_types: "embeddings.token_type_embeddings",
    norm: "embeddings.LayerNorm",
    layer: "encoder.layer.",
    qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
    out: "attention.output.dense",
    attention_out_norm: "attention.output.LayerNorm",
    up: &["intermediate.dense"],
    down: "output.dense",
    mlp_out_norm: "output.LayerNorm",
    ..LLAMA
};

fn configure(json: Fields) -> Result<Config> {
    let json = json.with_defaults(json!({
        "vocab_size": 30_522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "max_position_embeddings": 512,
    }));
    ensure!(!json.is_on("is_decoder"), "is_decoder is not supported");
    if let Some(kind) = json.get::<String>("position_embedding_type")? {
        ensure!(kind == "absolute", "the position_embedding_type {kind:?} is not supported");
    }
    Ok(Config {
        names: &NAMES,
        eps: json.get("layer_norm_eps")?.unwrap_or(1e-12),
        activation: activation::read(&json, "hidden_act", "gelu")?,
        norm_placement: NormPlacement::After,
        token_types: Some(size(&json, "type_vocab_size", 2)?),
        tied: false,
        ..Config::classic(&json)?
    })
}
