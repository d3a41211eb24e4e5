//! The memory that a device, a user or a session may hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensor_ir::{Error, ErrorKind, Result};

/// The bytes that may be handed out. Clones share one count.
#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<[Arc<Account>]>);

#[derive(Debug)]
struct Account {
    owner: &'static str,
    limit: u64,
    /// By [`Place`].
    used: [AtomicU64; 2],
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Device,
    Host,
}

impl Account {
    #[inline]
    fn take(&self, place: Place, bytes: u64) -> Result<()> {
        let Self { owner, limit, used } = self;
        let grown = |used: u64| used.checked_add(bytes).filter(|total| total <= limit);
        used[place as usize].fetch_update(Relaxed, Relaxed, grown).map(drop).map_err(|used| {
            let (free, beside) = (limit - used, ["", " beside the tensors"][place as usize]);
            let message = format!("out of memory: {bytes} bytes are needed{beside}, and {free} of the {owner}'s {limit} are free");
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }
}

impl MemoryBudget {
    /// A device's budget of `limit` bytes.
    pub fn new(limit: u64) -> Self {
        Self::of("device", limit, &[])
    }

    /// A budget of `limit` bytes for `owner`, whose bytes also count against each of `within`.
    #[doc(hidden)]
    pub fn of(owner: &'static str, limit: u64, within: &[&Self]) -> Self {
        let own = Arc::new(Account { owner, limit, used: Default::default() });
        Self([own].into_iter().chain(within.iter().flat_map(|it| it.0.iter().cloned())).collect())
    }

    /// The bytes that may be in use at once.
    pub fn limit(&self) -> u64 {
        self.0[0].limit
    }

    /// The bytes in use.
    pub fn used(&self) -> u64 {
        self.0[0].used[Place::Device as usize].load(Relaxed)
    }

    /// The bytes in use and the limit, of this budget or one around it, whichever has the least left.
    #[doc(hidden)]
    pub fn tightest(&self) -> (u64, u64) {
        let accounts =
            self.0.iter().rev().map(|it| (it.used[Place::Device as usize].load(Relaxed), it.limit));
        accounts.min_by_key(|(used, limit)| limit - used).unwrap_or_default()
    }

    /// Whether nothing else refers to it: no clone, no reservation and no budget within it.
    #[doc(hidden)]
    pub fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && Arc::strong_count(&self.0[0]) == 1
    }

    /// Takes `bytes` until the reservation is dropped, or fails with both sizes.
    #[inline]
    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        self.take(Place::Device, bytes)
    }

    /// Takes `bytes` of the host's memory for what is no tensor, such as a copy of one on its way
    /// from a GPU. These have a count of their own, with the same limits.
    pub fn reserve_on_host(&self, bytes: u64) -> Result<Reservation> {
        self.take(Place::Host, bytes)
    }

    #[inline]
    fn take(&self, place: Place, bytes: u64) -> Result<Reservation> {
        for (taken, account) in self.0.iter().enumerate() {
            account
                .take(place, bytes)
                .inspect_err(|_| give_back(&self.0[..taken], place, bytes))?;
        }
        Ok(Reservation { budget: self.clone(), place, bytes })
    }
}

#[inline]
fn give_back(accounts: &[Arc<Account>], place: Place, bytes: u64) {
    accounts.iter().for_each(|account| _ = account.used[place as usize].fetch_sub(bytes, Relaxed));
}

/// Bytes taken from a [`MemoryBudget`], and given back on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: MemoryBudget,
    place: Place,
    bytes: u64,
}

impl Reservation {
    /// Takes `bytes` of these, or all that there are, into a reservation of their own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), place: self.place, bytes }
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        give_back(&self.budget.0, self.place, self.bytes);
    }
}
