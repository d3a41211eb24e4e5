//! Where a model comes from: a folder, a GGUF file, the store of the servers that run it, or the hub.
//! A folder may hold an adapter, whose base model comes from one of them in turn.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tensor_core::{Device, WeightData};
use tensor_nn::WeightFiles;

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::fields::Fields;
use crate::gguf::Gguf;
use crate::hub::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, DEFAULT_TEMPLATE};
use crate::tokenizer::Tokenizer;
use crate::{adapter, formats};

/// The files of a base model that count even if its adapter has its own.
const CONFIGS: [&str; 2] = ["config.json", "generation_config.json"];

/// The folder or the GGUF file of `model`, which is one of those or a hub id. What the cache lacks
/// is downloaded.
pub fn locate(model: &str) -> Result<PathBuf> {
    if let Some(file) = Gguf::file_of(Path::new(model))? {
        return Ok(file);
    }
    formats::check(Path::new(model))?;
    // A model that cannot be run is refused before its weights are fetched.
    hub::locate_checked(model, |fetch| {
        let folder = fetch("config.json")?.with_file_name("");
        Config::read(&folder)?;
        if !folder.join("tokenizer.json").exists() && !folder.join(ADAPTER_CONFIG).exists() {
            // If the model has this in its place, the refusal says how to convert it.
            let _ = fetch("tokenizer.model");
            Tokenizer::read(&folder)?;
        }
        Ok(())
    })
}

/// A model's text files, and the way to its weights.
#[derive(Debug)]
pub struct Source {
    /// It has the weights, or else it is an adapter.
    given: Place,
    /// For an adapter that does not lie beside its model: that, and the text files of both.
    base: Option<(Place, TempDir)>,
}

#[derive(Debug)]
enum Place {
    Folder(PathBuf),
    /// The folder has the text files that its metadata stands for.
    Gguf {
        model: Gguf,
        folder: TempDir,
        is_published: bool,
    },
    /// The servers have the weights under this name, and the folder has the text files.
    #[cfg_attr(not(feature = "remote"), allow(dead_code, reason = "only a server publishes"))]
    Published(String, BTreeMap<String, WeightData>, TempDir),
}

impl Source {
    /// The folder or the GGUF file `model`; or else what all of `devices` publish as that; or else the hub's.
    pub fn find(model: &str, devices: &[Device]) -> Result<Self> {
        let given = Place::find(model, devices)?;
        let is_from_hub = matches!(given, Place::Folder(_)) && !Path::new(model).exists();
        Self::with_base(given, is_from_hub.then_some(model), devices)
    }

    pub(crate) fn open(folder: &Path) -> Result<Self> {
        Self::with_base(Place::open(folder)?, None, &[])
    }

    fn with_base(given: Place, hub_id: Option<&str>, devices: &[Device]) -> Result<Self> {
        if !given.has(ADAPTER_CONFIG) {
            ensure!(
                !given.has(ADAPTER_WEIGHTS) || given.has_weights(),
                "{} has an adapter without its {}",
                given.name(),
                ADAPTER_CONFIG
            );
            return Ok(Self { given, base: None });
        }
        let name: Option<String> =
            adapter::read_config(given.folder())?.get("base_model_name_or_path")?;
        // As in transformers, an adapter from the hub goes on the model that it names. Weights that
        // were uploaded with it often have it merged in.
        let is_beside = match hub_id {
            Some(id) => name.as_deref() == id.split('@').next(),
            None => given.has_weights(),
        };
        if is_beside && given.has("config.json") {
            return Ok(Self { given, base: None });
        }
        let name = name.filter(|name| !name.is_empty()).with_context(|| {
            format!("the adapter {} names no model; set its base_model_name_or_path", given.name())
        })?;
        let find = || {
            let base = match given {
                Place::Folder(_) | Place::Gguf { .. } => Place::find(&name, devices)?,
                // Otherwise a server could have any model that this user can read sent to it.
                Place::Published(..) => Place::published(&name, devices)?
                    .context("it is not published; publish it too, under that name")?,
            };
            ensure!(
                !matches!(base, Place::Gguf { .. }),
                "it is GGUF, on which no adapter goes; name the model's safetensors"
            );
            Config::read(base.folder()).map(|_| base)
        };
        let base = find().with_context(|| {
            format!("{name}, the base_model_name_or_path of the adapter {}", given.name())
        })?;
        let folder = merge_text_files(&given, &base)?;
        Ok(Self { given, base: Some((base, folder)) })
    }

    /// Where the tokenizer and the generation config are, and `config.json` unless it is GGUF.
    pub fn folder(&self) -> &Path {
        self.base.as_ref().map_or(self.given.folder(), |(_, folder)| folder.path())
    }

    /// Whether it is read through the sessions that it was found on, and so ends with them.
    pub fn is_published(&self) -> bool {
        let is_published =
            |it| matches!(it, &Place::Published(..) | &Place::Gguf { is_published: true, .. });
        is_published(&self.given) || is_published(self.model())
    }

    /// Whether it is a GGUF file, here or on the servers.
    pub fn is_gguf(&self) -> bool {
        self.gguf_metadata().is_some()
    }

    /// The keys of its GGUF file, if it is one.
    pub(crate) fn gguf_metadata(&self) -> Option<&Fields> {
        match &self.given {
            Place::Gguf { model, .. } => Some(model.metadata()),
            _ => None,
        }
    }

    fn model(&self) -> &Place {
        self.base.as_ref().map_or(&self.given, |(base, _)| base)
    }

    /// The weights, with those of the adapter if there is one. Nothing is loaded.
    pub fn weights(&self) -> Result<WeightFiles> {
        let own = self.model().weights()?;
        if !self.given.has(ADAPTER_CONFIG) {
            return Ok(own);
        }
        let adapter = self.given.adapter_weights()?;
        let all =
            own.iter().chain(adapter.iter()).filter_map(|(name, it)| Some((name, it.data().ok()?)));
        let all: Vec<_> = all.collect();
        Ok(WeightFiles::from_data(self.given.name(), all.iter().map(|(name, data)| (*name, data))))
    }

    /// The path on this machine that gives the same model, whatever becomes of its hub repository.
    /// An adapter has none, since it names its base.
    pub fn path(&self) -> Option<&str> {
        match &self.given {
            Place::Folder(folder) if !self.given.has(ADAPTER_CONFIG) => folder.to_str(),
            Place::Gguf { model, is_published: false, .. } => Some(model.name()),
            _ => None,
        }
    }

    /// Whether it is an encoder, for an `EmbeddingModel`, and no language model.
    pub fn is_encoder(&self) -> Result<bool> {
        Ok(self.checkpoint()?.config().is_encoder())
    }

    /// The configuration, the weights and the adapter, once they are known to fit each other.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let model = self.model();
        if let Place::Gguf { model, .. } = model {
            return model.checkpoint();
        }
        let checkpoint = Checkpoint::new(
            Config::read(model.folder())?,
            &model.weights()?,
            BTreeMap::new(),
            &model.name(),
        )?;
        if !self.given.has(ADAPTER_CONFIG) {
            return Ok(checkpoint);
        }
        let json = adapter::read_config(self.given.folder())?;
        let adapted =
            self.given.adapter_weights().and_then(|files| checkpoint.with_adapter(&json, files));
        adapted.with_context(|| format!("the adapter {}", self.given.name()))
    }
}

/// A folder with the configuration of `base`, and the tokenizer of `adapter` if that has one.
fn merge_text_files(adapter: &Place, base: &Place) -> Result<TempDir> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let has_tokenizer = adapter.has("tokenizer.json") || adapter.has("vocab.json");
    copy_text_files(base.folder(), folder.path(), &|name| {
        CONFIGS.contains(&name) || !has_tokenizer
    })
    .and_then(|()| {
        copy_text_files(adapter.folder(), folder.path(), &|name| !CONFIGS.contains(&name))
    })
    .with_context(|| format!("cannot copy the files of {} and {}", adapter.name(), base.name()))?;
    Ok(folder)
}

fn copy_text_files(from: &Path, to: &Path, wanted: &dyn Fn(&str) -> bool) -> io::Result<()> {
    let mut names = vec![PathBuf::from(DEFAULT_TEMPLATE)];
    for entry in from.read_dir()? {
        names.push(entry?.file_name().into());
    }
    for name in names {
        let source = from.join(&name);
        let target = to.join(&name);
        let is_text =
            name.extension().is_some_and(|it| it == "json" || it == "jinja" || it == "txt");
        if is_text && source.is_file() && wanted(&name.to_string_lossy()) {
            fs::create_dir_all(target.with_file_name(""))?;
            // `fs::copy` would keep a file read-only, and the adapter's could not replace it.
            io::copy(&mut File::open(source)?, &mut File::create(target)?)?;
        }
    }
    Ok(())
}

impl Place {
    fn find(model: &str, devices: &[Device]) -> Result<Self> {
        if !Path::new(model).exists()
            && let Some(published) = Self::published(model, devices)?
        {
            return Ok(published);
        }
        let path = locate(model)?;
        Gguf::open(&path)?.map_or(Ok(Self::Folder(path)), |model| Self::gguf(model, false))
    }

    fn open(path: &Path) -> Result<Self> {
        match Gguf::open(path)? {
            Some(model) => Self::gguf(model, false),
            None => formats::check(path).map(|()| Self::Folder(path.into())),
        }
    }

    fn gguf(model: Gguf, is_published: bool) -> Result<Self> {
        // An unknown family often has an unknown tokenizer too, and is the better cause to name.
        model.config()?;
        Ok(Self::Gguf { folder: model.text_files()?, model, is_published })
    }

    #[cfg(not(feature = "remote"))]
    fn published(_: &str, _: &[Device]) -> Result<Option<Self>> {
        Ok(None)
    }

    /// What all of `devices` publish as `model`.
    #[cfg(feature = "remote")]
    fn published(model: &str, devices: &[Device]) -> Result<Option<Self>> {
        let published = devices
            .iter()
            .map(|device| device.published(model))
            .collect::<Result<Option<Vec<_>>, _>>()?;
        let Some(published) = published.and_then(|all| all.into_iter().next()) else {
            return Ok(None);
        };
        let tensors = published.tensors().map(|(name, data)| (name.to_owned(), data.clone()));
        let tensors = tensors.collect();
        if published.file_names().any(|name| name == Gguf::HEADERS) {
            let model = Gguf::published(model, &published.read(Gguf::HEADERS)?, &tensors)?;
            return Self::gguf(model, true).map(Some);
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        for name in published.file_names() {
            let path = folder.path().join(name);
            fs::write(&path, published.read(name)?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Some(Self::Published(model.into(), tensors, folder)))
    }

    fn name(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Gguf { model, .. } => model.name().into(),
            Self::Published(name, ..) => name.clone(),
        }
    }

    fn folder(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder,
            Self::Gguf { folder, .. } | Self::Published(_, _, folder) => folder.path(),
        }
    }

    fn has(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    /// Whether it has a model's own weights, and not only an adapter's.
    fn has_weights(&self) -> bool {
        match self {
            Self::Folder(_) => {
                self.has("model.safetensors") || self.has("model.safetensors.index.json")
            }
            Self::Gguf { .. } => true,
            Self::Published(_, tensors, _) => {
                tensors.keys().any(|name| !name.starts_with(adapter::PREFIX))
            }
        }
    }

    fn weights(&self) -> Result<WeightFiles> {
        Ok(match self {
            Self::Folder(folder) => WeightFiles::open(folder)?,
            Self::Gguf { model, .. } => model.weights(),
            Self::Published(name, tensors, _) => {
                let own = tensors.iter().filter(|(name, _)| !name.starts_with(adapter::PREFIX));
                WeightFiles::from_data(name, own.map(|(name, data)| (name.as_str(), data)))
            }
        })
    }

    fn adapter_weights(&self) -> Result<WeightFiles> {
        Ok(match self {
            Self::Folder(_) | Self::Gguf { .. } => {
                ensure!(
                    self.has(ADAPTER_WEIGHTS),
                    "it has no {}; save it as safetensors",
                    ADAPTER_WEIGHTS
                );
                WeightFiles::open(self.folder().join(ADAPTER_WEIGHTS))?
            }
            Self::Published(name, tensors, _) => {
                let own = tensors.iter().filter(|(name, _)| name.starts_with(adapter::PREFIX));
                WeightFiles::from_data(name, own.map(|(name, data)| (name.as_str(), data)))
            }
        })
    }
}
