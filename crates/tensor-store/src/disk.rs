//! The weights that a server keeps on disk.

mod cache;
mod ledger;
mod publish;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use parking_lot::Mutex;
pub use publish::{Publication, Readable};
use tensor_ir::{Error, Result};
use tensor_platform::files::file_error;
use tensor_platform::secret_file::load_or_create;
use tensor_protocol::Block;

const FORMAT: &str = "teletensor store, format 1\n";

/// Weights on a server's disk: those that clients have sent, which are evicted for newer ones, and
/// the checkpoints that the operator has published. Several processes may have one store open.
#[derive(Clone, Debug)]
pub struct WeightStore {
    root: Arc<Path>,
    limit: u64,
    /// The blocks that are next to go, the least recently used last.
    victims: Arc<Mutex<Vec<(SystemTime, PathBuf, u64)>>>,
}

/// A published checkpoint, or all that one token's clients have sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreEntry {
    /// The name by which it is loaded and removed.
    pub name: String,
    /// Whether the operator has published it.
    pub is_published: bool,
    /// The names of the tokens that it is published to; none for every client.
    pub token_names: Option<Vec<String>>,
    /// The bytes that it takes.
    pub bytes: u64,
}

impl WeightStore {
    /// The bytes that `teletensor serve` lets its store take, unless it is told another number.
    pub const DEFAULT_LIMIT: u64 = 64 << 30;

    /// Opens the store in `folder`, or makes one there if that is missing or empty. It takes at
    /// most `limit` bytes.
    pub fn open(folder: impl AsRef<Path>, limit: u64) -> Result<Self> {
        let store = Self { root: folder.as_ref().into(), limit, victims: Arc::default() };
        let (root, marker) = (&store.root, store.root.join("format"));
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(root).map_err(|e| store.error(e))?;
        let is_foreign = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            !name.starts_with('.') && name != "lost+found"
        };
        if children(root).iter().any(is_foreign) && !marker.exists() {
            return Err(store.error("it is neither empty nor a weight store; give another folder"));
        } else if load_or_create(&marker, || Ok(FORMAT.into()))? != FORMAT {
            return Err(
                store.error("it is a store of another format; upgrade, or give another folder")
            );
        }
        store
            .remove_drafts()
            .and_then(|()| store.recount(&mut store.ledger()?))
            .map_err(|e| store.error(e))?;
        Ok(store)
    }

    /// The limit of the server that was last started on the store in `folder`, if one was.
    #[doc(hidden)]
    pub fn last_limit(folder: impl AsRef<Path>) -> Option<u64> {
        ledger::read(&folder.as_ref().join(ledger::LIMIT_FILE))
    }

    /// The bytes that it may take.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The bytes that it takes.
    pub fn used(&self) -> u64 {
        ledger::read(&self.root.join(ledger::FILE)).unwrap_or(0)
    }

    /// What it holds, by name. What a token's clients have sent is named `cache/` and the token.
    pub fn list(&self) -> Vec<StoreEntry> {
        let cached = children(&self.root.join("cache")).into_iter().map(|folder| StoreEntry {
            name: format!("cache/{}", folder.file_name().unwrap_or_default().to_string_lossy()),
            is_published: false,
            token_names: None,
            bytes: cache::blocks_in(&folder).map(|(_, _, bytes)| bytes).sum(),
        });
        let mut all: Vec<_> =
            self.publications().into_iter().chain(cached.filter(|it| it.bytes > 0)).collect();
        all.sort_by(|a, b| (!a.is_published, &a.name).cmp(&(!b.is_published, &b.name)));
        all
    }

    /// Removes an entry of the [`list`](Self::list). Sessions keep the weights that they have loaded.
    pub fn remove(&self, name: &str) -> Result<()> {
        let entry = self.list().into_iter().find(|entry| entry.name == name);
        let folder = match entry {
            Some(StoreEntry { is_published: true, .. }) => self.folder_of(name),
            Some(_) => self.root.join(name),
            None => {
                return Err(Error::invalid(format!(
                    "the store has no {name:?}; `teletensor store list` shows what it has"
                )));
            }
        };
        let remove = || {
            let (_lock, mut ledger) = (self.lock_publishing()?, self.ledger()?);
            self.replace(&folder, None)?;
            self.recount(&mut ledger)
        };
        remove().map_err(|e| self.error(e))
    }

    /// Removes `folder`, which is first moved out of sight as a whole, and gives `new` its place.
    fn replace(&self, folder: &Path, new: Option<&Path>) -> io::Result<()> {
        let doomed = self.root.join("removed");
        remove_folder(&doomed)?;
        if folder.exists() {
            fs::rename(folder, &doomed)?;
        }
        new.map_or(Ok(()), |new| fs::rename(new, folder)).and_then(|()| remove_folder(&doomed))
    }

    fn error(&self, what: impl std::fmt::Display) -> Error {
        file_error(&self.root, what)
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder)
        .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })
}

fn children(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// What a file of `len` bytes takes on a disk.
fn on_disk(len: u64) -> u64 {
    len.next_multiple_of(4096)
}

fn block_path(folder: &Path, block: &Block) -> PathBuf {
    folder.join(&*blake3::Hash::from(block.hash).to_hex())
}

/// The bytes of `block`, if `folder` has them unharmed.
fn verified(folder: &Path, block: &Block) -> Option<Vec<u8>> {
    use io::Read;

    let mut bytes = Vec::with_capacity(block.len as usize + 1);
    let file = fs::File::open(block_path(folder, block)).ok()?;
    file.take(u64::from(block.len) + 1).read_to_end(&mut bytes).ok()?;
    (Block::of(&bytes) == *block).then_some(bytes)
}
