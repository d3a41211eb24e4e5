//! Finds a model's folder: the one that is named, or its copy from the Hugging Face hub.
//!
//! The `hf-hub` crate would do this, but its light releases cannot trust the system's
//! certificates, which a company proxy needs, and its current one builds a whole storage client.

mod cache;
pub mod progress;
mod remote;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
pub use remote::Refused;
use tensor_nn::WeightFiles;

use self::cache::Cache;
use self::remote::Hub;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Whether `text` can be one part of a path and of a URL.
fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('.')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// The folder of `model`, which is a folder or a hub id. What the cache lacks is downloaded.
///
/// Before the weights are, `vet` may refuse the model. It gets a way to fetch a file that it needs.
pub fn locate(
    model: &str,
    vet: impl FnOnce(&mut dyn FnMut(&str) -> Result<PathBuf>) -> Result<()>,
) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.to_owned());
    } else if path.exists() {
        bail!("{model} is a file; give the folder that holds the model's config.json");
    } else if model.split('/').count() > 2 || !model.split('/').all(is_plain) {
        bail!(
            "{model:?} is no folder, and no model id such as HuggingFaceTB/SmolLM2-135M-Instruct"
        );
    }

    let mut repository =
        Repository { id: model, cache: Cache::open(model)?, hub: Hub::from_env(model) };
    let folder = repository.require("config.json")?.with_file_name("");
    vet(&mut |name| repository.require(name))?;
    for name in
        ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
    {
        repository.fetch(name)?;
    }
    if repository.fetch("model.safetensors")?.is_none() {
        let Some(index) = repository.fetch("model.safetensors.index.json")? else {
            bail!("{model} has no weights in the safetensors format, the only one that is read");
        };
        for shard in WeightFiles::shard_names(index)? {
            repository.require(&shard)?;
        }
    }
    Ok(folder)
}

struct Repository<'a> {
    id: &'a str,
    cache: Cache,
    /// None when `HF_HUB_OFFLINE` is set.
    hub: Option<Hub>,
}

impl Repository<'_> {
    fn require(&mut self, name: &str) -> Result<PathBuf> {
        match (self.fetch(name)?, &self.hub) {
            (Some(path), _) => Ok(path),
            (None, None) => {
                bail!("{name} of {} is not in the cache, and HF_HUB_OFFLINE is set", self.id)
            }
            (None, Some(_)) => Err(Refused(format!(
                "the hub has no {name} for {}; check the model's name",
                self.id
            ))
            .into()),
        }
    }

    /// The file's path in the cache, or none if the model has no such file.
    fn fetch(&mut self, name: &str) -> Result<Option<PathBuf>> {
        if !is_plain(name) {
            bail!("{} names a file {name:?}, which is no plain name", self.id);
        }
        let (None, Some(hub)) = (self.cache.lookup(name), &self.hub) else {
            return Ok(self.cache.lookup(name).flatten());
        };
        let Some(file) = hub.describe(self.cache.commit().unwrap_or("main"), name)? else {
            return self.cache.note_missing(name).map(|()| None);
        };
        self.cache.store(name, &file, |draft| hub.download(&file, name, draft)).map(Some)
    }
}
