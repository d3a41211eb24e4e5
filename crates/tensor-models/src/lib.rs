//! Pretrained models: their files on the Hugging Face hub, their tokenizers, and one transformer for
//! their families, with batched decoding and training.

mod activation;
mod adapter;
mod checkpoint;
mod completion;
mod config;
mod corpus;
mod dataset;
mod decode;
mod embedding;
mod engine;
mod error;
mod families;
mod fields;
mod files;
mod fingerprint;
mod formats;
mod generation_config;
mod gguf;
mod hub;
mod kv_cache;
mod language_model;
mod layer;
mod load;
mod load_options;
mod memory;
mod model;
mod names;
mod parts;
mod precision;
mod repository;
mod rope;
mod rotary;
mod sampler;
mod save;
mod source;
mod split;
mod step;
mod tokenizer;
mod trainer;
mod weight;
mod window;

pub use completion::{Chunk, Completion, CompletionOptions, FinishReason, Logprob, Prompt};
pub use embedding::EmbeddingModel;
pub use engine::{EngineStats, Finish, Refusal, Request, Token, Tokens};
pub use generation_config::GenerationConfig;
pub use language_model::{GenerateOptions, LanguageModel};
pub use load_options::LoadOptions;
pub use repository::Repository;
pub use split::Placement;
pub use tokenizer::{Chat, Message, Tokenizer, Tool, ToolCall};

/// What Teletensor's own programs are written with. Any release may change it.
#[doc(hidden)]
pub mod unstable {
    pub use crate::checkpoint::Checkpoint;
    pub use crate::config::Config;
    pub use crate::corpus::Corpus;
    pub use crate::dataset::{DataFormat, Dataset};
    pub use crate::decode::{Generated, Generation};
    pub use crate::generation_config::GenerationConfig;
    pub use crate::gguf::Gguf;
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
