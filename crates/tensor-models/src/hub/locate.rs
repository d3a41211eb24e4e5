//! Chooses between a folder, the hub and the cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail};

use super::cache::Cache;
use super::client::{Hub, outside_runtime};
use super::name::ModelName;
use super::snapshot::Snapshot;
use super::{progress, settings};

/// The folder of `model`, which is a folder, a hub id, or `ID@REVISION`. What the cache lacks is
/// downloaded. When the hub fails, the cache's copy is used.
pub fn locate(model: &str) -> Result<PathBuf> {
    locate_checked(model, |_| Ok(()))
}

/// As [`locate`], but `check` may refuse the model before its weights are downloaded. It gets a way
/// to fetch a file that it needs. An adapter without a `config.json` is not checked: the caller
/// finds its base.
pub fn locate_checked(
    model: &str,
    check: impl FnOnce(&mut dyn FnMut(&str) -> Result<PathBuf>) -> Result<()> + Send,
) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.to_owned());
    } else if path.exists() && model.to_lowercase().ends_with(".gguf") {
        bail!("{model} is GGUF, which is not supported; give a model in the safetensors format");
    } else if path.exists() {
        bail!("{model} is a file; give the folder that holds the model's config.json");
    }
    outside_runtime(|| download(model, check))
}

fn download(
    model: &str,
    check: impl FnOnce(&mut dyn FnMut(&str) -> Result<PathBuf>) -> Result<()>,
) -> Result<PathBuf> {
    let cache = Cache::open(ModelName::parse(model)?)?;
    let mut cached = Snapshot::cached(&cache);
    let snapshot = match settings::offline() {
        Some(variable) => cached
            .take()
            .with_context(|| format!("{model} is not in the cache, and {variable} is set"))?,
        None => Hub::from_env(cache.model, cached.is_some())
            .and_then(|hub| Snapshot::latest(&cache, hub))
            .or_else(|error| fall_back(cached.take(), error))?,
    };
    if snapshot.has_config() {
        check(&mut |name| snapshot.require(name))?;
    }
    if let Err(error) = snapshot.fetch_weights() {
        return Ok(fall_back(cached, error)?.folder());
    }
    // Only a whole snapshot takes the place of the one before.
    cache.set_commit(snapshot.commit());
    Ok(snapshot.folder())
}

fn fall_back(cached: Option<Snapshot<'_>>, error: Error) -> Result<Snapshot<'_>> {
    let Some(snapshot) = cached else { return Err(error) };
    progress::note(format_args!("using the cached commit {:.8}: {error:#}", snapshot.commit()));
    Ok(snapshot)
}
