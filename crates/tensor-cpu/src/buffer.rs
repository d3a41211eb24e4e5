//! Tensor memory: counted against the budget, and pooled when large.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use parking_lot::Mutex;
use tensor_compute::{MemoryBudget, Reservation};
use tensor_ir::{Error, ErrorKind, Result};

use crate::mapping::{Mapper, Mapping};

/// From this size a buffer is a mapping of its own, which goes back to the system when freed.
const MAPPED: usize = 64 << 10;
/// From this size a buffer starts a cache line, so that no vector of it lies across two.
const ALIGNED: usize = 1 << 10;
const LINE: usize = 64;
/// What any session may keep of freed mappings. A fresh page costs a fault, far more than filling it.
const POOL_BYTES: usize = 72 << 20;
const POOL_MAPPINGS: usize = 512;

/// One session's source of buffers. Pooled memory never passes to another session.
pub struct Allocator {
    budget: MemoryBudget,
    pool: Arc<Mutex<Pool>>,
}

struct Pool {
    mapper: Mapper,
    /// Oldest first.
    freed: VecDeque<(Mapping, Reservation)>,
    freed_bytes: usize,
    /// What the pools of all sessions may hold together.
    spare: MemoryBudget,
    /// The bytes of the mappings in use, and the most that they have been.
    live: usize,
    peak: usize,
}

/// Bytes that are aligned for any element type.
pub struct Buffer {
    memory: Memory,
    len: usize,
    _counted: Reservation,
}

enum Memory {
    /// With the words before the first byte.
    Heap(Vec<u64>, usize),
    Mapped(Mapping, Weak<Mutex<Pool>>),
}

impl Allocator {
    pub fn new(budget: MemoryBudget, spare: MemoryBudget) -> Self {
        let pool = Pool {
            mapper: Mapper::default(),
            freed: VecDeque::new(),
            freed_bytes: 0,
            spare,
            live: 0,
            peak: 0,
        };
        Self { budget, pool: Arc::new(Mutex::new(pool)) }
    }

    /// A buffer of zeros, or if not `zeroed`, of whatever this session left in it.
    pub fn allocate(&self, bytes: u64, zeroed: bool) -> Result<Buffer> {
        let counted = self.budget.reserve(bytes)?;
        let refused = |why: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("out of memory: the system refused {bytes} bytes: {why}"),
            )
        };
        let len = isize::try_from(bytes).map_err(|e| refused(&e))? as usize;
        if len < MAPPED {
            let slack = if len < ALIGNED { 0 } else { LINE / 8 - 1 };
            let words = vec![0u64; len.div_ceil(8) + slack];
            let skip = words.as_ptr().align_offset(LINE).min(slack);
            return Ok(Buffer { memory: Memory::Heap(words, skip), len, _counted: counted });
        }
        let (mut map, reused) = self.pool.lock().take(len).map_err(|e| refused(&e))?;
        if reused && zeroed {
            map[..len].fill(0);
        }
        Ok(Buffer {
            memory: Memory::Mapped(map, Arc::downgrade(&self.pool)),
            len,
            _counted: counted,
        })
    }
}

impl Pool {
    /// The latest freed mapping that holds `len` bytes and wastes at most an eighth, or else a
    /// fresh one; and whether it was used before.
    fn take(&mut self, len: usize) -> std::io::Result<(Mapping, bool)> {
        let fitting =
            self.freed.iter().rposition(|(map, _)| (len..=len + len / 8).contains(&map.len()));
        let map = match fitting.and_then(|at| self.remove(at)) {
            Some(map) => map,
            None => self.mapper.map(len, self.live)?,
        };
        self.live += map.len();
        self.peak = self.peak.max(self.live);
        self.trim();
        Ok((map, fitting.is_some()))
    }

    fn give_back(&mut self, map: Mapping) {
        let len = map.len() as u64;
        self.live -= map.len();
        while len <= self.spare.limit()
            && self.spare.used() + len > self.spare.limit()
            && self.remove(0).is_some()
        {}
        if let Ok(counted) = self.spare.reserve(len) {
            self.freed_bytes += map.len();
            self.freed.push_back((map, counted));
        }
        self.trim();
    }

    /// Training frees and takes gigabytes at each step. A session may keep those, as long as that
    /// does not raise its peak and is no more than it has in use.
    fn trim(&mut self) {
        let allowed = POOL_BYTES.max(self.live.min(self.peak - self.live));
        while self.freed.len() > POOL_MAPPINGS || self.freed_bytes > allowed {
            self.remove(0);
        }
    }

    fn remove(&mut self, at: usize) -> Option<Mapping> {
        let (map, _) = self.freed.remove(at)?;
        self.freed_bytes -= map.len();
        Some(map)
    }
}

impl Buffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(words, skip) => &bytemuck::cast_slice(&words[*skip..])[..self.len],
            Memory::Mapped(map, _) => &map[..self.len],
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(words, skip) => {
                &mut bytemuck::cast_slice_mut(&mut words[*skip..])[..self.len]
            }
            Memory::Mapped(map, _) => &mut map[..self.len],
        }
    }

    #[inline]
    pub fn as_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Memory::Mapped(map, pool) =
            std::mem::replace(&mut self.memory, Memory::Heap(Vec::new(), 0))
            && let Some(pool) = pool.upgrade()
        {
            pool.lock().give_back(map);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pooled_buffer_is_reused_and_zeroed_on_request() {
        let budget = MemoryBudget::new(1 << 20);
        let allocator = Allocator::new(budget.clone(), MemoryBudget::new(1 << 20));
        allocator.allocate(1 << 20, false).unwrap().bytes_mut().fill(7);
        assert_eq!(budget.used(), 0);
        assert_eq!(allocator.allocate(1 << 20, false).unwrap().bytes()[5], 7);
        assert!(allocator.allocate(1 << 20, true).unwrap().bytes().iter().all(|byte| *byte == 0));
    }

    #[test]
    fn a_large_buffer_is_kept_only_while_the_session_holds_as_much() {
        let spare = MemoryBudget::new(1 << 30);
        let allocator = Allocator::new(MemoryBudget::new(1 << 30), spare.clone());
        let weights = allocator.allocate(200 << 20, false).unwrap();
        drop(allocator.allocate(100 << 20, false).unwrap());
        assert_eq!(spare.used(), 100 << 20);
        drop(weights);
        assert_eq!(spare.used(), 0);
    }
}
