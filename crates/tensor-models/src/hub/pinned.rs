//! One commit of any repository, whose files are downloaded as they are asked for.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::cache::Cache;
use super::client::{Hub, Refused, outside_runtime};
use super::file_names::{ADAPTER_CONFIG, CONFIG, WEIGHTS, WEIGHTS_INDEX};
use super::name::ModelName;
use super::snapshot::Snapshot;
use super::{progress, settings};

/// The hub names a revision's commit in its answer for a file. A repository has one of these.
const LIKELY_FILES: [&str; 5] = [CONFIG, WEIGHTS, WEIGHTS_INDEX, ADAPTER_CONFIG, "README.md"];

#[derive(Clone, Debug)]
pub struct Pinned {
    /// `ID` or `ID@REVISION`.
    model: String,
    commit: String,
    /// Why only the cache is used, if it is.
    offline_because: Option<String>,
}

impl Pinned {
    /// The commit that the revision has on the hub. When the hub fails, it is the cache's.
    pub fn open(model: &str) -> Result<Self> {
        let cache = Cache::open(ModelName::parse(model)?)?;
        let cached = cache.commit().filter(|commit| cache.snapshot(commit).is_dir());
        let pinned =
            |commit, offline_because| Self { model: model.into(), commit, offline_because };
        if let Some(variable) = settings::offline() {
            let commit = cached
                .with_context(|| format!("{model} is not in the cache, and {variable} is set"))?;
            return Ok(pinned(commit, Some(format!("{variable} is set"))));
        }
        let has_fallback = cached.is_some();
        let latest = outside_runtime(|| latest_commit(&Hub::from_env(cache.model, has_fallback)?));
        match (latest, cached) {
            (Ok(commit), _) => Ok(pinned(commit, None)),
            (Err(error), None) => Err(error),
            (Err(error), Some(commit)) => {
                progress::note(format_args!("using the cached commit {commit:.8}: {error:#}"));
                Ok(pinned(commit, Some(format!("{error:#}"))))
            }
        }
    }

    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.fetch(|snapshot| snapshot.require(name))
    }

    /// The folder, once it has the weights.
    pub fn folder_with_weights(&self) -> Result<PathBuf> {
        self.fetch(|snapshot| {
            if snapshot.fetch_model_weights()? {
                Ok(snapshot.folder())
            } else if self.offline_because.is_some() {
                bail!("{WEIGHTS} of {} is not in the cache", self.model)
            } else {
                Err(snapshot.lacks_weights(WEIGHTS))
            }
        })
    }

    /// The folder, once it has what there is of the tokenizer's files.
    pub fn folder_with_tokenizer(&self) -> Result<PathBuf> {
        self.fetch(|snapshot| {
            snapshot.fetch(CONFIG)?;
            snapshot.fetch_companions()?;
            Ok(snapshot.folder())
        })
    }

    fn fetch(&self, fetch: impl FnOnce(&Snapshot) -> Result<PathBuf> + Send) -> Result<PathBuf> {
        let cache = Cache::open(ModelName::parse(&self.model)?)?;
        if let Some(cause) = &self.offline_because {
            let cached = fetch(&Snapshot::at(&cache, None, &self.commit));
            return cached.map_err(|error| anyhow::anyhow!("{error:#}, and {cause}"));
        }
        let path = outside_runtime(|| {
            let hub = Hub::from_env(cache.model, false)?;
            fetch(&Snapshot::at(&cache, Some(hub), &self.commit))
        })?;
        // A commit without weights does not take the place of one that runs offline.
        let has_weights = |commit: &str| {
            Snapshot::at(&cache, None, commit).fetch_model_weights().unwrap_or(false)
        };
        if has_weights(&self.commit) || !cache.commit().is_some_and(|commit| has_weights(&commit)) {
            cache.set_commit(&self.commit);
        }
        Ok(path)
    }
}

fn latest_commit(hub: &Hub) -> Result<String> {
    for name in LIKELY_FILES {
        if let Some(file) = hub.describe(hub.model.revision, name)? {
            return Ok(hub.model.commit().map_or(file.commit, str::to_owned));
        }
    }
    bail!(Refused(format!(
        "the hub has none of {} for {}; check the name",
        LIKELY_FILES.join(", "),
        hub.model
    )))
}
