//! The memory that a device, a user or a session may hold.

mod room;
mod shared;

use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tensor_ir::{Error, ErrorKind, Result};

pub use self::room::Reclaim;
pub use self::shared::SharedReservation;

/// The least and the most overhead that an account has besides its limit; between them, an eighth
/// of the limit. With that, a tensor as large as the limit still has a queue to arrive by.
const ALLOWANCE: (u64, u64) = (8 << 20, 64 << 20);

/// The bytes that may be handed out. Clones share one count.
#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<[Arc<Account>]>);

/// Freed memory that a device keeps for reuse, in the part of its budget that nothing else needs.
#[doc(hidden)]
pub trait Cache: Debug + Send + Sync {
    /// Frees what it keeps past `bytes`. This must take nothing from a budget.
    fn shrink_to(&self, bytes: u64);
}

#[derive(Debug)]
struct Account {
    owner: &'static str,
    limit: u64,
    allowance: u64,
    /// By [`Kind`].
    taken: [AtomicU64; 3],
    cache: Option<Arc<dyn Cache>>,
    share: Option<room::Share>,
    holders: Mutex<Vec<Weak<dyn Reclaim>>>,
    weights: Mutex<Vec<shared::Holding>>,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Tensors and kernels' scratch space.
    Data,
    /// Bookkeeping, queues and padding. What passes the allowance shares the limit with the data.
    Overhead,
    /// Copies in the host's memory of a device that has its own.
    Host,
}

impl Account {
    fn new(owner: &'static str, limit: u64) -> Self {
        let allowance = (limit / 8).clamp(ALLOWANCE.0, ALLOWANCE.1);
        Self {
            owner,
            limit,
            allowance,
            taken: Default::default(),
            cache: None,
            share: None,
            holders: Mutex::default(),
            weights: Mutex::default(),
        }
    }

    #[inline]
    fn taken(&self, kind: Kind) -> u64 {
        self.taken[kind as usize].load(Relaxed)
    }

    /// The overhead that counts against the limit, were the budgets `gone` empty.
    #[inline]
    fn excess(&self, gone: &[&MemoryBudget]) -> u64 {
        self.taken_without(Kind::Overhead, gone).saturating_sub(self.allowance)
    }

    /// What counts against the limit, were the budgets `gone` empty.
    #[inline]
    fn used(&self, gone: &[&MemoryBudget]) -> u64 {
        self.taken_without(Kind::Data, gone).saturating_add(self.excess(gone))
    }

    /// The most that may be taken as `kind`, were the budgets `gone` empty.
    #[inline]
    fn most(&self, kind: Kind, gone: &[&MemoryBudget]) -> u64 {
        match kind {
            Kind::Data => self.limit_without(gone).saturating_sub(self.excess(gone)),
            Kind::Overhead => self.allowance.saturating_add(self.beside_data(gone)),
            Kind::Host => self.host_limit_without(gone),
        }
    }

    /// What the data leaves of the limit.
    fn beside_data(&self, gone: &[&MemoryBudget]) -> u64 {
        self.limit_without(gone).saturating_sub(self.taken_without(Kind::Data, gone))
    }

    #[inline]
    fn take(&self, kind: Kind, bytes: u64) -> Result<()> {
        let most = self.most(kind, &[]);
        let grown = |taken: u64| taken.checked_add(bytes).filter(|total| *total <= most);
        match self.taken[kind as usize].fetch_update(Relaxed, Relaxed, grown) {
            Ok(_) => {
                self.shrink_cache();
                Ok(())
            }
            Err(taken) => Err(self.refusal(kind, bytes, most.saturating_sub(taken))),
        }
    }

    #[inline]
    fn shrink_cache(&self) {
        if let Some(cache) = &self.cache {
            cache.shrink_to(self.limit.saturating_sub(self.used(&[])));
        }
    }

    #[cold]
    fn refusal(&self, kind: Kind, bytes: u64, free: u64) -> Error {
        let owner = self.owner;
        let limit = match kind {
            Kind::Host => self.host_limit_without(&[]),
            Kind::Data | Kind::Overhead => self.limit_without(&[]),
        };
        let beside = if matches!(kind, Kind::Data) { "" } else { " beside the tensors" };
        let [needed, free, limit] = [bytes, free, limit].map(ByteSize);
        let mut message = format!(
            "out of memory: {needed:.2} are needed{beside}, and {free:.2} of the {owner}'s {limit:.2} are free"
        );
        if let excess @ 1.. = self.excess(&[]) {
            message += &format!("; bookkeeping and queues take {:.2}", ByteSize(excess));
        }
        Error::new(ErrorKind::OutOfMemory, message)
    }
}

impl MemoryBudget {
    /// A device's budget of `limit` bytes.
    pub fn new(limit: u64) -> Self {
        Self::of("device", limit, &[])
    }

    /// A device's budget of `limit` bytes, which shrinks `cache` to what is left of them.
    #[doc(hidden)]
    pub fn with_cache(limit: u64, cache: Arc<dyn Cache>) -> Self {
        Self([Arc::new(Account { cache: Some(cache), ..Account::new("device", limit) })].into())
    }

    /// A budget of `limit` bytes for `owner`, whose bytes also count against each of `within`.
    #[doc(hidden)]
    pub fn of(owner: &'static str, limit: u64, within: &[&Self]) -> Self {
        let own = Arc::new(Account::new(owner, limit));
        Self([own].into_iter().chain(within.iter().flat_map(|it| it.0.iter().cloned())).collect())
    }

    /// The bytes that may be in use at once.
    pub fn limit(&self) -> u64 {
        self.0[0].limit
    }

    /// The bytes in use.
    pub fn used(&self) -> u64 {
        self.0[0].used(&[])
    }

    /// The overhead that can be added without standing in a tensor's way: what is left of the
    /// allowance, or of an eighth of the free memory.
    #[doc(hidden)]
    pub fn spare_overhead(&self) -> u64 {
        let spare = |it: &Arc<Account>| {
            it.allowance.max(it.beside_data(&[]) / 8).saturating_sub(it.taken(Kind::Overhead))
        };
        self.0.iter().map(spare).min().unwrap_or(0)
    }

    /// How far overhead that could not be refused has taken this budget, or one around it, past its
    /// limit and its allowance.
    #[doc(hidden)]
    pub fn overdraft(&self) -> u64 {
        let past = |it: &Arc<Account>| {
            it.taken(Kind::Overhead).saturating_sub(it.most(Kind::Overhead, &[]))
        };
        self.0.iter().map(past).max().unwrap_or(0)
    }

    /// Whether nothing else refers to it: no clone, no reservation and no budget within it.
    #[doc(hidden)]
    pub fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && Arc::strong_count(&self.0[0]) == 1
    }

    /// Takes `bytes` until the reservation is dropped, or fails with both sizes.
    #[inline]
    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        self.reserve_as(Kind::Data, bytes)
    }

    /// Takes `bytes` of the host's memory for a device that has its own, such as for a tensor on its
    /// way from a GPU. These have a count of their own, with the same limits.
    pub fn reserve_on_host(&self, bytes: u64) -> Result<Reservation> {
        self.reserve_as(Kind::Host, bytes)
    }

    /// An empty reservation for bookkeeping, queues or padding. The first few MiB of those come on
    /// top of the limit, and the rest share it with the tensors.
    #[doc(hidden)]
    pub fn overhead(&self) -> Reservation {
        Reservation { budget: self.clone(), kind: Kind::Overhead, bytes: 0 }
    }

    #[inline]
    fn reserve_as(&self, kind: Kind, bytes: u64) -> Result<Reservation> {
        take(&self.0, kind, bytes).or_else(|_| self.take_reclaiming(kind, bytes))?;
        Ok(Reservation { budget: self.clone(), kind, bytes })
    }
}

#[inline]
fn take(accounts: &[Arc<Account>], kind: Kind, bytes: u64) -> Result<()> {
    for (done, account) in accounts.iter().enumerate() {
        account.take(kind, bytes).inspect_err(|_| give_back(&accounts[..done], kind, bytes))?;
    }
    Ok(())
}

#[inline]
fn give_back(accounts: &[Arc<Account>], kind: Kind, bytes: u64) {
    for account in accounts {
        account.taken[kind as usize].fetch_sub(bytes, Relaxed);
    }
}

/// Bytes taken from a [`MemoryBudget`], and given back on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: MemoryBudget,
    kind: Kind,
    bytes: u64,
}

impl Reservation {
    /// How many bytes it has.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Takes `bytes` of these, or all that there are, into a reservation of their own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), kind: self.kind, bytes }
    }

    /// Adds `bytes`, or fails with both sizes. Like a new reservation, this may wait while memory
    /// is reclaimed.
    pub(crate) fn grow(&mut self, bytes: u64) -> Result<()> {
        self.bytes += std::mem::take(&mut self.budget.reserve_as(self.kind, bytes)?.bytes);
        Ok(())
    }

    /// Makes it `bytes`, or fails with both sizes and stays as it is. This never waits.
    #[doc(hidden)]
    pub fn try_resize(&mut self, bytes: u64) -> Result<()> {
        if bytes > self.bytes {
            take(&self.budget.0, self.kind, bytes - self.bytes)?;
            self.bytes = bytes;
        }
        self.resize(bytes);
        Ok(())
    }

    /// Makes it `bytes`, even past the limit. That is for memory which is in use already, and which
    /// the caller bounds by other means.
    #[doc(hidden)]
    pub fn resize(&mut self, bytes: u64) {
        if bytes < self.bytes {
            give_back(&self.budget.0, self.kind, self.bytes - bytes);
        } else if bytes > self.bytes {
            for account in self.budget.0.iter() {
                account.taken[self.kind as usize].fetch_add(bytes - self.bytes, Relaxed);
                account.shrink_cache();
            }
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        give_back(&self.budget.0, self.kind, self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn overhead_past_its_allowance_shares_the_limit_with_the_data() {
        let device = MemoryBudget::new(10 * MIB);
        let session = MemoryBudget::of("session", u64::MAX, &[&device]);
        let mut overhead = session.overhead();
        overhead.try_resize(8 * MIB).unwrap();
        let data = session.reserve(10 * MIB).unwrap();
        assert!(overhead.try_resize(8 * MIB + 1).is_err());
        drop(data);
        overhead.try_resize(12 * MIB).unwrap();
        assert_eq!(session.tightest(), (4 * MIB, 10 * MIB));
        let refusal = session.reserve(7 * MIB).unwrap_err().to_string();
        assert!(refusal.ends_with("are free; bookkeeping and queues take 4.00 MiB"), "{refusal}");
        drop(overhead);
        assert_eq!((device.used(), session.spare_overhead()), (0, 8 * MIB));
    }
}
