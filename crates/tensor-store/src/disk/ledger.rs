//! The count of a store's bytes, which every process that has it open keeps under one lock.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::Path;
use std::time::SystemTime;

use super::{WeightStore, cache, children};

pub const FILE: &str = "used";
pub const LIMIT_FILE: &str = "limit";

/// The right to change the store. The count is raised before a write and lowered after a removal,
/// so a process that is killed leaves it too high, and never too low.
pub struct Ledger {
    _lock: File,
    file: File,
    pub used: u64,
}

pub fn read(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).write(true).truncate(false).open(path)
}

impl Ledger {
    /// Every number has the same length, so this works on a full disk.
    pub fn set(&mut self, used: u64) -> io::Result<()> {
        self.used = used;
        self.file.rewind().and_then(|()| self.file.write_all(format!("{used:020}\n").as_bytes()))
    }
}

impl WeightStore {
    pub(super) fn ledger(&self) -> io::Result<Ledger> {
        let (lock, path) = (open(&self.root.join("lock"))?, self.root.join(FILE));
        lock.lock()?;
        Ok(Ledger { _lock: lock, file: open(&path)?, used: read(&path).unwrap_or(0) })
    }

    /// Counts what is on the disk, and lines the blocks up for eviction.
    pub(super) fn recount(&self, ledger: &mut Ledger) -> io::Result<()> {
        let folders = children(&self.root.join("cache"));
        let mut blocks: Vec<_> =
            folders.iter().flat_map(|folder| cache::blocks_in(folder)).collect();
        blocks.sort_by(|a, b| b.cmp(a));
        let cached: u64 = blocks.iter().map(|(_, _, bytes)| bytes).sum();
        *self.victims.lock() = blocks;
        ledger.set(cached + self.published_bytes())
    }

    /// Evicts blocks last used before `spare_since` until `bytes` more fit. Returns whether they do.
    pub(super) fn make_room(
        &self,
        ledger: &mut Ledger,
        bytes: u64,
        spare_since: SystemTime,
    ) -> io::Result<bool> {
        let mut recounted = false;
        while ledger.used.saturating_add(bytes) > self.limit {
            let oldest = self.victims.lock().pop();
            match oldest {
                None if recounted => return Ok(false),
                None => {
                    self.recount(ledger)?;
                    recounted = true;
                }
                Some(victim) if victim.0 >= spare_since => {
                    self.victims.lock().push(victim);
                    return Ok(false);
                }
                // A block that was used since it was lined up has lost its place.
                Some((used_at, path, size)) => {
                    if fs::metadata(&path)
                        .and_then(|it| it.modified())
                        .is_ok_and(|at| at == used_at)
                    {
                        fs::remove_file(&path)?;
                        ledger.set(ledger.used.saturating_sub(size))?;
                    }
                }
            }
        }
        Ok(true)
    }

    /// Notes the limit for other processes, and evicts what is past it: it may be lower than it was.
    #[doc(hidden)]
    pub fn serve(&self) -> tensor_ir::Result<()> {
        let trimmed = self.ledger().and_then(|mut ledger| {
            self.make_room(&mut ledger, 0, SystemTime::now())?;
            writeln!(open(&self.root.join(LIMIT_FILE))?, "{:020}", self.limit)
        });
        trimmed.map_err(|e| self.error(e))
    }
}
