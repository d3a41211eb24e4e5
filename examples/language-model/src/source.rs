//! Where a model comes from: a folder, the store of the servers that run it, or the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use teletensor::nn::WeightFiles;
use teletensor::{Device, Published};
use tempfile::TempDir;

use crate::{Checkpoint, Config};

/// The folder of `model`, which is a folder or a hub id. What the cache lacks is downloaded.
pub fn locate(model: &str) -> Result<PathBuf> {
    // A model that cannot be run is refused before its weights are fetched.
    tensor_hub::locate(model, |fetch| {
        Config::read(&fetch("config.json")?.with_file_name(""))?;
        fetch("tokenizer.json").map(drop)
    })
}

/// A model's small files, and the way to its weights.
#[derive(Debug)]
pub enum Source {
    /// All of it is in this folder.
    Folder(PathBuf),
    /// The servers have the weights under this name, and the folder has the small files.
    Published(String, Published, TempDir),
}

impl Source {
    /// The folder `model`; or else what all of `devices` publish as that; or else the hub's.
    pub fn find(model: &str, devices: &[Device]) -> Result<Self> {
        let asked = devices.iter().filter(|_| !Path::new(model).exists());
        let published =
            asked.map(|device| device.published(model)).collect::<Result<Option<Vec<_>>, _>>()?;
        let Some(published) = published.and_then(|all| all.into_iter().next()) else {
            return locate(model).map(Self::Folder);
        };
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        for name in published.file_names() {
            let path = folder.path().join(name);
            std::fs::write(&path, published.read(name)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Self::Published(model.into(), published, folder))
    }

    /// Where `config.json` and the tokenizer are.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder,
            Self::Published(_, _, folder) => folder.path(),
        }
    }

    /// The weights. Nothing is loaded.
    pub fn weights(&self) -> Result<WeightFiles> {
        Ok(match self {
            Self::Folder(folder) => WeightFiles::open(folder)?,
            Self::Published(name, published, _) => {
                WeightFiles::from_data(name, published.tensors())
            }
        })
    }

    /// The configuration and the weights, once they are known to fit each other.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let name = match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Published(name, ..) => name.clone(),
        };
        Checkpoint::new(Config::read(self.folder())?, self.weights()?, &name)
    }
}
