//! Mistral: Llama with a sliding window. Its GGUF files call themselves Llama's.

use anyhow::Result;
use serde_json::json;

use super::Family;
use crate::config::Config;
use crate::fields::Fields;
use crate::window::Window;

pub const MISTRAL: Family = Family { architecture: None, ..Family::new("mistral", configure) };

fn configure(json: Fields) -> Result<Config> {
    let json = json.with_defaults(json!({
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }));
    let config = Config::rotary(&json)?;
    let window = Window::new(&json, json.get("sliding_window")?, config.layers, |_| true)?;
    Ok(Config { window, ..config })
}
