//! The blocks that clients have sent, apart for each token. A file's time says when it was last used.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tensor_protocol::Block;

use super::{WeightStore, block_path, children, on_disk, verified};

/// What is freed when the disk is full.
const HEADROOM: u64 = 64 << 20;

/// When each block in `folder` was last used, where it is, and what it takes.
pub fn blocks_in(folder: &Path) -> impl Iterator<Item = (SystemTime, PathBuf, u64)> + use<> {
    children(folder).into_iter().filter_map(|path| {
        let facts = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        Some((facts.modified().ok()?, path, on_disk(facts.len())))
    })
}

impl WeightStore {
    fn cache_of(&self, namespace: &str) -> PathBuf {
        self.root.join("cache").join(namespace)
    }

    /// Whether there is a file of the block's name and length. This counts as a use.
    #[doc(hidden)]
    pub fn holds(&self, namespace: &str, block: &Block) -> bool {
        let touch = || {
            let file =
                File::options().write(true).open(block_path(&self.cache_of(namespace), block))?;
            file.set_modified(SystemTime::now()).and_then(|()| file.metadata())
        };
        touch().is_ok_and(|facts| facts.len() == u64::from(block.len))
    }

    /// The block's bytes, if they are there and have its hash.
    #[doc(hidden)]
    pub fn get(&self, namespace: &str, block: &Block) -> Option<Vec<u8>> {
        self.holds(namespace, block).then(|| verified(&self.cache_of(namespace), block))?
    }

    /// Stores `bytes`, which are `block`, in place of any file of its name; unless that would evict
    /// a block that was used since `spare_since`.
    #[doc(hidden)]
    pub fn keep(
        &self,
        namespace: &str,
        block: &Block,
        bytes: &[u8],
        spare_since: SystemTime,
    ) -> io::Result<()> {
        let (folder, draft, size) =
            (self.cache_of(namespace), self.root.join("draft"), on_disk(bytes.len() as u64));
        let (path, mut ledger) = (block_path(&folder, block), self.ledger()?);
        if let Ok(damaged) = fs::metadata(&path) {
            // It was counted as it is now, or as it was written.
            fs::remove_file(&path)?;
            ledger.set(ledger.used.saturating_sub(size.min(on_disk(damaged.len()))))?;
        }
        if !self.make_room(&mut ledger, size, spare_since)? {
            return Ok(());
        }
        ledger.set(ledger.used + size)?;
        // There is no sync: a block that a power cut has harmed fails its hash, and is sent again.
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(bytes).and_then(|()| file.set_modified(SystemTime::now()))?;
            fs::create_dir_all(&folder).and_then(|()| fs::rename(&draft, &path))
        };
        write().inspect_err(|cause| {
            let _ = fs::remove_file(&draft);
            let _ = ledger.set(ledger.used - size);
            // Older blocks are evicted on a full disk as they are at the limit.
            if matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                let room = (self.limit - ledger.used).saturating_add(HEADROOM);
                let _ = self.make_room(&mut ledger, room, spare_since);
            }
        })
    }
}
