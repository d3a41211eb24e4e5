//! Freed mappings, kept for reuse: a fresh page costs a fault, far more than filling it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use parking_lot::Mutex;
use tensor_compute::Cache;

use crate::mapping::{Mapper, Mapping, whole_pages};

/// What any session may keep of freed mappings.
const POOL_BYTES: usize = 72 << 20;
const POOL_MAPPINGS: usize = 4096;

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
        freed.bytes -= map.len();
        self.bytes.fetch_sub(map.len() as u64, Relaxed);
        Some(map)
    }

    #[cold]
    fn evict_to(&self, bytes: u64) {
        let mut sessions = self.sessions.lock();
        for _ in 0..sessions.len() {
            let mut freed = sessions[0].lock();
            while self.bytes() > bytes && self.remove(&mut freed, 0).is_some() {}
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

    /// The latest freed mapping that holds `len` bytes and wastes at most an eighth.
    pub fn take_freed(&mut self, len: usize) -> Option<Mapping> {
        let fitting = len..=whole_pages(len).max(len + len / 8);
        let mut freed = self.freed.as_ref()?.lock();
        let at = freed.mappings.iter().rposition(|map| fitting.contains(&map.len()))?;
        self.pools.remove(&mut freed, at)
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

    pub fn give_back(&mut self, map: Mapping) {
        self.live -= map.len();
        if let Some(freed) = &self.freed
            && let Some(others) = self.pools.limit.checked_sub(map.len() as u64)
        {
            self.pools.shrink_to(others);
            let mut freed = freed.lock();
            self.pools.bytes.fetch_add(map.len() as u64, Relaxed);
            freed.bytes += map.len();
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
            self.pools.remove(&mut freed, 0);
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
