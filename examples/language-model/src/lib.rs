//! Llama, Qwen2 and GPT-2, written on Teletensor's public interface alone.

mod activation;
mod adapter;
mod checkpoint;
mod config;
mod decode;
mod fields;
pub mod files;
mod formats;
mod load;
mod model;
mod parts;
pub mod program;
mod rope;
mod sampler;
mod settings;
mod source;
mod split;
mod text;
mod weight;
mod window;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use decode::{Generated, Generation};
pub use model::{Model, State};
pub use settings::Settings;
pub use source::{Source, locate};
pub use split::{Share, split};
pub use tensor_hub::{COMPANIONS, Refused, companions};
pub use text::{Conversation, Text};
pub use weight::Tuning;
