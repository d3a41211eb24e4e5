//! The files that make up a model, all from one commit.

use std::path::PathBuf;

use anyhow::{Error, Result, anyhow, ensure};
use tensor_nn::WeightFiles;

use super::cache::Cache;
use super::client::{Hub, Refused};
use super::file_names::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, CONFIG, DEFAULT_TEMPLATE, ENCODER_FILES, MODULES,
    TOKENIZER, VOCAB_AND_MERGES, WEIGHTS, WEIGHTS_INDEX,
};
use super::name::is_plain;
use crate::gguf::names;

/// The repository has GGUF files, and no safetensors.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0} has its weights as GGUF, which only language and embedding models load; give a model in the safetensors format"
)]
pub struct OnlyGguf(String);

pub struct Snapshot<'a> {
    cache: &'a Cache<'a>,
    /// None for a snapshot of only what is cached.
    hub: Option<Hub<'a>>,
    commit: String,
}

impl<'a> Snapshot<'a> {
    pub fn at(cache: &'a Cache<'a>, hub: Option<Hub<'a>>, commit: &str) -> Self {
        Self { cache, hub, commit: commit.into() }
    }

    /// The revision as it was last downloaded, if the cache has its configuration and its weights.
    pub fn cached(cache: &'a Cache<'a>) -> Option<Self> {
        let snapshot = Self { cache, hub: None, commit: cache.commit()? };
        let is_model = snapshot.has_config() || snapshot.has(ADAPTER_CONFIG);
        (is_model && snapshot.fetch_weights().is_ok()).then_some(snapshot)
    }

    /// The revision as the hub has it, with all of its files but the weights.
    pub fn latest(cache: &'a Cache<'a>, hub: Hub<'a>) -> Result<Self> {
        let revision = cache.model.revision;
        let first = match hub.describe(revision, CONFIG)? {
            None => hub.describe(revision, ADAPTER_CONFIG)?,
            config => config,
        };
        let Some(first) = first else {
            return Err(other_format(&hub, revision).unwrap_or_else(|| {
                Error::new(Refused(format!(
                    "the hub has no {CONFIG} for {}; check the name, and that it is a model in the safetensors format; for GGUF, give REPO:QUANT",
                    cache.model
                )))
            }));
        };
        let commit = cache.model.commit().map_or(first.commit, str::to_owned);
        let snapshot = Self { cache, hub: Some(hub), commit };
        snapshot.require(&first.name)?;
        snapshot.fetch_companions()?;
        snapshot.fetch(ADAPTER_CONFIG)?;
        if snapshot.fetch(MODULES)? {
            for name in ENCODER_FILES {
                snapshot.fetch(name)?;
            }
        }
        Ok(snapshot)
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// An adapter has none of its own, as a rule.
    pub fn has_config(&self) -> bool {
        self.has(CONFIG)
    }

    /// Fetches those of [`COMPANIONS`] that the model has and its tokenizer needs.
    pub fn fetch_companions(&self) -> Result<()> {
        let has_tokenizer = self.fetch(TOKENIZER)?;
        for name in COMPANIONS.into_iter().chain([DEFAULT_TEMPLATE]) {
            let is_superseded = has_tokenizer && VOCAB_AND_MERGES.contains(&name);
            if name != TOKENIZER && !is_superseded {
                self.fetch(name)?;
            }
        }
        Ok(())
    }

    /// Fetches the weights of the model, of its adapter, or of both.
    pub fn fetch_weights(&self) -> Result<()> {
        let is_adapter = self.has(ADAPTER_CONFIG);
        if is_adapter && !self.fetch(ADAPTER_WEIGHTS)? {
            return Err(self.lacks_weights(ADAPTER_WEIGHTS));
        }
        if self.has_config() && !self.fetch_model_weights()? && !is_adapter {
            return Err(self.lacks_weights(WEIGHTS));
        }
        Ok(())
    }

    /// Whether the model has weights of its own, in one file or in shards.
    pub fn fetch_model_weights(&self) -> Result<bool> {
        if self.fetch(WEIGHTS)? {
            return Ok(true);
        }
        if !self.fetch(WEIGHTS_INDEX)? {
            return Ok(false);
        }
        for shard in WeightFiles::shard_names(self.folder().join(WEIGHTS_INDEX))? {
            self.require(&shard)?;
        }
        Ok(true)
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        let model = self.cache.model;
        match (self.fetch(name)?, &self.hub) {
            (true, _) => Ok(self.folder().join(name)),
            (false, None) => Err(anyhow!("{name} of {model} is not in the cache")),
            (false, Some(_)) => Err(Refused(format!("the hub has no {name} for {model}")).into()),
        }
    }

    fn has(&self, name: &str) -> bool {
        self.folder().join(name).exists()
    }

    /// Whether the model has the file. A 404 is never remembered, since a proxy may have made it up.
    pub fn fetch(&self, name: &str) -> Result<bool> {
        let model = self.cache.model;
        ensure!(
            name.split('/').all(is_plain),
            "{model} names a file {name:?}, which is no plain name"
        );
        if !self.has(name)
            && let Some(hub) = &self.hub
            && let Some(file) = hub.describe(&self.commit, name)?
        {
            ensure!(
                file.commit == self.commit,
                "{} has {name} of {model} from commit {}, and not from {}; try again later, or check HF_ENDPOINT",
                hub.origin(),
                file.commit,
                self.commit
            );
            self.cache.store(hub, &file)?;
        }
        Ok(self.has(name))
    }

    /// The refusal of a repository that the hub lists with weights, and no safetensors.
    pub fn other_format(&self) -> Option<Error> {
        other_format(self.hub.as_ref()?, &self.commit)
    }

    pub fn lacks_weights(&self, name: &str) -> Error {
        self.other_format().unwrap_or_else(|| {
            anyhow!(
                "{} has no {name}; give a model in the safetensors format or GGUF's REPO:QUANT, since PyTorch's .bin is not supported",
                self.cache.model
            )
        })
    }
}

fn other_format(hub: &Hub, revision: &str) -> Option<Error> {
    let names = hub.list(revision);
    if names.iter().any(|name| name.ends_with(".safetensors")) {
        return None;
    }
    if !names::models(&names).is_empty() {
        return Some(OnlyGguf(hub.model.to_string()).into());
    }
    let name = names.iter().find(|name| name.ends_with(".bin") && name.contains("model"))?;
    Some(anyhow!(
        "{} has its weights as PyTorch's .bin ({name:?}), which is not supported; give a model in the safetensors format",
        hub.model
    ))
}
