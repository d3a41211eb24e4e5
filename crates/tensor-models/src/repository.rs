//! The files of any model, on the hub or in a folder.

use std::path::{Path, PathBuf};

use tensor_core::{Error, ErrorKind, Result};
use tensor_nn::WeightFiles;

use crate::hub::Pinned;
use crate::tokenizer::Tokenizer;
use crate::{error, formats};

/// A model's repository on the Hugging Face hub, or a folder that is laid out as one.
///
/// A file is downloaded when it is first asked for, into the cache of the hub's Python client. All
/// come from the commit that the revision had when the repository was opened.
#[derive(Clone, Debug)]
pub struct Repository(Location);

#[derive(Clone, Debug)]
enum Location {
    Folder(PathBuf),
    Hub(Pinned),
}

impl Repository {
    /// Opens a folder, a hub id such as `openai/whisper-tiny`, or `ID@REVISION`. If the hub fails or
    /// `HF_HUB_OFFLINE` is set, it opens what the cache has of it.
    pub fn open(id_or_folder: impl AsRef<Path>) -> Result<Self> {
        let path = id_or_folder.as_ref();
        if path.is_dir() {
            return Ok(Self(Location::Folder(path.into())));
        }
        if path.exists() {
            return Err(Error::invalid(format!("{} is a file; give its folder", path.display())));
        }
        let pinned = Pinned::open(&path.to_string_lossy()).map_err(error::public)?;
        Ok(Self(Location::Hub(pinned)))
    }

    /// The tensors of `model.safetensors`, or of its shards. For weights under another name, give
    /// their [`file`](Self::file) to [`WeightFiles::open`].
    pub fn weights(&self) -> Result<WeightFiles> {
        let folder = match &self.0 {
            Location::Folder(folder) => formats::check(folder).map(|()| folder.clone()),
            Location::Hub(pinned) => pinned.folder_with_weights(),
        };
        WeightFiles::open(folder.map_err(error::public)?)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let folder = match &self.0 {
            Location::Folder(folder) => folder.clone(),
            Location::Hub(pinned) => pinned.folder_with_tokenizer().map_err(error::public)?,
        };
        Tokenizer::read(&folder).map_err(error::public)
    }

    /// The path on this machine of a file such as `config.json` or `1_Pooling/config.json`.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        match &self.0 {
            Location::Folder(folder) if folder.join(name).is_file() => Ok(folder.join(name)),
            Location::Folder(folder) => {
                Err(Error::new(ErrorKind::Io, format!("{} has no {name}", folder.display())))
            }
            Location::Hub(pinned) => pinned.file(name).map_err(error::public),
        }
    }
}
