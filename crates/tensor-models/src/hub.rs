//! Downloads from the Hugging Face hub.
//!
//! `hf-hub` makes the transfers. Its streams are used and not its cache, which takes in any answer
//! unchecked, an error page too, under a path that the server chooses.

mod cache;
mod client;
mod download;
mod file_names;
mod gguf;
mod hash;
mod locate;
mod name;
mod pinned;
pub mod progress;
mod retry;
mod settings;
mod snapshot;

pub use client::Refused;
pub use file_names::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, DEFAULT_TEMPLATE, TEMPLATE, companions,
};
pub use file_names::{ENCODER_CONFIG, MODULES, PROMPTS_CONFIG, pooling_config};
pub use locate::{locate, locate_checked};
pub use pinned::Pinned;
