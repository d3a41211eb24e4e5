//! Llama 1 to 3, and the many models of its form, such as SmolLM2.

use anyhow::Result;

use super::Family;
use crate::config::Config;
use crate::fields::Fields;
use crate::window::Window;

pub const LLAMA: Family = Family::new("llama", configure);

fn configure(json: Fields) -> Result<Config> {
    let config = Config::rotary(&json)?;
    let attention_bias = json.get("attention_bias")?.unwrap_or(false);
    Ok(Config {
        window: Window::of_cache(&json, config.layers)?,
        biases: [attention_bias, attention_bias, json.get("mlp_bias")?.unwrap_or(false)],
        ..config
    })
}
