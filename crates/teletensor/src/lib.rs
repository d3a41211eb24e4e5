//! A tensor library whose [`Device`] may be this machine's processor, its GPU, or another machine's.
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
//!
//! What these pages show keeps working in later releases. Hidden items and the `tensor-*` crates
//! behind this one carry no such promise.

pub use tensor_core::*;

/// Layers, losses, optimizers, training on several devices, and safetensors files.
pub mod nn {
    pub use tensor_nn::*;
}
