//! What a published checkpoint holds. It is stored, and sent to clients, as JSON.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensor_compute::Request;
use tensor_ir::{Error, ErrorKind, Meta};

use crate::WeightData;

/// The most bytes of a published checkpoint's name.
pub const NAME_LEN: usize = 256;
/// The most bytes of a file that is published beside the tensors.
pub const FILE_LIMIT: u64 = 256 << 20;

/// A published checkpoint's contents.
#[derive(Serialize, Deserialize)]
pub struct Catalogue {
    /// Its tensors, by name.
    pub tensors: BTreeMap<String, Item>,
    /// Its small files, by name. Each is a vector of `u8`.
    pub files: BTreeMap<String, Item>,
}

/// One tensor or file.
#[derive(Serialize, Deserialize)]
pub struct Item {
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// The dtype's name.
    pub dtype: String,
    /// Each block's hash, in hexadecimal.
    pub blocks: Vec<String>,
}

impl Item {
    /// This, as a weight of the checkpoint `name`; none if it is malformed.
    pub fn weight(&self, name: &Arc<str>) -> Option<WeightData> {
        let meta = Meta::new(&self.shape, self.dtype.parse().ok()?).ok()?;
        let hashes = self.blocks.iter().map(|hex| blake3::Hash::from_hex(hex).ok().map(Into::into));
        let hashes = hashes.collect::<Option<Vec<_>>>()?;
        let is_whole = hashes.len() as u64 == meta.bytes().div_ceil(Request::CHUNK as u64);
        is_whole.then(|| WeightData::published(name.clone(), meta, hashes))
    }
}

/// The error for a checkpoint whose catalogue or blocks are not as they were published.
pub fn damaged(name: &str) -> Error {
    let message =
        format!("the published checkpoint {name:?} is damaged; the operator has to add it again");
    Error::new(ErrorKind::Io, message)
}

/// Whether `name` can be a file's, in any folder on any system.
pub fn is_file_name(name: &str) -> bool {
    (1..=255).contains(&name.len())
        && !name.starts_with('.')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
