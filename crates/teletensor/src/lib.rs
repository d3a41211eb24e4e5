//! A tensor library whose [`Device`] may be this machine's CPU, its GPU, or another machine's.
//!
//! A program does not change when its device does:
//!
//! ```
//! use teletensor::{Device, Tensor};
//!
//! // `cpu`, or what TELETENSOR_DEVICE names, such as ws://127.0.0.1:3000.
//! let device = Device::from_env()?;
//! let x = Tensor::from_vec(vec![1f32, 2., 3., 4.], [2, 2], &device)?;
//! let y = x.matmul(&x)?.add(&x)?.relu()?;
//! assert_eq!(y.to_vec::<f32>()?, [8., 12., 18., 26.]);
//! # Ok::<(), teletensor::Error>(())
//! ```
//!
//! | feature | adds |
//! |---|---|
//! | `cpu` (default) | `Device::cpu` |
//! | `wgpu` | `Device::wgpu`, and `wgpu:N` and `cuda:N` device strings |
//! | `remote-websocket` | `RemoteHost::websocket` and `ws://` and `wss://` device strings |
//! | `remote-iroh` | `RemoteHost::iroh` and `iroh://` device strings |
//! | `remote-server` | `RemoteServer` |
//! | `models` | the module `models`: the Hugging Face hub, tokenizers and language models |
//!
//! What these pages show keeps working in later releases. Hidden items and the `tensor-*` crates
//! behind this one carry no such promise.

#[cfg(any(feature = "remote-websocket", feature = "remote-iroh"))]
mod workers;

pub use tensor_core::*;
#[cfg(any(feature = "remote-websocket", feature = "remote-iroh"))]
pub use workers::{Announcement, RpcOptions, TensorChannel, Workers};

/// Pretrained models, from the Hugging Face hub or from a folder.
///
/// A [`LanguageModel`](models::LanguageModel) is ready to run:
///
/// ```no_run
/// use teletensor::Device;
/// use teletensor::models::{GenerateOptions, LanguageModel};
///
/// let device = Device::from_env()?;
/// let model = LanguageModel::from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", &device)?;
/// let answer = model.generate("Name three rivers.", &GenerateOptions::default().max_tokens(64))?;
/// # Ok::<(), teletensor::Error>(())
/// ```
///
/// For a model that you write yourself, a [`Repository`](models::Repository) has the weights, the
/// tokenizer and any other file:
///
/// ```no_run
/// use teletensor::Device;
/// use teletensor::models::Repository;
///
/// let device = Device::from_env()?;
/// let repository = Repository::open("sentence-transformers/all-MiniLM-L6-v2")?;
/// let table = repository.weights()?.load("embeddings.word_embeddings.weight", &device)?;
/// let (ids, mask) = repository.tokenizer()?.encode_batch(&["A cat.", "A small dog."], &device)?;
/// let config = std::fs::read_to_string(repository.file("config.json")?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "models")]
pub mod models {
    pub use tensor_models::*;
}

/// Layers, losses, optimizers, training on several devices, and safetensors files.
pub mod nn {
    pub use tensor_derive::Module;
    pub use tensor_nn::*;
}
