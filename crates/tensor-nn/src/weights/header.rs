//! What a safetensors file says that it holds.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tensor_core::{DType, Error, ErrorKind, Result, WeightData};

use super::{DTYPES, file_error};

/// The format's own limit on a header.
const HEADER_LIMIT: u64 = 100_000_000;

/// One tensor of a [`WeightFiles`](super::WeightFiles).
#[derive(Clone, Debug)]
pub struct StoredTensor {
    shape: Vec<usize>,
    len: u64,
    /// An error if Teletensor has no such dtype or shape.
    data: Result<WeightData>,
}

impl StoredTensor {
    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements; an error if Teletensor has no such dtype.
    pub fn dtype(&self) -> Result<DType> {
        self.data().map(|data| data.dtype())
    }

    /// The bytes that it takes in its file.
    pub fn bytes(&self) -> u64 {
        self.len
    }

    /// The tensor, for [`Tensor::from_weights`](tensor_core::Tensor::from_weights).
    pub fn data(&self) -> Result<WeightData> {
        self.data.clone()
    }
}

impl From<WeightData> for StoredTensor {
    fn from(data: WeightData) -> Self {
        Self { shape: data.shape().into(), len: data.bytes(), data: Ok(data) }
    }
}

fn dtype_of(stored: Dtype) -> Result<DType> {
    let unsupported =
        || Error::new(ErrorKind::Unsupported, format!("its dtype, {stored:?}, is not supported"));
    DTYPES
        .iter()
        .find(|(_, known)| *known == stored)
        .map(|(dtype, _)| *dtype)
        .ok_or_else(unsupported)
}

/// What a file says of itself.
pub type Notes = HashMap<String, String>;

/// The tensors of one file, once the file is known to hold all of their bytes.
pub fn read(path: &Path) -> Result<(Vec<(String, StoredTensor)>, Notes)> {
    let unreadable = |cause: std::io::Error| file_error(path, cause);
    let mut file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    let cut_short = |needed: u64| {
        file_error(
            path,
            format_args!("it is cut short, at {size} of at least {needed} bytes; fetch it again"),
        )
    };

    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| cut_short(8))?;
    let start = match u64::from_le_bytes(length) {
        _ if length == *b"version " => {
            return Err(file_error(path, "it is a Git LFS pointer; run `git lfs pull`"));
        }
        length if length > HEADER_LIMIT => {
            return Err(file_error(path, "it is not a safetensors file"));
        }
        length if 8 + length > size => return Err(cut_short(8 + length)),
        length => 8 + length,
    };
    let mut header = vec![0; start as usize - 8];
    file.read_exact(&mut header).map_err(unreadable)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|e| file_error(path, format_args!("its header is damaged: {e}")))?;
    let needed = start.saturating_add(metadata.data_len() as u64);
    if needed > size {
        return Err(cut_short(needed));
    }

    // The file stays open, so a server can ask for a block again though the file was replaced.
    let file = Arc::new((Mutex::new(file), path.to_owned()));
    let stored = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let (from, to) = info.data_offsets;
        let file = file.clone();
        let read_at = move |offset, bytes: &mut [u8]| {
            let mut open = file.0.lock();
            let path = file.1.display();
            let read = open
                .seek(SeekFrom::Start(start + from as u64 + offset))
                .and_then(|_| open.read_exact(bytes));
            read.map_err(|e| std::io::Error::new(e.kind(), format!("{path}: {e}")))
        };
        let data =
            dtype_of(info.dtype).and_then(|dtype| WeightData::new(&info.shape, dtype, read_at));
        (name, StoredTensor { shape: info.shape.clone(), len: (to - from) as u64, data })
    };
    Ok((
        metadata.tensors().into_iter().map(stored).collect(),
        metadata.metadata().clone().unwrap_or_default(),
    ))
}
