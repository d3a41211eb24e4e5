//! The buffers that a session has freed. cubecl tells only later whether it could make a buffer, so
//! each new one costs a wait for its thread. A repeated step takes them from here.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::server::Handle;
use parking_lot::Mutex;
use tensor_compute::{MemoryBudget, Reservation};

use crate::gpu::Gpu;

/// Every API binds a buffer at a multiple of this many bytes.
pub const ALIGNMENT: u64 = 256;
/// cubecl searches all its small buffers for each new one. So those of up to this many bytes are cut
/// from slabs, and stay with their session.
pub const TINY: u64 = 4 << 10;
pub const SLAB: u64 = 256 << 10;
/// Past a slab of each size, the tiny buffers that a session has freed count against its budget.
const UNCOUNTED: u64 = TINY / ALIGNMENT * SLAB;

/// The freed buffers of all sessions, but for the tiny ones. Any session may give them all up.
pub struct Spares {
    limit: u64,
    /// Their bytes, and the buffers.
    kept: Mutex<(u64, ByPoolAndSize)>,
}

type ByPoolAndSize = HashMap<(u64, u64), Vec<Handle>>;

impl Spares {
    pub fn new(limit: u64) -> Self {
        Self { limit, kept: Mutex::default() }
    }

    pub fn clear(&self) {
        *self.kept.lock() = Default::default();
    }
}

/// A buffer returns only to the session that freed it, whose commands keep their order. Another's
/// could overtake a write that is held back.
pub struct Pool {
    gpu: Arc<Gpu>,
    number: u64,
    tiny: RefCell<Tiny>,
}

struct Tiny {
    by_size: HashMap<u64, Vec<Handle>>,
    bytes: u64,
    counted: Reservation,
}

impl Tiny {
    fn set_bytes(&mut self, bytes: u64) {
        if self.bytes.max(bytes) > UNCOUNTED {
            self.counted.resize(bytes.saturating_sub(UNCOUNTED));
        }
        self.bytes = bytes;
    }
}

impl Pool {
    pub fn new(gpu: Arc<Gpu>, budget: &MemoryBudget) -> Rc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let tiny = Tiny { by_size: HashMap::new(), bytes: 0, counted: budget.overhead() };
        Rc::new(Self { gpu, number: MADE.fetch_add(1, Ordering::Relaxed), tiny: tiny.into() })
    }

    pub fn take(&self, size: u64) -> Option<Handle> {
        if size <= TINY {
            let tiny = &mut *self.tiny.borrow_mut();
            let buffer = tiny.by_size.get_mut(&size)?.pop()?;
            tiny.set_bytes(tiny.bytes - size);
            return Some(buffer);
        }
        let (bytes, buffers) = &mut *self.gpu.spares.kept.lock();
        buffers.get_mut(&(self.number, size))?.pop().inspect(|_| *bytes -= size)
    }

    /// Keeps `buffer`. If the device has no room for that, all that it keeps make way.
    pub fn put(&self, buffer: Handle) {
        let size = buffer.size_in_used();
        let spares = &self.gpu.spares;
        if size <= TINY {
            let tiny = &mut *self.tiny.borrow_mut();
            tiny.by_size.entry(size).or_default().push(buffer);
            tiny.set_bytes(tiny.bytes + size);
        } else if size <= spares.limit {
            let (bytes, buffers) = &mut *spares.kept.lock();
            if *bytes + size > spares.limit {
                buffers.clear();
                *bytes = 0;
            }
            buffers.entry((self.number, size)).or_default().push(buffer);
            *bytes += size;
        }
    }

    /// Keeps the pieces of `size` of a slab.
    pub fn put_slab(&self, slab: &Handle, size: u64) {
        for start in (0..SLAB / size).map(|index| index * size) {
            self.put(slab.clone().offset_start(start).offset_end(SLAB - start - size));
        }
    }
}

impl Drop for Pool {
    /// The session and all its tensors are gone, so the driver gets their memory back.
    fn drop(&mut self) {
        self.tiny.get_mut().by_size.clear();
        {
            let (bytes, buffers) = &mut *self.gpu.spares.kept.lock();
            for ((_, size), own) in buffers.extract_if(|(number, _), _| *number == self.number) {
                *bytes -= size * own.len() as u64;
            }
        }
        if !std::thread::panicking() {
            let _ = self.gpu.runtime.submit(|client| client.memory_cleanup());
        }
    }
}
