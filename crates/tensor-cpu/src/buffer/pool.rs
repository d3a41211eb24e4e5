//! Freed mappings, kept for reuse: a fresh page costs a fault, far more than filling it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use parking_lot::Mutex;
use tensor_compute::Cache;

use crate::mapping::{Mapper, Mapping, adjoins, join, split, whole_pages};

/// What any session may keep of freed mappings.
const POOL_BYTES: usize = 72 << 20;
const POOL_MAPPINGS: usize = 4096;
/// From this size on, freed mappings are cut and joined. A network's layers then share their pages,
/// though each has a size of its own.
const LARGE: usize = 1 << 20;

/// What all sessions of a device keep. It makes way when the device needs the room.
pub struct Pools {
    limit: u64,
    bytes: AtomicU64,
    /// The next to make way is first.
    sessions: Mutex<VecDeque<Arc<Mutex<Freed>>>>,
}

#[derive(Default)]
struct Freed {
    /// Oldest first.
    mappings: VecDeque<Mapping>,
    bytes: usize,
}

/// One session's source of mappings.
pub struct Pool {
    mapper: Mapper,
    pools: Arc<Pools>,
    /// None once the session has ended.
    freed: Option<Arc<Mutex<Freed>>>,
    /// The bytes of the mappings in use, and the most that they have been.
    live: usize,
    peak: usize,
}

impl Pools {
    /// Pools that hold at most `limit` bytes together.
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, bytes: AtomicU64::new(0), sessions: Mutex::default() })
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    fn remove(&self, freed: &mut Freed, at: usize) -> Option<Mapping> {
        let map = freed.mappings.remove(at)?;
        self.count_taken(freed, map.len());
        Some(map)
    }

    fn count_taken(&self, freed: &mut Freed, len: usize) {
        freed.bytes -= len;
        self.bytes.fetch_sub(len as u64, Relaxed);
    }

    /// Frees the oldest mapping. One that was joined of many gives up only about `excess` bytes.
    fn release_oldest(&self, freed: &mut Freed, excess: usize) {
        let len = whole_pages(excess).max(LARGE);
        let oldest = freed.mappings.front_mut().filter(|it| it.len() >= len + LARGE);
        match oldest.and_then(|oldest| split(oldest, len)) {
            Some(part) => self.count_taken(freed, part.len()),
            None => drop(self.remove(freed, 0)),
        }
    }

    #[cold]
    fn evict_to(&self, bytes: u64) {
        let mut sessions = self.sessions.lock();
        for _ in 0..sessions.len() {
            let mut freed = sessions[0].lock();
            while let excess @ 1.. = self.bytes().saturating_sub(bytes)
                && !freed.mappings.is_empty()
            {
                self.release_oldest(&mut freed, excess as usize);
            }
            drop(freed);
            sessions.rotate_left(1);
            if self.bytes() <= bytes {
                return;
            }
        }
    }
}

impl Cache for Pools {
    #[inline]
    fn shrink_to(&self, bytes: u64) {
        if self.bytes() > bytes {
            self.evict_to(bytes);
        }
    }
}

impl fmt::Debug for Pools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pools").field(&self.bytes()).finish()
    }
}

impl Pool {
    pub fn new(pools: &Arc<Pools>) -> Self {
        let freed = Arc::<Mutex<Freed>>::default();
        pools.sessions.lock().push_back(freed.clone());
        Self {
            mapper: Mapper::default(),
            pools: pools.clone(),
            freed: Some(freed),
            live: 0,
            peak: 0,
        }
    }

    /// The bytes that may be resident, apart from the freed mappings.
    #[inline]
    pub fn in_use(&self) -> usize {
        self.live + self.mapper.resident()
    }

    /// The latest freed mapping that holds `len` bytes and wastes at most an eighth, or else a part of
    /// the smallest that is larger.
    pub fn take_freed(&mut self, len: usize) -> Option<Mapping> {
        let fitting = len..=whole_pages(len).max(len + len / 8);
        let mut freed = self.freed.as_ref()?.lock();
        if let Some(at) = freed.mappings.iter().rposition(|map| fitting.contains(&map.len())) {
            return self.pools.remove(&mut freed, at);
        }
        let larger = freed.mappings.iter_mut().filter(|map| len >= LARGE && map.len() > len);
        let part = split(larger.min_by_key(|map| map.len())?, whole_pages(len))?;
        self.pools.count_taken(&mut freed, part.len());
        Some(part)
    }

    /// What [`take_freed`](Self::take_freed) gave for `len`, or else fresh zeros.
    pub fn reuse_or_map(&mut self, freed: Option<Mapping>, len: usize) -> io::Result<Mapping> {
        let map = match freed {
            Some(map) => map,
            None => self.mapper.map(whole_pages(len), self.live)?,
        };
        self.live += map.len();
        self.peak = self.peak.max(self.live);
        self.trim();
        Ok(map)
    }

    pub fn give_back(&mut self, mut map: Mapping) {
        self.live -= map.len();
        if let Some(freed) = &self.freed
            && let Some(others) = self.pools.limit.checked_sub(map.len() as u64)
        {
            self.pools.shrink_to(others);
            let mut freed = freed.lock();
            self.pools.bytes.fetch_add(map.len() as u64, Relaxed);
            freed.bytes += map.len();
            while map.len() >= LARGE
                && let Some(at) = freed.mappings.iter().rposition(|other| adjoins(other, &map))
                && let Some(other) = freed.mappings.remove(at)
            {
                map = join(map, other);
            }
            freed.mappings.push_back(map);
        }
        self.trim();
    }

    /// Training frees and takes gigabytes at each step. A session may keep those, as long as that
    /// does not raise its peak and is no more than it has in use.
    fn trim(&mut self) {
        let Some(freed) = &self.freed else { return };
        let mut freed = freed.lock();
        let allowed = POOL_BYTES.max(self.live.min(self.peak - self.live));
        while freed.mappings.len() > POOL_MAPPINGS || freed.bytes > allowed {
            let excess = freed.bytes.saturating_sub(allowed);
            self.pools.release_oldest(&mut freed, excess);
        }
    }

    /// Frees what it keeps, and keeps nothing from here on.
    pub fn close(&mut self) {
        self.mapper = Mapper::default();
        let Some(freed) = self.freed.take() else { return };
        let mut own = freed.lock();
        while self.pools.remove(&mut own, 0).is_some() {}
        drop(own);
        self.pools.sessions.lock().retain(|it| !Arc::ptr_eq(it, &freed));
    }
}
