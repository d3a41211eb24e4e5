//! Chooses between a folder, the hub and the cache.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail};

use super::cache::Cache;
use super::client::{Hub, outside_runtime};
use super::name::ModelName;
use super::snapshot::{OnlyGguf, Snapshot};
use super::{gguf, progress, settings};
use crate::gguf::is_gguf;

/// The folder or the GGUF file of `model`, which is one of those, a hub id, or `ID@REVISION`; the
/// last two may end in `:QUANT`. What the cache lacks is downloaded. When the hub fails, the
/// cache's copy is used.
pub fn locate(model: &str) -> Result<PathBuf> {
    locate_checked(model, |_| Ok(()))
}

/// As [`locate`], but `check` may refuse the model before its weights are downloaded. It gets a way
/// to fetch a file that it needs. An adapter without a `config.json` is not checked: the caller
/// finds its base. Nor is a GGUF file.
pub fn locate_checked(
    model: &str,
    check: impl FnOnce(&mut dyn FnMut(&str) -> Result<PathBuf>) -> Result<()> + Send,
) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() || is_gguf(path) {
        return Ok(path.to_owned());
    } else if path.exists() {
        bail!("{model} is a file; give a GGUF file, or the folder that holds a config.json");
    } else if model.ends_with(".gguf") && !model.contains(':') {
        bail!("there is no file {model}; check the path, or give a repository as REPO:QUANT");
    }
    let cache = Cache::open(ModelName::parse_with_quantization(model)?)?;
    outside_runtime(|| {
        let is_gguf = cache.model.quantization.is_some()
            || (gguf::cached(&cache).is_some() && Snapshot::cached(&cache).is_none());
        if is_gguf && let Some(file) = gguf::download(&cache)? {
            return Ok(file);
        }
        match download(&cache, check) {
            Err(error) if error.is::<OnlyGguf>() => gguf::download(&cache)?.ok_or(error),
            folder => folder,
        }
    })
}

fn download(
    cache: &Cache,
    check: impl FnOnce(&mut dyn FnMut(&str) -> Result<PathBuf>) -> Result<()>,
) -> Result<PathBuf> {
    let model = cache.model;
    let mut cached = Snapshot::cached(cache);
    let snapshot = match settings::offline() {
        Some(variable) => cached
            .take()
            .with_context(|| format!("{model} is not in the cache, and {variable} is set"))?,
        None => Hub::from_env(cache.model, cached.is_some())
            .and_then(|hub| Snapshot::latest(cache, hub))
            .or_else(|error| fall_back(cached.take(), error))?,
    };
    if snapshot.has_config() {
        // A repository of GGUF files often has a `config.json` too, which says little.
        check(&mut |name| snapshot.require(name)).map_err(|error| {
            snapshot.other_format().filter(Error::is::<OnlyGguf>).unwrap_or(error)
        })?;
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
