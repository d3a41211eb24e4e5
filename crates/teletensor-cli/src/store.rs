//! `teletensor store`, and the flags that say where a store is.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use teletensor::models::unstable::{Gguf, hub};
use teletensor::nn::WeightFiles;
use teletensor::{Publication, WeightStore};

use crate::table::{self, bytes};

/// With the tokenizer's files, these go with a model's weights. Nothing else in its folder is published.
const CONFIGS: [&str; 3] = ["adapter_config.json", "config.json", "preprocessor_config.json"];

#[derive(clap::Args)]
pub struct Location {
    /// The folder of the weight store [default: in TELETENSOR_HOME]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// The most that the store takes on disk [default: 64GiB]
    #[arg(long, value_name = "SIZE", value_parser = crate::units::size)]
    store_limit: Option<u64>,
}

impl Location {
    pub fn is_given(&self) -> bool {
        self.store.is_some() || self.store_limit.is_some()
    }

    pub fn open(&self) -> Result<WeightStore> {
        Ok(WeightStore::open(
            self.folder()?,
            self.store_limit.unwrap_or(WeightStore::DEFAULT_LIMIT),
        )?)
    }

    fn folder(&self) -> Result<PathBuf> {
        Ok(self.store.clone().map_or_else(tensor_platform::home::store, Ok)?)
    }
}

#[derive(clap::Args)]
pub struct StoreFlags {
    #[command(flatten)]
    location: Location,
    /// The server's file of settings, which may say where its store is
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl StoreFlags {
    /// The store, with the limit that its server last had unless another is given.
    fn open(&self) -> Result<WeightStore> {
        let folder = self.location.folder()?;
        let limit = self.location.store_limit.or_else(|| WeightStore::last_limit(&folder));
        Ok(WeightStore::open(folder, limit.unwrap_or(WeightStore::DEFAULT_LIMIT))?)
    }
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Publish a checkpoint, so that clients load it by name and send none of it
    Add {
        /// A Hugging Face ID or ID@REVISION, REPO:QUANT, a model folder, or a safetensors or GGUF file
        #[arg(value_name = "ID_OR_DIR")]
        model: String,
        /// What clients load it by [default: the id, or the name of the folder or file]
        #[arg(long = "name", value_name = "NAME")]
        published_as: Option<String>,
        /// The names of the tokens that may load it [default: every client]
        #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
        to: Option<Vec<String>>,
        #[command(flatten)]
        store: StoreFlags,
    },
    /// List the published checkpoints, and what each token's clients have sent
    List {
        #[command(flatten)]
        store: StoreFlags,
    },
    /// Remove an entry of that list
    Remove {
        /// Its name
        #[arg(value_name = "NAME")]
        entry: String,
        #[command(flatten)]
        store: StoreFlags,
    },
}

fn whom(tokens: Option<&[String]>) -> String {
    tokens.map_or("every client".into(), |names| names.join(",").escape_debug().to_string())
}

pub fn run(command: &Command, out: &mut impl Write) -> Result<()> {
    match command {
        Command::Add { model, published_as, to, store } => {
            let folder = store.location.folder()?;
            let (store, mut publication) = (store.open()?, read(model)?);
            publication.name = published_as.clone().unwrap_or(publication.name);
            publication.token_names =
                to.as_ref().map(|names| names.iter().map(|it| it.trim().into()).collect());
            let total = publication.tensors.values().map(|tensor| tensor.bytes()).sum();
            // A refusal comes before any progress.
            let bar = std::cell::LazyCell::new(|| hub::progress::bar("publishing", total));
            store.publish(&publication, move |bytes| bar.inc(bytes))?;
            writeln!(
                out,
                "published {} ({}) to {}, in {}",
                publication.name,
                bytes(total),
                whom(publication.token_names.as_deref()),
                folder.display()
            )?;
        }
        Command::List { store } => {
            let store = store.open()?;
            let rows = store.list().into_iter().map(|entry| {
                let to = if entry.is_published {
                    whom(entry.token_names.as_deref())
                } else {
                    "-".into()
                };
                [entry.name.replace(char::is_control, " "), bytes(entry.bytes), to]
            });
            table::write(out, ["NAME", "SIZE", "PUBLISHED TO"], rows)?;
            writeln!(out, "\n{} of {} in use", bytes(store.used()), bytes(store.limit()))?;
        }
        Command::Remove { entry, store } => {
            store.open()?.remove(entry)?;
            writeln!(out, "removed {entry}")?;
        }
    }
    Ok(())
}

/// The checkpoint `model`, under its own name.
fn read(model: &str) -> Result<Publication> {
    let given = Path::new(model);
    let path = if given.exists() { given.into() } else { hub::locate(model)? };
    let gguf = Gguf::open(&path)?;
    let name = match std::path::absolute(given) {
        Ok(full) if given.is_dir() => {
            full.canonicalize()?.file_name().map(|it| it.to_string_lossy().into())
        }
        Ok(full) if given.is_file() => match &gguf {
            Some(gguf) => Some(gguf.stem()),
            None => full.file_stem().map(|it| it.to_string_lossy().into()),
        },
        _ => None,
    };
    let mut publication = Publication::new(name.unwrap_or_else(|| model.to_owned()));
    if let Some(gguf) = gguf {
        // No client could do anything with a model that is refused here.
        gguf.checkpoint()?;
        gguf.tokenizer()?;
        publication.tensors = gguf.tensors().clone();
        publication.files.insert(Gguf::HEADERS.into(), gguf.headers().into());
        return Ok(publication);
    }
    let has = |name| path.join(name).exists();
    let has_adapter = has("adapter_config.json");
    // Weights that lie with an adapter on the hub are not its base: it names that.
    let has_base =
        given.exists() && (has("model.safetensors") || has("model.safetensors.index.json"));
    if has_base || !has_adapter {
        for (name, tensor) in WeightFiles::open(&path)?.iter() {
            publication
                .tensors
                .insert(name.into(), tensor.data().with_context(|| name.to_owned())?);
        }
    }
    if has_adapter {
        for (name, tensor) in WeightFiles::open(path.join("adapter_model.safetensors"))?.iter() {
            // PEFT's prefix is how a client tells them from the model's own.
            let name = format!("base_model.model.{}", name.trim_start_matches("base_model.model."));
            publication.tensors.insert(name.clone(), tensor.data().context(name)?);
        }
    }
    let configs = CONFIGS.map(|name| (name, path.join(name)));
    let configs = configs.into_iter().filter(|(_, file)| file.is_file());
    for (name, file) in configs.chain(hub::companions(&path)) {
        let bytes =
            std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        publication.files.insert(name.into(), bytes);
    }
    Ok(publication)
}
