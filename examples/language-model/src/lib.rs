//! Llama, Qwen2 and GPT-2, written on Teletensor's public interface alone.

mod checkpoint;
mod config;
mod decode;
mod files;
mod hub;
mod load;
mod model;
mod parts;
pub mod program;
mod progress;
mod split;
mod text;
mod weight;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decode::{Generated, Generation};
pub use hub::{Refused, locate};
pub use model::{Model, State};
pub use split::{Share, split};
pub use text::Text;
pub use weight::Tuning;
