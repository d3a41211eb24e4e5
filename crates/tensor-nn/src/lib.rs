//! Neural networks: layers, losses, optimizers, training on several devices, and safetensors files.

// The derive macro names the trait by this path.
extern crate self as tensor_nn;

mod attention;
mod batch_norm;
mod checkpoint;
mod collective;
mod conv;
mod data_parallel;
mod dropout;
mod embedding;
mod kv_cache;
mod linear;
mod loss;
mod module;
mod norm;
mod optimizer;
mod parameter;
mod recurrent;
mod rotary;
mod schedule;
mod sequential;
mod weights;

pub use attention::MultiheadAttention;
pub use batch_norm::BatchNorm;
pub use checkpoint::Checkpoint;
pub use collective::{all_reduce, broadcast};
pub use conv::{
    Conv, Conv1d, Conv2d, Conv3d, ConvTranspose, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d,
};
pub use data_parallel::DataParallel;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use kv_cache::KvCache;
pub use linear::Linear;
pub use loss::{
    CrossEntropyOptions, Reduction, binary_cross_entropy, binary_cross_entropy_with_logits,
    cross_entropy, cross_entropy_with, huber_loss, kl_div, l1_loss, mse_loss, nll_loss,
    smooth_l1_loss,
};
pub use module::{Members, Mode, Module};
pub use norm::{GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use optimizer::{Adam, AdamLike, AdamW, Optimizer, OptimizerState, Sgd, clip_grad_norm};
pub use parameter::Parameter;
pub use recurrent::{Gru, Lstm, RnnOptions};
pub use rotary::RotaryEmbedding;
pub use schedule::Schedule;
pub use sequential::{Layer, Sequential};
pub use tensor_derive::NnModule as Module;
pub use weights::{
    LoadOptions, LoadReport, ShapeMismatch, StoredTensor, WeightFiles, save_safetensors,
    save_safetensors_with,
};
