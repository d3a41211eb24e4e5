//! Finds a model's folder: the one that is named, or its copy from the Hugging Face hub.
//!
//! `hf-hub` makes the transfers. Its streams are used and not its cache, which takes in any answer
//! unchecked, an error page too, under a path that the server chooses.

mod cache;
mod companions;
mod download;
mod hash;
mod hub;
mod locate;
mod name;
pub mod progress;
mod retry;
mod settings;
mod snapshot;

pub use companions::{COMPANIONS, companions};
pub use hub::Refused;
pub use locate::locate;
