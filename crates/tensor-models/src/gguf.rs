//! GGUF, llama.cpp's format: a model's settings, tokenizer and weights in one file, or in its shards.

mod header;
pub(crate) mod names;
mod pre_tokenizers;
mod tensor_type;
mod text_files;
mod vocabulary;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use tensor_core::{Quantization, WeightData};
use tensor_nn::WeightFiles;

use self::header::{Header, MAGIC, TensorInfo};
use self::names::FileName;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::fields::Fields;
use crate::tokenizer::Tokenizer;

/// A model in GGUF files that are known to be whole. Its tensors are read as they are loaded.
pub struct Gguf {
    /// What errors call it.
    name: String,
    metadata: Fields,
    /// Under GGUF's names. Quantized ones are their blocks, as `u8`.
    tensors: BTreeMap<String, WeightData>,
    formats: BTreeMap<String, Quantization>,
    /// The header of each shard, as the files have them.
    headers: Vec<u8>,
}

impl Gguf {
    /// The file that is published beside the tensors. It holds [`headers`](Self::headers).
    pub const HEADERS: &str = "gguf.headers";

    /// The model of a GGUF file, of any of its shards, or of a folder that has one such model and
    /// no safetensors. It is none if `path` is something else.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        Self::file_of(path)?.map(|file| Self::read(&file)).transpose()
    }

    /// A file of the model that [`open`](Self::open) would read.
    pub(crate) fn file_of(path: &Path) -> Result<Option<PathBuf>> {
        if path.is_dir() { only_model_in(path) } else { Ok(is_gguf(path).then(|| path.into())) }
    }

    fn read(given: &Path) -> Result<Self> {
        let name = given.file_name().unwrap_or_default().to_string_lossy();
        let shards = FileName::parse(&name).filter(|name| name.shards.is_some());
        let paths = match shards {
            Some(name) => name.files().map(|name| given.with_file_name(name)).collect(),
            None => vec![given.to_owned()],
        };
        if let Some(missing) = paths.iter().find(|path| !path.is_file()) {
            bail!("the shard {} is missing; put it beside the others", missing.display());
        }
        let mut model = Self::empty(paths[0].display().to_string());
        for (index, path) in paths.iter().enumerate() {
            model
                .read_shard(path, index, paths.len())
                .with_context(|| path.display().to_string())?;
        }
        model.check_whole().with_context(|| model.name.clone())?;
        Ok(model)
    }

    /// The model that a server publishes as `name`, with the content of its [`HEADERS`](Self::HEADERS).
    #[cfg(feature = "remote")]
    pub(crate) fn published(
        name: &str,
        mut headers: &[u8],
        tensors: &BTreeMap<String, WeightData>,
    ) -> Result<Self> {
        let mut model = Self::empty(name.into());
        let mut read = || {
            while !headers.is_empty() {
                let size = headers.len() as u64;
                model.add(Header::read(&mut headers, size)?, |info| {
                    let data = tensors.get(&info.name);
                    let data =
                        data.filter(|it| it.shape() == info.shape && it.dtype() == info.dtype);
                    data.cloned().context("it is not published as its header describes it")
                })?;
            }
            model.check_whole()
        };
        read().with_context(|| format!("the published checkpoint {name:?}"))?;
        Ok(model)
    }

    fn empty(name: String) -> Self {
        Self {
            name,
            metadata: Fields::default(),
            tensors: BTreeMap::new(),
            formats: BTreeMap::new(),
            headers: Vec::new(),
        }
    }

    fn read_shard(&mut self, path: &Path, index: usize, count: usize) -> Result<()> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        let header = Header::read(BufReader::new(&file), size)?;
        let own_index = header.metadata.get::<u16>("split.no")?.unwrap_or(0);
        let own_count = header.metadata.get::<u16>("split.count")?.unwrap_or(1).max(1);
        let number = u32::from(own_index) + 1;
        ensure!(
            (usize::from(own_index), usize::from(own_count)) == (index, count),
            "it is shard {number} of {own_count}; give it a name that ends in \
             -{number:05}-of-{own_count:05}.gguf, beside the other shards"
        );
        let start = header.data_start(size)?;

        // The file stays open, so a server can ask for a block again though the file was replaced.
        let file = Arc::new((Mutex::new(file), path.to_owned()));
        self.add(header, |info| {
            let file = file.clone();
            let start = start + info.offset;
            let read_at = move |offset, bytes: &mut [u8]| {
                let mut open = file.0.lock();
                let read =
                    open.seek(SeekFrom::Start(start + offset)).and_then(|_| open.read_exact(bytes));
                read.map_err(|e| io::Error::new(e.kind(), format!("{}: {e}", file.1.display())))
            };
            Ok(WeightData::new(&info.shape, info.dtype, read_at)?)
        })
    }

    /// Takes in the next shard. The first has the model's metadata.
    fn add(
        &mut self,
        header: Header,
        data: impl Fn(&TensorInfo) -> Result<WeightData>,
    ) -> Result<()> {
        for info in &header.tensors {
            let name = &info.name;
            let data = data(info).with_context(|| format!("the tensor {name}"))?;
            if self.tensors.insert(name.clone(), data).is_some() {
                return Err(damaged(format_args!("it has the tensor {name} twice")));
            }
            self.formats.extend(info.format.map(|format| (name.clone(), format)));
        }
        if self.headers.is_empty() {
            self.metadata = header.metadata;
        }
        self.headers.extend(header.bytes);
        ensure!(self.headers.len() as u64 <= header::MAX_BYTES, header::too_large());
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        let count = self.tensors.len();
        if let Some(stated) = self.metadata.get::<usize>("split.tensors.count")?
            && stated != count
        {
            return Err(damaged(format_args!("its shards have {count} tensors, and not {stated}")));
        }
        match self.metadata.get::<String>("general.type")?.as_deref() {
            Some("adapter") => bail!("it is an adapter; merge it into its model with llama.cpp"),
            Some("mmproj" | "imatrix") => {
                bail!("it only goes with a model; give that model's file")
            }
            _ => Ok(()),
        }
    }

    /// The path of its first file, or the name that it is published under.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// What its file is called, without a shard's number or the extension.
    pub fn stem(&self) -> String {
        let file = Path::new(&self.name).file_name().unwrap_or_default().to_string_lossy();
        FileName::parse(&file).map_or(&*file, |name| name.stem).to_owned()
    }

    pub(crate) fn metadata(&self) -> &Fields {
        &self.metadata
    }

    /// All of its files but the tensors' bytes.
    pub fn headers(&self) -> &[u8] {
        &self.headers
    }

    /// Its tensors by name. Quantized ones are their blocks, as `u8`.
    pub fn tensors(&self) -> &BTreeMap<String, WeightData> {
        &self.tensors
    }

    pub(crate) fn weights(&self) -> WeightFiles {
        let tensors = self.tensors.iter().map(|(name, data)| (name.as_str(), data));
        WeightFiles::from_data(&self.name, tensors)
    }

    pub(crate) fn config(&self) -> Result<Config> {
        Config::of_gguf(&self.metadata, &self.weights()).with_context(|| self.name.clone())
    }

    /// The configuration and the weights, once they are known to fit each other.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Checkpoint::new(self.config()?, &self.weights(), self.formats.clone(), &self.name)
    }

    /// Its tokenizer, whatever its family.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::read(self.text_files()?.path())
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gguf({} tensors in {})", self.tensors.len(), self.name)
    }
}

/// The refusal of a file whose content makes no sense.
fn damaged(cause: impl fmt::Display) -> anyhow::Error {
    anyhow!("it is damaged: {cause}; fetch it again")
}

/// Whether `path` is a file with GGUF's extension or, as Ollama's are, with only its magic.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let has_magic = || {
        let mut magic = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == MAGIC
    };
    path.is_file()
        && (path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) || has_magic())
}

/// A file of the GGUF model in `folder`, unless that has none, or has safetensors.
fn only_model_in(folder: &Path) -> Result<Option<PathBuf>> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.flat_map(|it| it.file_name().into_string()));
    if names.iter().any(|name| name.ends_with(".safetensors")) {
        return Ok(None);
    }
    names.retain(|name| !names::is_companion(name) && is_gguf(&folder.join(name)));
    names.sort();
    names.dedup_by_key(|name| FileName::parse(name).map_or(&**name, |it| it.stem).to_owned());
    ensure!(
        names.len() <= 1,
        "{} has several GGUF models; give the file of one: {}",
        folder.display(),
        names::listed(names.iter().map(String::as_str))
    );
    Ok(names.pop().map(|name| folder.join(name)))
}
