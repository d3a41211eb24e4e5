//! Tensor memory. It comes from the system and never from the heap, so that what is counted against
//! the budget is what the process holds.

mod packings;
mod pool;
mod slab;

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use bytemuck::Pod;
pub use packings::{Kept, Lookup, PackingKey, Packings};
use parking_lot::Mutex;
pub use pool::Pools;
use tensor_compute::{Cache, MemoryBudget, Reservation, SharedReservation};
use tensor_ir::{Error, ErrorKind, Result};

use self::pool::Pool;
use self::slab::{Slabs, Slot};
use crate::mapping::Mapping;

/// The count of a session's padding moves in steps of this, so that few buffers change it.
const PADDING_STEP: u64 = 32 << 10;

/// One session's source of buffers. Freed memory never passes to another session.
pub struct Allocator {
    budget: MemoryBudget,
    arena: Arc<Mutex<Arena>>,
}

/// A session's memory. Buffers that outlive their session keep it.
struct Arena {
    pool: Pool,
    slabs: Slabs,
    /// The bytes of the buffers.
    data: usize,
    /// Counts the other bytes that are mapped for them: free slots, and the ends of pages.
    padding: Reservation,
}

/// Bytes that are aligned for any element type, and from 1 KiB on for a cache line.
pub struct Buffer {
    memory: Memory,
    len: usize,
    /// None once it is shared.
    counted: Mutex<Option<Reservation>>,
    /// What kernels have made of the bytes as they are now.
    packings: OnceLock<Arc<packings::Entries>>,
}

/// What a device keeps in the part of its budget that nothing needs. Freed buffers make way first.
#[derive(Debug)]
pub struct Spare(pub Arc<Packings>, pub Arc<Pools>);

impl Cache for Spare {
    #[inline]
    fn shrink_to(&self, bytes: u64) {
        self.0.shrink_to(bytes);
        self.1.shrink_to(bytes.saturating_sub(self.0.bytes()));
    }
}

enum Memory {
    Slot(Slot, Arc<Mutex<Arena>>),
    Mapped(Mapping, Arc<Mutex<Arena>>),
    Shared(Box<Holding>),
    Freed,
}

/// A weight that sessions share, and none may change.
pub struct SharedBuffer {
    buffer: Arc<Buffer>,
    counted: SharedReservation,
}

/// One session's hold on a [`SharedBuffer`].
struct Holding {
    shared: Arc<SharedBuffer>,
    _counted: Arc<Reservation>,
    /// The buffer that this is in. With a weak handle to it, that is never exclusive.
    _pin: Weak<Buffer>,
}

impl Allocator {
    pub fn new(budget: MemoryBudget, pools: &Arc<Pools>) -> Self {
        let arena = Arena {
            pool: Pool::new(pools),
            slabs: Slabs::default(),
            data: 0,
            padding: budget.overhead(),
        };
        Self { budget, arena: Arc::new(Mutex::new(arena)) }
    }

    /// A buffer of zeros, or if not `zeroed`, of whatever this session left in it.
    pub fn allocate(&self, bytes: u64, zeroed: bool) -> Result<Buffer> {
        let refused = |why: &dyn std::fmt::Display| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("out of memory: the system refused {bytes} bytes: {why}"),
            )
        };
        // The system refuses this much, where the budget does not.
        let len = bytes.min(isize::MAX as u64) as usize;
        // The arena is never locked during a reservation, which may wait for another session to end.
        if Slabs::holds(len) {
            let slot = self.arena.lock().take_slot(len).map_err(|e| refused(&e))?;
            let memory = Memory::Slot(slot, self.arena.clone());
            let mut buffer = Buffer::new(memory, len, None);
            // Its slot has stopped counting as padding, so a full budget gives a freed one out again.
            *buffer.counted.get_mut() = Some(self.reserve(bytes)?);
            buffer.bytes_mut().fill(0);
            return Ok(buffer);
        }
        // Taken first, since the budget may empty the pool to make room.
        let freed = self.arena.lock().pool.take_freed(len);
        let counted = self.reserve(bytes)?;
        let is_dirty = freed.is_some();
        let mut map = self.arena.lock().take_mapping(freed, len).map_err(|e| refused(&e))?;
        if is_dirty && zeroed {
            map[..len].fill(0);
        }
        let memory = Memory::Mapped(map, self.arena.clone());
        Ok(Buffer::new(memory, len, Some(counted)))
    }

    #[inline]
    fn reserve(&self, bytes: u64) -> Result<Reservation> {
        self.budget.reserve(bytes).or_else(|_| {
            self.arena.lock().count_padding_exactly();
            self.budget.reserve(bytes)
        })
    }

    /// Counts `bytes` that the session keeps on the heap.
    pub fn count_overhead(&self, bytes: u64) -> Reservation {
        let mut counted = self.budget.overhead();
        counted.resize(bytes);
        counted
    }

    /// This session's handle to a buffer that another has shared, if its budget has room for that.
    pub fn adopt(&self, shared: Arc<SharedBuffer>) -> Option<Arc<Buffer>> {
        let counted = shared.counted.hold(&self.budget).ok()?;
        Some(shared.held(counted))
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        let arena = &mut *self.arena.lock();
        arena.pool.close();
        arena.slabs.close(&mut arena.pool);
        arena.count_padding_exactly();
    }
}

impl Arena {
    #[inline]
    fn padding_bytes(&self) -> u64 {
        (self.pool.in_use() - self.data) as u64
    }

    #[inline]
    fn count_padding(&mut self) {
        let bytes = self.padding_bytes();
        if !(bytes..=bytes + 2 * PADDING_STEP).contains(&self.padding.bytes()) {
            self.padding.resize(bytes + PADDING_STEP);
        }
    }

    #[inline]
    fn count_freed(&mut self, len: usize) {
        self.data -= len;
        self.count_padding();
    }

    fn count_padding_exactly(&mut self) {
        self.padding.resize(self.padding_bytes());
    }

    #[inline]
    fn take_slot(&mut self, len: usize) -> io::Result<Slot> {
        let slot = self.slabs.take(len, &mut self.pool)?;
        self.data += len;
        self.count_padding();
        Ok(slot)
    }

    fn take_mapping(&mut self, freed: Option<Mapping>, len: usize) -> io::Result<Mapping> {
        let map = self.pool.reuse_or_map(freed, len)?;
        self.data += len;
        self.count_padding();
        Ok(map)
    }
}

impl SharedBuffer {
    /// Shares `buffer`, and gives the handle that its session holds in its place.
    pub fn new(buffer: Arc<Buffer>) -> Option<(Arc<Self>, Arc<Buffer>)> {
        let (counted, own) = buffer.counted.lock().take()?.share();
        let shared = Arc::new(Self { buffer, counted });
        Some((shared.clone(), shared.held(own)))
    }

    fn held(self: Arc<Self>, counted: Arc<Reservation>) -> Arc<Buffer> {
        let len = self.buffer.len;
        Arc::new_cyclic(|pin| {
            let holding = Holding { shared: self, _counted: counted, _pin: pin.clone() };
            Buffer::new(Memory::Shared(Box::new(holding)), len, None)
        })
    }
}

impl Buffer {
    #[inline]
    fn new(memory: Memory, len: usize, counted: Option<Reservation>) -> Self {
        Self { memory, len, counted: Mutex::new(counted), packings: OnceLock::new() }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let memory = match &self.memory {
            Memory::Shared(holding) => &holding.shared.buffer.memory,
            own => own,
        };
        match memory {
            Memory::Slot(slot, _) => &slot[..self.len],
            Memory::Mapped(map, _) => &map[..self.len],
            Memory::Shared(_) | Memory::Freed => unreachable!("a buffer is shared only once"),
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.packings.take();
        match &mut self.memory {
            Memory::Slot(slot, _) => &mut slot[..self.len],
            Memory::Mapped(map, _) => &mut map[..self.len],
            Memory::Shared(_) | Memory::Freed => unreachable!("a shared buffer is never exclusive"),
        }
    }

    #[inline]
    pub fn as_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.memory, Memory::Freed) {
            Memory::Slot(slot, arena) => {
                let arena = &mut *arena.lock();
                arena.slabs.give_back(slot, &mut arena.pool);
                arena.count_freed(self.len);
            }
            Memory::Mapped(map, arena) => {
                let arena = &mut *arena.lock();
                arena.pool.give_back(map);
                arena.count_freed(self.len);
            }
            Memory::Shared(_) | Memory::Freed => {}
        }
    }
}

#[cfg(test)]
mod tests;
