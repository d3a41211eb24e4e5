//! Loads tensors from one safetensors file, or from the shards of a model folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use tensor_core::{DType, Device, Error, Result, Tensor};

use super::{StoredTensor, file_error, header};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// How many elements are converted at once, which bounds what a conversion adds on the device.
const SLAB: usize = 1 << 20;

/// The tensors of a safetensors file, or of a model folder, sharded or not.
///
/// Opening reads the headers and checks that each file is whole. A load streams from the file to
/// the device, so this process needs little memory however large the tensor is.
pub struct WeightFiles {
    path: PathBuf,
    tensors: BTreeMap<String, StoredTensor>,
    notes: header::Notes,
    progress: Box<dyn Fn(u64) + Send + Sync>,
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
        let (mut tensors, mut notes) = (BTreeMap::new(), header::Notes::new());
        for file in files {
            let (stored, noted) = header::read(&file)?;
            tensors.extend(stored);
            notes.extend(noted);
        }
        Ok(Self { path: path.to_owned(), tensors, notes, progress: Box::new(drop) })
    }

    /// The names of the files that a `model.safetensors.index.json` lists.
    pub fn shard_names(index: impl AsRef<Path>) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let path = index.as_ref();
        let text = std::fs::read_to_string(path).map_err(|e| file_error(path, e))?;
        let index: Index = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|e| file_error(path, e))?;
        let names: BTreeSet<String> = index.weight_map.into_values().collect();
        match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => {
                Err(file_error(path, format_args!("the shard {name:?} is not a file beside it")))
            }
            None => Ok(names.into_iter().collect()),
        }
    }

    /// Calls `progress` with the number of bytes each time that some are read.
    pub fn on_progress(mut self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(progress);
        self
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
        let parts = names.iter().map(|name| self.get(name.as_ref())).collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
        self.join(&parts, dtype, device)
            .map_err(|e| e.context(format_args!("loading {}", names.join(", "))))
    }

    fn join(&self, parts: &[&StoredTensor], dtype: DType, device: &Device) -> Result<Tensor> {
        let (first, rest) =
            parts.split_first().ok_or_else(|| Error::invalid("no name is given"))?;
        let mut shape = first.shape().to_vec();
        for part in rest {
            match (&mut shape[..], part.shape()) {
                ([rows, tail @ ..], [more, other @ ..]) if tail == other => {
                    *rows = rows.saturating_add(*more)
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "{:?} and {:?} do not join",
                        first.shape(),
                        part.shape()
                    )));
                }
            }
        }
        if parts.iter().all(|part| part.dtype() == Ok(dtype)) {
            let chain = |all: Box<dyn Read>, part| {
                Ok(Box::new(all.chain(self.reader(part)?)) as Box<dyn Read>)
            };
            let bytes: Result<_> =
                parts.iter().copied().try_fold(Box::new(io::empty()) as Box<dyn Read>, chain);
            return Tensor::from_reader(bytes?, shape, dtype, device);
        }

        let (mut flat, mut filled) = (Tensor::zeros(&shape, dtype, device)?.reshape(-1)?, 0);
        for part in parts {
            let (mut reader, stored, count) =
                (self.reader(part)?, part.dtype()?, part.shape().iter().product::<usize>());
            for start in (0..count).step_by(SLAB) {
                let slab =
                    Tensor::from_reader(&mut reader, [SLAB.min(count - start)], stored, device)?;
                flat.slice_assign_([filled + start], &slab.to_dtype(dtype)?)?;
            }
            filled += count;
        }
        flat.reshape(shape)
    }

    fn reader(&self, tensor: &StoredTensor) -> Result<impl Read + use<'_>> {
        let opened = File::open(&tensor.file)
            .and_then(|mut file| file.seek(SeekFrom::Start(tensor.offset)).map(|_| file));
        let bytes = opened.map_err(|e| file_error(&tensor.file, e))?.take(tensor.bytes());
        Ok(Counted { bytes, progress: &*self.progress })
    }
}

struct Counted<'a, R> {
    bytes: R,
    progress: &'a dyn Fn(u64),
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.read(buffer).inspect(|count| (self.progress)(*count as u64))
    }
}

impl fmt::Debug for WeightFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightFiles({} tensors in {})", self.tensors.len(), self.path.display())
    }
}
