//! Writes a model as transformers lays one out, with any LoRA merged in.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tensor_nn::save_safetensors_with;

use crate::files;
use crate::hub::companions;
use crate::model::Model;
use crate::source::Source;

impl Model {
    /// Whether its head is its token embedding, so that [`save`](Self::save) writes only that.
    pub fn is_tied(&self) -> bool {
        self.config.tied && self.head.iter().chain([&self.tokens]).all(|it| it.adapter.is_none())
    }

    /// Writes every weight under its name in the checkpoint. Only one at a time takes memory of its own.
    pub fn save(&self, path: &Path) -> tensor_core::Result<()> {
        let untied_head = self.head.as_ref().filter(|_| self.config.tied && !self.is_tied());
        let parts: Vec<_> = self
            .weights
            .iter()
            .chain(untied_head)
            .flat_map(|weight| (0..weight.parts.len()).map(move |part| (weight, part)))
            .collect();
        let specs = parts.iter().map(|(weight, part)| weight.describe(*part));
        save_safetensors_with(path, specs, |index| {
            let (weight, part) = parts[index];
            weight.export(part)
        })
    }

    /// Writes a whole model into `folder`, with the configuration and the tokenizer of `source`.
    pub fn save_pretrained(&self, source: &Source, folder: &Path) -> Result<()> {
        let write = |name: &str, text: String| {
            let path = folder.join(name);
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        for (name, file) in companions(source.folder()) {
            write(name, files::text(&file)?)?;
        }
        let mut config: Map<String, Value> = files::json(&source.folder().join("config.json"))?;
        // Otherwise transformers would round the trained weights to the source's dtype.
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
        config.insert("tie_word_embeddings".into(), self.is_tied().into());
        write("config.json", serde_json::to_string_pretty(&config)?)?;
        Ok(self.save(&folder.join("model.safetensors"))?)
    }
}
