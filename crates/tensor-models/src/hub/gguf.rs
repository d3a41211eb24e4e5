//! Downloads one quantization of a repository of GGUF files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::cache::Cache;
use super::client::{Hub, Refused};
use super::snapshot::Snapshot;
use super::{progress, settings};
use crate::gguf::names;

/// How deep in a repository a cached file is looked for.
const FOLDER_LEVELS: usize = 4;

/// The first file of the quantization as it was last downloaded, if the cache has all of its shards.
pub fn cached(cache: &Cache) -> Option<PathBuf> {
    let commit = cache.commit()?;
    let files = files_in(&cache.snapshot(&commit), FOLDER_LEVELS);
    let chosen = names::choose(&names::models(&files), cache.model.quantization).ok()?;
    fetch(&Snapshot::at(cache, None, &commit), chosen.files()).ok()
}

/// The first file of the quantization, with its other shards beside it. When the hub fails, it is
/// the cache's. It is none if no quantization is named and the repository has safetensors.
pub fn download(cache: &Cache) -> Result<Option<PathBuf>> {
    let model = cache.model;
    let cached = cached(cache);
    if let Some(variable) = settings::offline() {
        let missing = || format!("{model} is not in the cache, and {variable} is set");
        return cached.with_context(missing).map(Some);
    }
    match (Hub::from_env(model, cached.is_some()).and_then(|hub| latest(cache, hub)), cached) {
        (Err(error), Some(cached)) => {
            let commit = cache.commit().unwrap_or_default();
            progress::note(format_args!("using the cached commit {commit:.8}: {error:#}"));
            Ok(Some(cached))
        }
        (latest, _) => latest,
    }
}

fn latest<'a>(cache: &'a Cache<'a>, hub: Hub<'a>) -> Result<Option<PathBuf>> {
    let model = cache.model;
    // A list that fails does not say why. This says if the hub is down, or refuses the repository.
    hub.describe(model.revision, "README.md")?;
    let mut files = hub.list(model.revision);
    if files.is_empty() {
        files.extend(model.quantization.filter(|it| it.ends_with(".gguf")).map(str::to_owned));
    }
    ensure!(
        !files.is_empty(),
        Refused(format!(
            "{} lists no files for {}; check the name, or put a GGUF file's name after the colon",
            hub.origin(),
            model.id
        ))
    );
    if model.quantization.is_none() && files.iter().any(|name| name.ends_with(".safetensors")) {
        return Ok(None);
    }
    let chosen = names::choose(&names::models(&files), model.quantization);
    let chosen = chosen.with_context(|| model.id.to_owned())?;
    let first = chosen.files().next().unwrap_or_default();
    let Some(first) = hub.describe(model.revision, &first)? else {
        bail!(Refused(format!("the hub has no {first:?} for {model}")));
    };
    let commit = model.commit().map_or(first.commit, str::to_owned);
    let path = fetch(&Snapshot::at(cache, Some(hub), &commit), chosen.files())?;
    cache.set_commit(&commit);
    Ok(Some(path))
}

/// The path of the first of `files`, once the snapshot has them all.
fn fetch(snapshot: &Snapshot, files: impl Iterator<Item = String>) -> Result<PathBuf> {
    let paths = files.map(|name| snapshot.require(&name)).collect::<Result<Vec<_>>>()?;
    paths.into_iter().next().ok_or_else(|| anyhow!("the model has no file"))
}

/// The files under `folder`, by their names in the repository.
fn files_in(folder: &Path, levels: usize) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_file() {
            names.push(name);
        } else if levels > 1 {
            let inner = files_in(&entry.path(), levels - 1);
            names.extend(inner.iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    names
}
