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

/// Those of [`COMPANIONS`] that the model in `folder` has, each with the file that holds it.
pub fn companions(folder: &Path) -> impl Iterator<Item = (&'static str, PathBuf)> {
    let default = folder.join(DEFAULT_TEMPLATE);
    let file = |name| {
        if name == TEMPLATE && default.is_file() { default.clone() } else { folder.join(name) }
    };
    COMPANIONS.map(|name| (name, file(name))).into_iter().filter(|(_, file)| file.is_file())
}
