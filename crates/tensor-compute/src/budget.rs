//! The memory that a device's sessions share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensor_ir::{Error, ErrorKind, Result};

/// The bytes that a device may hand out. Clones share one count.
#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<Account>);

#[derive(Debug)]
struct Account {
    limit: u64,
    used: AtomicU64,
}

impl MemoryBudget {
    /// A budget of `limit` bytes.
    pub fn new(limit: u64) -> Self {
        Self(Arc::new(Account { limit, used: AtomicU64::new(0) }))
    }

    /// The bytes that may be in use at once.
    pub fn limit(&self) -> u64 {
        self.0.limit
    }

    /// The bytes in use.
    pub fn used(&self) -> u64 {
        self.0.used.load(Relaxed)
    }

    /// Takes `bytes` until the reservation is dropped, or fails with both sizes.
    #[inline]
    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let limit = self.0.limit;
        let grown = |used: u64| used.checked_add(bytes).filter(|total| *total <= limit);
        match self.0.used.fetch_update(Relaxed, Relaxed, grown) {
            Ok(_) => Ok(Reservation { budget: self.clone(), bytes }),
            Err(used) => Err(Error::new(
                ErrorKind::OutOfMemory,
                format!(
                    "out of memory: {bytes} bytes are needed, and {} of the device's {limit} are free",
                    limit - used
                ),
            )),
        }
    }
}

/// Bytes taken from a [`MemoryBudget`], and given back on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: MemoryBudget,
    bytes: u64,
}

impl Reservation {
    /// Takes `bytes` of these, or all that there are, into a reservation of their own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes }
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        self.budget.0.used.fetch_sub(self.bytes, Relaxed);
    }
}
