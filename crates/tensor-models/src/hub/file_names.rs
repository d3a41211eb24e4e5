//! What the files of a model are called.

use std::path::{Path, PathBuf};

pub const CONFIG: &str = "config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const TOKENIZER: &str = "tokenizer.json";
/// What a tokenizer that is saved in the older way has in the place of [`TOKENIZER`].
pub const VOCAB_AND_MERGES: [&str; 2] = ["vocab.json", "merges.txt"];
pub const TEMPLATE: &str = "chat_template.jinja";
/// It comes before [`TEMPLATE`], where a model has both.
pub const DEFAULT_TEMPLATE: &str = "additional_chat_templates/default.jinja";
/// It marks a model of sentence-transformers, which may have [`ENCODER_FILES`] too.
pub const MODULES: &str = "modules.json";
pub const ENCODER_CONFIG: &str = "sentence_bert_config.json";
pub const PROMPTS_CONFIG: &str = "config_sentence_transformers.json";
const POOLING_CONFIG: &str = "1_Pooling/config.json";
/// What [`POOLING_CONFIG`] is called in a published checkpoint, which has no folders.
const FLAT_POOLING_CONFIG: &str = "1_Pooling.config.json";
pub const ENCODER_FILES: [&str; 3] = [POOLING_CONFIG, ENCODER_CONFIG, PROMPTS_CONFIG];

/// The files of a model's tokenizer, chat template and generation config, which go wherever its
/// weights go.
pub const COMPANIONS: [&str; 9] = [
    "added_tokens.json",
    TEMPLATE,
    "chat_template.json",
    "generation_config.json",
    VOCAB_AND_MERGES[1],
    "special_tokens_map.json",
    TOKENIZER,
    "tokenizer_config.json",
    VOCAB_AND_MERGES[0],
];

/// Those of [`COMPANIONS`] and of sentence-transformers' files that the model in `folder` has: each
/// under a name without a folder, with the file that holds it.
pub fn companions(folder: &Path) -> impl Iterator<Item = (&'static str, PathBuf)> {
    let default = folder.join(DEFAULT_TEMPLATE);
    let file = |name| match name {
        TEMPLATE if default.is_file() => default.clone(),
        FLAT_POOLING_CONFIG => pooling_config(folder),
        _ => folder.join(name),
    };
    let of_encoder = [MODULES, FLAT_POOLING_CONFIG, ENCODER_CONFIG, PROMPTS_CONFIG];
    let all =
        Vec::from_iter(COMPANIONS.into_iter().chain(of_encoder).map(|name| (name, file(name))));
    all.into_iter().filter(|(_, file)| file.is_file())
}

/// Where the model in `folder` has the settings of its pooling, if it has any.
pub fn pooling_config(folder: &Path) -> PathBuf {
    let flat = folder.join(FLAT_POOLING_CONFIG);
    if flat.is_file() { flat } else { folder.join(POOLING_CONFIG) }
}
