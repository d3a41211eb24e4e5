//! The small files that go wherever a model's weights go.

use std::path::{Path, PathBuf};

const TEMPLATE: &str = "chat_template.jinja";
/// It comes before [`TEMPLATE`], where a model has both.
pub(crate) const DEFAULT_TEMPLATE: &str = "additional_chat_templates/default.jinja";

/// The files of a model's tokenizer, chat template and generation settings.
pub const COMPANIONS: [&str; 9] = [
    "added_tokens.json",
    TEMPLATE,
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
];

/// Those of [`COMPANIONS`] that the model in `folder` has, each with the file that holds it.
pub fn companions(folder: &Path) -> impl Iterator<Item = (&'static str, PathBuf)> {
    let default = folder.join(DEFAULT_TEMPLATE);
    let file = |name| match name == TEMPLATE && default.is_file() {
        true => default.clone(),
        false => folder.join(name),
    };
    COMPANIONS.map(|name| (name, file(name))).into_iter().filter(|(_, file)| file.is_file())
}
