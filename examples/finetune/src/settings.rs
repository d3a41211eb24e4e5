//! What must stay the same when a run goes on from its checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use language_model::{Source, files};
use serde_json::Value;

use crate::Arguments;
use crate::corpus::Corpus;

/// The note that says what to give `--model`. It is not compared, since a folder may move.
const MODEL_NAME: &str = "model_name";
/// The keys of a configuration that say only how it was saved.
const PROVENANCE: [&str; 8] = [
    "_name_or_path",
    "base_model_name_or_path",
    "dtype",
    "peft_version",
    "revision",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

pub struct Settings {
    /// Each with its value.
    flags: Vec<(&'static str, String)>,
    /// The fingerprints of the model, each under the name of its note.
    model: [(&'static str, String); 2],
    model_name: String,
}

impl Settings {
    pub fn new(arguments: &Arguments, corpus: &Corpus, source: &Source) -> Result<Self> {
        let mut flags = corpus.settings();
        flags.push(("--lora", arguments.lora.map_or("none".into(), |rank| rank.to_string())));
        let model = [("--model", weights(source)?), ("model_config", config(source.folder())?)];
        Ok(Self { flags, model, model_name: pinned(&arguments.model, source.folder()) })
    }

    pub fn notes(&self) -> BTreeMap<String, String> {
        let all = self.flags.iter().chain(&self.model).cloned();
        let all = all.chain([(MODEL_NAME, self.model_name.clone())]);
        all.map(|(name, value)| (name.into(), value)).collect()
    }

    /// Refuses the `notes` of another run. A checkpoint need not have a note for everything.
    pub fn check_against(&self, notes: &BTreeMap<String, String>) -> Result<()> {
        for (name, value) in &self.model {
            let earlier = notes.get(*name).unwrap_or(value);
            ensure!(
                earlier == value,
                "the checkpoint is from a run with --model {earlier}, and this one is {value}; \
                 give {} as it was then, or another --out",
                notes.get(MODEL_NAME).map_or("that model", String::as_str)
            );
        }
        for (flag, value) in &self.flags {
            let earlier = notes.get(*flag).unwrap_or(value);
            ensure!(
                earlier == value,
                "the checkpoint is from a run with {flag} {earlier}, and this one has {value}; \
                 give the same, or another --out"
            );
        }
        Ok(())
    }
}

/// What tells the weights of `source` from any others.
fn weights(source: &Source) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for (name, stored) in source.weights()?.iter() {
        if let Ok(data) = stored.data() {
            hasher.update(name.as_bytes()).update(&data.fingerprint()?);
        }
    }
    Ok(format!("of weights {:.12}", hasher.finalize().to_hex()))
}

/// The same weights compute something else under another configuration.
fn config(folder: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for name in ["config.json", "adapter_config.json"] {
        let mut json: BTreeMap<String, Value> = files::optional_json(&folder.join(name))?;
        json.retain(|key, _| !PROVENANCE.contains(&key.as_str()));
        json.values_mut().for_each(Value::sort_all_objects);
        hasher.update(&serde_json::to_vec(&json)?);
    }
    Ok(format!("of configuration {:.12}", hasher.finalize().to_hex()))
}

/// `model`, with its commit if `folder` is in the hub's cache, since a branch moves on.
fn pinned(model: &str, folder: &Path) -> String {
    let is_cached = folder.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    match folder.file_name() {
        Some(commit) if is_cached && !Path::new(model).exists() => {
            let id = model.split_once('@').map_or(model, |(id, _)| id);
            format!("{id}@{}", commit.display())
        }
        _ => model.into(),
    }
}
