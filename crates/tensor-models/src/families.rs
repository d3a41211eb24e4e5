//! The model families. All are one transformer, and each file here says how its family sets that up.
//!
//! A family reads its own keys with its own defaults, as its class in transformers does, so a key of
//! another family means nothing. To add one, write its file and list it in [`ALL`].

mod bert;
mod gemma;
mod gpt2;
mod llama;
mod mistral;
mod phi3;
mod qwen;

use anyhow::{Context, Result};

use crate::config::Config;
use crate::fields::Fields;

pub(crate) struct Family {
    /// Its `model_type` in `config.json`.
    pub model_type: &'static str,
    /// Its `general.architecture` in a GGUF file, unless it shares another family's.
    pub architecture: Option<&'static str>,
    /// Reads `config.json`, or a GGUF file's metadata under the same keys.
    pub configure: fn(Fields) -> Result<Config>,
    /// Adds to those keys what llama.cpp takes for granted of the architecture.
    pub complete_gguf: fn(&mut Fields) -> Result<()>,
}

impl Family {
    const fn new(model_type: &'static str, configure: fn(Fields) -> Result<Config>) -> Self {
        Self { model_type, architecture: Some(model_type), configure, complete_gguf: |_| Ok(()) }
    }
}

const ALL: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    gemma::GEMMA2,
    gemma::GEMMA3,
    gemma::GEMMA3_TEXT,
    phi3::PHI3,
    gpt2::GPT2,
    bert::BERT,
];

pub(crate) fn of_model_type(name: &str) -> Result<&'static Family> {
    find("model type", name, |family| Some(family.model_type))
}

pub(crate) fn of_architecture(name: &str) -> Result<&'static Family> {
    find("architecture", name, |family| family.architecture)
}

fn find(
    what: &str,
    name: &str,
    name_of: fn(&Family) -> Option<&'static str>,
) -> Result<&'static Family> {
    ALL.iter().find(|family| name_of(family) == Some(name)).with_context(|| {
        let known = Vec::from_iter(ALL.iter().filter_map(name_of)).join(", ");
        format!("the {what} {name:.60?} is not supported; these are: {known}")
    })
}
