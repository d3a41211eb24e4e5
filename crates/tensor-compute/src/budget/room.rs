//! The room in a budget where that depends on others: a share of what they leave, and memory that
//! they give up when it is needed.

use std::sync::{Arc, Weak};

use tensor_ir::Result;

use super::{Account, Kind, MemoryBudget, take};

/// Holds budgets that can be emptied when their memory is needed.
#[doc(hidden)]
pub trait Reclaim: Send + Sync {
    /// Those budgets.
    fn reclaimable(&self) -> Vec<MemoryBudget>;

    /// Empties some that are `enough`, or none if all are not, and blocks until that is done. Gives
    /// whether it has emptied any.
    fn reclaim(&self, enough: &dyn Fn(&[MemoryBudget]) -> bool) -> bool;
}

/// A limit that follows from what others leave of a larger account.
#[derive(Debug)]
pub(super) struct Share {
    whole: Arc<Account>,
    of_room: fn(u64) -> u64,
}

impl Account {
    /// The bytes taken as `kind`, were the budgets `gone` empty.
    #[inline]
    pub(super) fn taken_without(&self, kind: Kind, gone: &[&MemoryBudget]) -> u64 {
        let freed = gone.iter().filter(|budget| budget.counts_in(self));
        let freed = freed.map(|budget| match (&budget.0[0], kind) {
            (own, Kind::Data) => own.taken(kind).saturating_sub(own.weights_that_stay(gone)),
            (own, Kind::Overhead | Kind::Host) => own.taken(kind),
        });
        self.taken(kind).saturating_sub(freed.sum())
    }

    /// The limit just now, were the budgets `gone` empty.
    #[inline]
    pub(super) fn limit_without(&self, gone: &[&MemoryBudget]) -> u64 {
        self.limit_by(|account| account.used(gone))
    }

    /// The same, for the copies on the host.
    pub(super) fn host_limit_without(&self, gone: &[&MemoryBudget]) -> u64 {
        self.limit_by(|account| account.taken_without(Kind::Host, gone))
    }

    /// The bytes in use and the limit, were the budgets `gone` empty. For a share, the limit is the
    /// most that it can be, and what others keep of that from it counts as used.
    fn usage(&self, gone: &[&MemoryBudget]) -> (u64, u64) {
        let most = self.share.as_ref().map_or(self.limit, |it| (it.of_room)(it.whole.limit));
        (self.used(gone) + most.saturating_sub(self.limit_without(gone)), most)
    }

    #[inline]
    fn limit_by(&self, used: impl Fn(&Self) -> u64) -> u64 {
        let Some(Share { whole, of_room }) = &self.share else { return self.limit };
        of_room(whole.limit.saturating_sub(used(whole).saturating_sub(used(self))))
    }
}

impl MemoryBudget {
    /// A budget for `owner`, whose limit is `of_room` of what all others leave of this one. It counts
    /// only what is taken within both.
    #[doc(hidden)]
    pub fn share(&self, owner: &'static str, of_room: fn(u64) -> u64) -> Self {
        let share = Some(Share { whole: self.0[0].clone(), of_room });
        Self([Arc::new(Account { share, ..Account::new(owner, self.limit()) })].into())
    }

    /// Makes a reservation within this budget turn to `holder` before it fails.
    #[doc(hidden)]
    pub fn reclaim_from(&self, holder: Weak<dyn Reclaim>) {
        let mut holders = self.0[0].holders.lock();
        holders.retain(|it| it.strong_count() > 0);
        holders.push(holder);
    }

    /// The bytes in use and the limit, of this budget or one around it, whichever has the least left.
    /// What can be reclaimed counts as free.
    #[doc(hidden)]
    pub fn tightest(&self) -> (u64, u64) {
        let reclaimable = self.reclaimable();
        let gone = self.others(&reclaimable);
        let usages = self.0.iter().rev().map(|it| it.usage(&gone));
        usages.min_by_key(|(used, limit)| limit.saturating_sub(*used)).unwrap_or_default()
    }

    /// Whether `bytes` of overhead fit. What can be reclaimed counts as free.
    #[doc(hidden)]
    pub fn has_room_for_overhead(&self, bytes: u64) -> bool {
        self.fits(Kind::Overhead, bytes, &self.reclaimable())
    }

    /// Takes `bytes` that were not free, if enough can be reclaimed.
    #[cold]
    pub(super) fn take_reclaiming(&self, kind: Kind, bytes: u64) -> Result<()> {
        let enough = |gone: &[Self]| self.fits(kind, bytes, gone);
        while self.holders().iter().any(|holder| holder.reclaim(&enough)) {
            if take(&self.0, kind, bytes).is_ok() {
                return Ok(());
            }
        }
        take(&self.0, kind, bytes)
    }

    /// Whether `bytes` would fit in each account, were the budgets `gone` empty.
    fn fits(&self, kind: Kind, bytes: u64, gone: &[Self]) -> bool {
        let gone = self.others(gone);
        let free =
            |it: &Account| it.most(kind, &gone).saturating_sub(it.taken_without(kind, &gone));
        self.0.iter().all(|account| bytes <= free(account))
    }

    /// A budget gains nothing by its own end.
    fn others<'a>(&self, budgets: &'a [Self]) -> Vec<&'a Self> {
        budgets.iter().filter(|it| !self.counts_in(&it.0[0])).collect()
    }

    fn reclaimable(&self) -> Vec<Self> {
        self.holders().iter().flat_map(|it| it.reclaimable()).collect()
    }

    fn counts_in(&self, account: &Account) -> bool {
        self.0.iter().any(|it| std::ptr::eq(&**it, account))
    }

    fn holders(&self) -> Vec<Arc<dyn Reclaim>> {
        let all = self.0.iter().flat_map(|account| account.holders.lock().clone());
        all.filter_map(|holder| holder.upgrade()).collect()
    }
}
