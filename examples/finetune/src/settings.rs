//! What must stay the same when a run goes on from its checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use teletensor::models::unstable::{Corpus, Source};

use crate::Arguments;

/// The note that says what to give `--model`. It is not compared, since a folder may move.
const MODEL_NAME: &str = "model_name";

pub struct Settings {
    /// Each with its value.
    flags: [(&'static str, String); 5],
    /// The fingerprints of the model, each under the name of its note.
    model: [(&'static str, String); 2],
    model_name: String,
}

impl Settings {
    pub fn new(arguments: &Arguments, corpus: &Corpus, source: &Source) -> Result<Self> {
        let flags = [
            ("--text", corpus.fingerprint()),
            ("--length", corpus.length().to_string()),
            ("--batch", arguments.batch.to_string()),
            ("--seed", arguments.seed.to_string()),
            ("--lora", arguments.lora.map_or("none".into(), |rank| rank.to_string())),
        ];
        let model = [
            ("--model", source.weights_fingerprint()?),
            ("model_config", source.config_fingerprint()?),
        ];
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
