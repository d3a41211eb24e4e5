//! Loads tensors from one safetensors file, or from the shards of a model folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use tensor_core::{DType, Device, Quantization, Result, Tensor, WeightData};

use super::{StoredTensor, file_error, header};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The tensors of a safetensors file, or of a model folder, sharded or not.
///
/// For a model on the Hugging Face hub, see `teletensor::models::Repository`.
///
/// Opening reads the headers and checks that each file is whole. A load streams from the file to
/// the device, so this process needs little memory however large the tensor is. The first load on a
/// server with a store offers it every tensor's hashes, and then only what it lacks is sent.
pub struct WeightFiles {
    path: PathBuf,
    tensors: BTreeMap<String, StoredTensor>,
    notes: header::Notes,
    progress: Box<dyn Fn(u64) + Send + Sync>,
    uses_store: bool,
}

impl WeightFiles {
    /// Opens a file, or a folder with `model.safetensors` or `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let files = match path {
            _ if !path.is_dir() => vec![path.to_owned()],
            _ if path.join(SINGLE).exists() => vec![path.join(SINGLE)],
            _ if path.join(INDEX).exists() => Self::shard_names(path.join(INDEX))?
                .into_iter()
                .map(|name| path.join(name))
                .collect(),
            _ => return Err(file_error(path, format_args!("it has no {SINGLE} and no {INDEX}"))),
        };
        let mut tensors = BTreeMap::new();
        let mut notes = header::Notes::new();
        for file in files {
            let (stored, noted) = header::read(&file)?;
            tensors.extend(stored);
            notes.extend(noted);
        }
        Ok(Self { tensors, notes, ..Self::from_data(path, []) })
    }

    /// Tensors from elsewhere, such as a checkpoint that a server publishes. Errors call them `name`.
    pub fn from_data<'a>(
        name: impl Into<PathBuf>,
        tensors: impl IntoIterator<Item = (&'a str, &'a WeightData)>,
    ) -> Self {
        Self {
            path: name.into(),
            tensors: tensors
                .into_iter()
                .map(|(name, data)| (name.into(), data.clone().into()))
                .collect(),
            notes: header::Notes::new(),
            progress: Box::new(drop),
            uses_store: true,
        }
    }

    /// Keeps these tensors out of a server's store, as suits those that are loaded only once.
    pub fn without_store(self) -> Self {
        Self { uses_store: false, ..self }
    }

    /// The names of the files that a `model.safetensors.index.json` lists.
    #[doc(hidden)]
    pub fn shard_names(index: impl AsRef<Path>) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let path = index.as_ref();
        let text = tensor_core::text::read(path, 100)?;
        let index: Index = serde_json::from_str(&text).map_err(|e| file_error(path, e))?;
        let names: BTreeSet<String> = index.weight_map.into_values().collect();
        match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => {
                Err(file_error(path, format_args!("the shard {name:?} is not a file beside it")))
            }
            None => Ok(names.into_iter().collect()),
        }
    }

    /// Calls `progress` with the number of bytes each time that some are loaded.
    pub fn on_progress(mut self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(progress);
        self
    }

    /// What errors call it.
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Every tensor with its name, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &StoredTensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// What the files' metadata holds under `key`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.notes.get(key).map(String::as_str)
    }

    /// The tensor of that name.
    pub fn get(&self, name: &str) -> Result<&StoredTensor> {
        self.tensors
            .get(name)
            .ok_or_else(|| file_error(&self.path, format_args!("it has no tensor {name}")))
    }

    /// Loads a tensor as it is stored.
    pub fn load(&self, name: &str, device: &Device) -> Result<Tensor> {
        self.load_as(name, self.get(name)?.dtype().map_err(|e| e.context(name))?, device)
    }

    /// Loads a tensor as `dtype`. Its stored bytes are sent, and converted on the device.
    pub fn load_as(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.load_joined(&[name], dtype, device)
    }

    /// Loads tensors as one of `dtype`, joined along their first dimension. The device never
    /// holds the parts beside the whole.
    pub fn load_joined(
        &self,
        names: &[impl AsRef<str>],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        self.join(names, dtype, None, device)
    }

    /// Loads matrices as one of blocks, joined along their first dimension. They are quantized on
    /// the way, so only the blocks are sent.
    pub fn load_quantized(
        &self,
        names: &[impl AsRef<str>],
        format: Quantization,
        device: &Device,
    ) -> Result<Tensor> {
        self.join(names, DType::U8, Some(format), device)
    }

    fn join(
        &self,
        names: &[impl AsRef<str>],
        dtype: DType,
        format: Option<Quantization>,
        device: &Device,
    ) -> Result<Tensor> {
        let parts = names.iter().map(|name| self.get(name.as_ref())).collect::<Result<Vec<_>>>()?;
        let wanted = |stored: &StoredTensor| {
            if let Some(format) = format { stored.data()?.quantized(format) } else { stored.data() }
        };
        let load = || {
            let parts = parts.iter().copied().map(wanted).collect::<Result<Vec<_>>>()?;
            // The other matrices are likely to be wanted in the same form.
            let likely = |it: &StoredTensor| {
                wanted(it).ok().filter(|_| it.shape().len() == 2).or_else(|| it.data().ok())
            };
            let all = || self.tensors.values().filter_map(likely).collect();
            Tensor::load_weights(
                &parts,
                dtype,
                device,
                self.uses_store.then_some(&all),
                &*self.progress,
            )
        };
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        load().map_err(|e| e.context(format_args!("loading {}", names.join(", "))))
    }
}

impl fmt::Debug for WeightFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightFiles({} tensors in {})", self.tensors.len(), self.path.display())
    }
}
