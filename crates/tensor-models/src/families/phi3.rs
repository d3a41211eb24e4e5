//! Phi-3 and Phi-4: Llama with fused matrices, and a rotary embedding that may cover part of a head.

use anyhow::Result;
use serde_json::json;

use super::Family;
use crate::config::Config;
use crate::fields::Fields;
use crate::names::{LLAMA, Names};
use crate::rope::Rope;
use crate::window::Window;

pub const PHI3: Family = Family::new("phi3", configure);

const NAMES: Names = Names { qkv: &["self_attn.qkv_proj"], up: &["mlp.gate_up_proj"], ..LLAMA };

fn configure(json: Fields) -> Result<Config> {
    let json = json.with_defaults(json!({
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }));
    let config = Config::sized(&json)?;
    Ok(Config {
        names: &NAMES,
        rope: Some(Rope::parse_partial(&json, config.head_dim, config.context)?),
        window: Window::of_all_layers(&json, json.get("sliding_window")?, config.layers)?,
        ..config
    })
}
