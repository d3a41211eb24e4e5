//! The count of a weight that several sessions of one token hold.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tensor_ir::Result;

use super::{Account, MemoryBudget, Reservation};

/// About what it takes to list a weight for other sessions.
const LISTING: u64 = 1024;

/// Bytes that count once for the token and the device, and for each session that holds them.
#[derive(Debug)]
pub struct SharedReservation {
    common: Reservation,
    holders: Arc<Holders>,
    _listing: Reservation,
}

type Holders = Mutex<Vec<Weak<Reservation>>>;

/// A session's count of one shared weight, and those of all who hold it.
#[derive(Clone, Debug)]
pub(super) struct Holding(Weak<Reservation>, Arc<Holders>);

impl Holding {
    fn list(own: &Arc<Reservation>, holders: &Arc<Holders>) {
        let Some(session) = own.budget.0.first() else { return };
        let mut weights = session.weights.lock();
        if weights.len() == weights.capacity() {
            weights.retain(|it| it.0.strong_count() > 0);
        }
        weights.push(Self(Arc::downgrade(own), holders.clone()));
    }
}

impl Account {
    /// The bytes of this session's shared weights that it would not free, were the budgets `gone`
    /// empty. The first holder of a weight frees it, if all are gone.
    #[cold]
    pub(super) fn weights_that_stay(&self, gone: &[&MemoryBudget]) -> u64 {
        let is_gone = |holder: &Arc<Reservation>| {
            let session = holder.budget.0.first();
            session.is_some_and(|it| gone.iter().any(|budget| Arc::ptr_eq(&budget.0[0], it)))
        };
        let staying = |Holding(own, holders): Holding| {
            let own = own.upgrade()?;
            let live = Vec::from_iter(holders.lock().iter().filter_map(Weak::upgrade));
            let is_first = live.first().is_some_and(|it| Arc::ptr_eq(it, &own));
            (!is_first || !live.iter().all(is_gone)).then_some(own.bytes)
        };
        let weights = self.weights.lock().clone();
        weights.into_iter().filter_map(staying).sum()
    }
}

impl Reservation {
    /// Lets other sessions hold these bytes. The second result counts them for this session.
    pub fn share(mut self) -> (SharedReservation, Arc<Self>) {
        let (bytes, kind) = (std::mem::take(&mut self.bytes), self.kind);
        // A session without a budget of its own counts in its device's.
        let (own, common) = self.budget.0.split_at(usize::from(self.budget.0.len() > 1));
        let own = Arc::new(Self { budget: MemoryBudget(own.into()), kind, bytes });
        let common = Self { budget: MemoryBudget(common.into()), kind, bytes };
        let mut listing = common.budget.overhead();
        listing.resize(LISTING);
        let holders = Arc::new(Mutex::new(vec![Arc::downgrade(&own)]));
        Holding::list(&own, &holders);
        (SharedReservation { common, holders, _listing: listing }, own)
    }
}

impl SharedReservation {
    /// Counts the bytes for the session that has `budget`, once however often it holds them.
    pub fn hold(&self, budget: &MemoryBudget) -> Result<Arc<Reservation>> {
        let is_common = |account| self.common.budget.0.iter().any(|it| Arc::ptr_eq(it, account));
        let own = MemoryBudget(budget.0.iter().filter(|it| !is_common(it)).cloned().collect());
        let first = |budget: &MemoryBudget| budget.0.first().map(Arc::as_ptr);
        let mut holders = self.holders.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        let mut live = holders.iter().filter_map(Weak::upgrade);
        if let Some(held) = live.find(|holder| first(&holder.budget) == first(&own)) {
            return Ok(held);
        }
        let held = Arc::new(own.reserve_as(self.common.kind, self.common.bytes)?);
        holders.push(Arc::downgrade(&held));
        Holding::list(&held, &self.holders);
        Ok(held)
    }
}
