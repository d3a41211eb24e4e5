//! Checkpoints that the operator publishes. Each is a folder that appears whole or not at all.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tensor_ir::{DType, Error, Result};
use tensor_protocol::Block;

use super::{
    StoreEntry, WeightStore, block_path, children, ledger, on_disk, remove_folder, verified,
};
use crate::WeightData;
use crate::catalogue::{Catalogue, FILE_LIMIT, Item, NAME_LEN, is_file_name};

const ENTRY: &str = "entry.json";
const CATALOGUE: &str = "catalogue.json";
const DRAFT: &str = "publishing";

/// A checkpoint that is to be published.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Publication {
    /// What clients load it by.
    pub name: String,
    /// The names of the tokens that may load it; none for every client.
    pub token_names: Option<Vec<String>>,
    /// Its tensors, by name.
    pub tensors: BTreeMap<String, WeightData>,
    /// The small files that go with them, such as `config.json`, by name.
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Publication {
    /// An empty one, for no token.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            token_names: Some(Vec::new()),
            tensors: BTreeMap::new(),
            files: BTreeMap::new(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    #[serde(deserialize_with = "Option::deserialize")]
    tokens: Option<Vec<String>>,
    bytes: u64,
}

impl Entry {
    fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(ENTRY)).ok()?).ok()
    }
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    File::create(path).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()))
}

/// A published checkpoint that some token may read.
pub struct Readable(PathBuf);

impl Readable {
    /// The JSON of its [`Catalogue`].
    pub fn catalogue(&self) -> Option<Vec<u8>> {
        fs::read(self.0.join(CATALOGUE)).ok()
    }

    /// The block's bytes, if they are there and have its hash.
    pub fn get(&self, block: &Block) -> Option<Vec<u8>> {
        verified(&self.0, block)
    }
}

impl WeightStore {
    /// Publishes a checkpoint, in place of any of that name, and tells `progress` of the bytes.
    /// A running server has it from then on. It is never evicted.
    pub fn publish(&self, publication: &Publication, progress: impl Fn(u64)) -> Result<()> {
        let Publication { name, token_names, tensors, files } = publication;
        if !(1..=NAME_LEN).contains(&name.len())
            || name.starts_with("cache/")
            || name.contains(char::is_control)
        {
            return Err(Error::invalid(format!(
                "{name:?} is no name for a checkpoint: give 1 to {NAME_LEN} bytes that do not start with cache/"
            )));
        }
        let file = |(name, bytes): (&String, &Vec<u8>)| {
            if !is_file_name(name) || bytes.len() as u64 > FILE_LIMIT {
                return Err(Error::invalid(format!(
                    "the file {name:?} has no plain name, or more than {FILE_LIMIT} bytes"
                )));
            }
            let bytes = bytes.clone();
            let data = WeightData::new([bytes.len()], DType::U8, move |offset, out| {
                out.copy_from_slice(&bytes[offset as usize..][..out.len()]);
                Ok(())
            });
            Ok((name.clone(), data?))
        };
        let files = files.iter().map(file).collect::<Result<BTreeMap<_, _>>>()?;
        // The catalogue has a name and a shape for each item, and a hash for each block.
        let size = |(name, data): (&String, &WeightData)| {
            256 + name.len() as u64
                + data.blocks().map(|(_, len)| on_disk(len.into()) + 68).sum::<u64>()
        };
        let bytes = 8192 + on_disk(tensors.iter().chain(&files).map(size).sum());
        let entry = Entry { name: name.clone(), tokens: token_names.clone(), bytes };

        let (_lock, draft) =
            (self.lock_publishing().map_err(|e| self.error(e))?, self.root.join(DRAFT));
        let written = self.begin(&entry, &draft).and_then(|()| {
            let catalogue = Catalogue {
                tensors: self.write_items(tensors, &draft, &progress)?,
                files: self.write_items(&files, &draft, &drop)?,
            };
            let finish = || {
                write(&draft.join(CATALOGUE), &serde_json::to_vec(&catalogue)?)?;
                let (folder, _ledger) = (self.folder_of(name), self.ledger()?);
                fs::create_dir_all(self.root.join("published"))?;
                self.replace(&folder, Some(&draft))
            };
            finish().map_err(|e| self.error(e))
        });
        let counted = remove_folder(&draft).and_then(|()| self.recount(&mut self.ledger()?));
        written.and(counted.map_err(|e| self.error(e)))
    }

    /// Makes room for `entry`, and starts its folder.
    fn begin(&self, entry: &Entry, draft: &Path) -> Result<()> {
        let begin = || {
            let mut ledger = self.ledger()?;
            remove_folder(draft).and_then(|()| self.recount(&mut ledger))?;
            let free = self.limit.saturating_sub(self.published_bytes());
            if entry.bytes > free || !self.make_room(&mut ledger, entry.bytes, SystemTime::now())? {
                return Err(io::Error::other(format!(
                    "{:?} takes {} bytes, and {free} of the store's {} are free; raise its limit, or remove a checkpoint",
                    entry.name, entry.bytes, self.limit
                )));
            }
            ledger.set(ledger.used + entry.bytes)?;
            fs::create_dir(draft)
                .and_then(|()| write(&draft.join(ENTRY), &serde_json::to_vec(entry)?))
        };
        begin().map_err(|e| self.error(e))
    }

    fn write_items(
        &self,
        items: &BTreeMap<String, WeightData>,
        draft: &Path,
        progress: &dyn Fn(u64),
    ) -> Result<BTreeMap<String, Item>> {
        let item = |(name, data): (&String, &WeightData)| {
            let block = |(offset, len)| {
                let bytes = data.read(offset, len).map_err(|e| e.context(name))?;
                let block = Block::of(&bytes);
                write(&block_path(draft, &block), &bytes).map_err(|e| self.error(e))?;
                progress(len.into());
                Ok(blake3::Hash::from(block.hash).to_string())
            };
            let blocks = data.blocks().map(block).collect::<Result<_>>()?;
            Ok((
                name.clone(),
                Item { shape: data.shape().into(), dtype: data.dtype().to_string(), blocks },
            ))
        };
        items.iter().map(item).collect()
    }

    /// Waits until no other process publishes or removes.
    pub(super) fn lock_publishing(&self) -> io::Result<File> {
        let lock = ledger::open(&self.root.join("publishing.lock"))?;
        lock.lock().map(|()| lock)
    }

    /// Removes what a process that was killed has left.
    pub(super) fn remove_drafts(&self) -> io::Result<()> {
        let lock = ledger::open(&self.root.join("publishing.lock"))?;
        if lock.try_lock().is_ok() {
            remove_folder(&self.root.join(DRAFT)).and(remove_folder(&self.root.join("removed")))?;
        }
        self.ledger().map(|_ledger| drop(fs::remove_file(self.root.join("draft"))))
    }

    pub(super) fn folder_of(&self, name: &str) -> PathBuf {
        self.root.join("published").join(&blake3::hash(name.as_bytes()).to_hex()[..32])
    }

    pub(super) fn publications(&self) -> Vec<StoreEntry> {
        let entries = children(&self.root.join("published"))
            .into_iter()
            .filter_map(|folder| Entry::read(&folder));
        entries
            .map(|Entry { name, tokens, bytes }| StoreEntry {
                name,
                is_published: true,
                token_names: tokens,
                bytes,
            })
            .collect()
    }

    pub(super) fn published_bytes(&self) -> u64 {
        let folders =
            children(&self.root.join("published")).into_iter().chain([self.root.join(DRAFT)]);
        let counted =
            |folder: &Path| super::cache::blocks_in(folder).map(|(_, _, bytes)| bytes).sum();
        folders
            .map(|folder| {
                Entry::read(&folder).map_or_else(|| counted(&folder), |entry| entry.bytes)
            })
            .sum()
    }

    /// The checkpoint `name`, if it is published to the token called `token`.
    #[doc(hidden)]
    pub fn readable(&self, name: &str, token: &str) -> Option<Readable> {
        let folder = self.folder_of(name);
        let tokens = Entry::read(&folder)?.tokens;
        tokens.is_none_or(|names| names.iter().any(|it| it == token)).then_some(Readable(folder))
    }
}
