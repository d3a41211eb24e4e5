//! What a published checkpoint holds. It is stored, and sent to clients, as JSON.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensor_ir::{Error, ErrorKind, Meta, Request};
use tensor_router::WeightData;

/// The most bytes of a published checkpoint's name.
pub const NAME_LEN: usize = 256;
/// The most bytes of a file that is published beside the tensors.
pub const FILE_LIMIT: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Catalogue {
    pub tensors: BTreeMap<String, Item>,
    /// Each is a vector of `u8`.
    pub files: BTreeMap<String, Item>,
}

#[derive(Serialize, Deserialize)]
pub struct Item {
    pub shape: Vec<usize>,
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
