//! Qwen2, which is Llama with biases; Qwen3, which normalizes queries and keys in their place; and
//! Qwen3's mixture of experts.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Family;
use crate::config::{Config, Experts, size};
use crate::fields::Fields;
use crate::window::Window;

pub const QWEN2: Family = Family::new("qwen2", qwen2);
pub const QWEN3: Family = Family::new("qwen3", qwen3);
pub const QWEN3_MOE: Family = Family {
    architecture: Some("qwen3moe"),
    complete_gguf: |json| {
        json.set("norm_topk_prob", true);
        Ok(())
    },
    ..Family::new("qwen3_moe", qwen3_moe)
};

fn qwen2(json: Fields) -> Result<Config> {
    let json = json.with_defaults(json!({
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    }));
    let config = Config::rotary(&json)?;
    let first = json.get("max_window_layers")?.unwrap_or(28);
    let window = Window::new(&json, window_size(&json)?, config.layers, |layer| layer >= first)?;
    Ok(Config { window, biases: [true, false, false], ..config })
}

fn window_size(json: &Fields) -> Result<Option<usize>> {
    match json.is_on("use_sliding_window") {
        true if json.has("sliding_window") => json.get("sliding_window"),
        true => Ok(Some(4096)),
        false => Ok(None),
    }
}

fn qwen3(json: Fields) -> Result<Config> {
    with_qk_norm(json.with_defaults(json!({ "head_dim": 128 })))
}

fn with_qk_norm(json: Fields) -> Result<Config> {
    let bias = json.get("attention_bias")?.unwrap_or(false);
    Ok(Config { has_qk_norm: true, biases: [bias, bias, false], ..qwen2(json)? })
}

fn qwen3_moe(json: Fields) -> Result<Config> {
    let json = json.with_defaults(json!({
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
    }));
    let count_key = if json.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
    let experts = Experts {
        count: size(&json, count_key, 128)?,
        active: size(&json, "num_experts_per_tok", 8)?,
        intermediate: size(&json, "moe_intermediate_size", 768)?,
        is_normalized: json.get("norm_topk_prob")?.unwrap_or(false),
        period: size(&json, "decoder_sparse_step", 1)?,
        dense_layers: json.list("mlp_only_layers")?,
    };
    let Experts { count, active, .. } = experts;
    ensure!(active <= count, "num_experts_per_tok is {active}, and there are {count} experts");
    let config = with_qk_norm(json.clone())?;
    let window = Window::of_all_layers(&json, window_size(&json)?, config.layers)?;
    Ok(Config { experts: Some(experts), window, ..config })
}
