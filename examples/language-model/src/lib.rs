//! Llama, Qwen2 and GPT-2, written on Teletensor's public interface alone.

mod checkpoint;
mod config;
mod decode;
mod files;
mod hub;
mod model;
mod parts;
mod progress;
mod text;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decode::{Generated, Generation};
pub use hub::{Refused, locate};
pub use model::{Model, State};
pub use text::Text;
