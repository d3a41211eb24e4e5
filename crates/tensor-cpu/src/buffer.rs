//! Tensor memory: counted against the budget, and pooled when large.

use std::sync::Arc;

use bytemuck::Pod;
use memmap2::MmapMut;
use parking_lot::Mutex;
use tensor_compute::{MemoryBudget, Reservation};
use tensor_ir::{Error, ErrorKind, Result};

/// From this size a buffer is a mapping of its own, which goes back to the system when freed.
const MAPPED: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// What a session keeps of freed mappings. A fresh page costs a fault, far more than filling it.
const POOL_BYTES: usize = 72 << 20;
const POOL_MAPPINGS: usize = 64;

/// One session's source of buffers. Pooled memory never passes to another session.
pub struct Allocator {
    budget: MemoryBudget,
    /// Freed mappings, oldest first.
    pool: Arc<Mutex<Vec<MmapMut>>>,
}

/// Bytes that are aligned for any element type.
pub struct Buffer {
    memory: Memory,
    len: usize,
    _counted: Reservation,
}

enum Memory {
    Heap(Vec<u64>),
    Mapped(MmapMut, Arc<Mutex<Vec<MmapMut>>>),
}

impl Allocator {
    pub fn new(budget: MemoryBudget) -> Self {
        Self { budget, pool: Arc::default() }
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
            return Ok(Buffer {
                memory: Memory::Heap(vec![0; len.div_ceil(8)]),
                len,
                _counted: counted,
            });
        }
        let map = match self.reuse(len) {
            Some(mut map) if zeroed => {
                map[..len].fill(0);
                map
            }
            Some(map) => map,
            None => map_fresh(len).map_err(|e| refused(&e))?,
        };
        Ok(Buffer { memory: Memory::Mapped(map, self.pool.clone()), len, _counted: counted })
    }

    /// The latest freed mapping that holds `len` bytes and wastes at most an eighth.
    fn reuse(&self, len: usize) -> Option<MmapMut> {
        let mut pool = self.pool.lock();
        let at = pool.iter().rposition(|map| (len..=len + len / 8).contains(&map.len()))?;
        Some(pool.remove(at))
    }
}

fn map_fresh(len: usize) -> std::io::Result<MmapMut> {
    let map = MmapMut::map_anon(len)?;
    if len >= HUGE_PAGE {
        // Fewer faults and TLB misses, where the system allows it.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
    }
    Ok(map)
}

impl Buffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(words) => &bytemuck::cast_slice(words)[..self.len],
            Memory::Mapped(map, _) => &map[..self.len],
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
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
        let Memory::Mapped(map, pool) =
            std::mem::replace(&mut self.memory, Memory::Heap(Vec::new()))
        else {
            return;
        };
        if map.len() > POOL_BYTES {
            return;
        }
        let mut pool = pool.lock();
        pool.push(map);
        while pool.len() > POOL_MAPPINGS
            || pool.iter().map(|map| map.len()).sum::<usize>() > POOL_BYTES
        {
            pool.remove(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pooled_buffer_is_reused_and_zeroed_on_request() {
        let budget = MemoryBudget::new(1 << 20);
        let allocator = Allocator::new(budget.clone());
        allocator.allocate(1 << 20, false).unwrap().bytes_mut().fill(7);
        assert_eq!(budget.used(), 0);
        assert_eq!(allocator.allocate(1 << 20, false).unwrap().bytes()[5], 7);
        assert!(allocator.allocate(1 << 20, true).unwrap().bytes().iter().all(|byte| *byte == 0));
    }
}
