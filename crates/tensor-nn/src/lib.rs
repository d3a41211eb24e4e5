//! The layers of neural networks, and safetensors files.

mod embedding;
mod kv_cache;
mod linear;
mod norm;
mod rotary;
mod weights;

pub use embedding::Embedding;
pub use kv_cache::KvCache;
pub use linear::Linear;
pub use norm::{LayerNorm, RmsNorm};
pub use rotary::RotaryEmbedding;
pub use weights::{StoredTensor, WeightFiles, save_safetensors};
