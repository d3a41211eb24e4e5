//! Pretrained models: their files on the Hugging Face hub, their tokenizers, and the Llama, Qwen2
//! and GPT-2 families with decoding and training.

mod activation;
mod adapter;
mod checkpoint;
mod config;
mod corpus;
mod dataset;
mod decode;
mod error;
mod fields;
mod files;
mod fingerprint;
mod formats;
mod generation_config;
mod hub;
mod language_model;
mod load;
mod model;
mod parts;
mod precision;
mod repository;
mod rope;
mod sampler;
mod save;
mod source;
mod split;
mod tokenizer;
mod trainer;
mod weight;
mod window;

pub use language_model::{GenerateOptions, LanguageModel, LoadOptions};
pub use repository::Repository;
pub use tokenizer::Tokenizer;

/// What Teletensor's own programs are written with. Any release may change it.
#[doc(hidden)]
pub mod unstable {
    pub use crate::checkpoint::Checkpoint;
    pub use crate::config::Config;
    pub use crate::corpus::Corpus;
    pub use crate::dataset::{DataFormat, Dataset};
    pub use crate::decode::{Generated, Generation};
    pub use crate::generation_config::GenerationConfig;
    pub use crate::model::{Model, State};
    pub use crate::source::{Source, locate};
    pub use crate::split::{Placement, split};
    pub use crate::tokenizer::Conversation;
    pub use crate::trainer::Trainer;
    pub use crate::weight::Tuning;

    /// Downloads of any model, whatever its family.
    pub mod hub {
        pub use crate::hub::{COMPANIONS, Refused, companions, locate, progress};
    }
}
