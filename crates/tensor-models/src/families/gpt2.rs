//! GPT-2: layer norms, learned positions, and matrices that are stored as `[in, out]`.

use anyhow::Result;

use super::Family;
use crate::activation;
use crate::config::{Config, size};
use crate::fields::Fields;
use crate::names::{LLAMA, Names};
use crate::parts::Layout;
use crate::window::Window;

pub const GPT2: Family = Family {
    complete_gguf: |json| {
        json.set("n_inner", json.raw("intermediate_size").cloned());
        json.set("layer_norm_epsilon", json.raw("layer_norm_eps").cloned());
        Ok(())
    },
    ..Family::new("gpt2", configure)
};

const NAMES: Names = Names {
    roots: &[("transformer.", "lm_head")],
    layout: Layout::Transposed,
    tokens: "wte",
    positions: "wpe",
    norm: "ln_f",
    layer: "h.",
    attention_norm: "ln_1",
    qkv: &["attn.c_attn"],
    out: "attn.c_proj",
    mlp_norm: "ln_2",
    up: &["mlp.c_fc"],
    down: "mlp.c_proj",
    ..LLAMA
};

fn configure(json: Fields) -> Result<Config> {
    // Where a file has both names, the one that all families share counts.
    let mut shape = Fields::default();
    for (shared, own, default) in [
        ("hidden_size", "n_embd", 768),
        ("num_attention_heads", "n_head", 12),
        ("num_hidden_layers", "n_layer", 12),
        ("max_position_embeddings", "n_positions", 1024),
        ("vocab_size", "vocab_size", 50_257),
    ] {
        let key = if json.raw(shared).is_some() { shared } else { own };
        shape.set(shared, size(&json, key, default)?);
    }
    let config = Config::classic(&shape)?;
    let is_scaled = json.get("scale_attn_weights")?.unwrap_or(true);
    Ok(Config {
        names: &NAMES,
        intermediate: size(&json, "n_inner", 4 * config.hidden)?,
        eps: json.get("layer_norm_epsilon")?.unwrap_or(1e-5),
        activation: activation::read(&json, "activation_function", "gelu_new")?,
        window: Window::of_cache(&json, config.layers)?,
        tied: json.get("tie_word_embeddings")?.unwrap_or(true),
        query_scale: if is_scaled { config.query_scale } else { 1.0 },
        scale_by_layer: json.get("scale_attn_by_inverse_layer_idx")?.unwrap_or(false),
        ..config
    })
}
