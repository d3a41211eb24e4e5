//! What one token may take of a server that it shares: never all that the others have left.

use std::collections::HashMap;

use tensor_compute::MemoryBudget;

use super::{Registry, State};
use crate::Grant;
use crate::entry::Entry;

/// The slots that each admin of a shared server has beside the limit.
const ADMIN_SLOTS: u64 = 8;

/// How much a token may have of the `room` that the others leave.
fn share(room: u64) -> u64 {
    room - room.div_ceil(16)
}

/// Who asks for a slot, and of how many.
pub struct Claim {
    grant: Grant,
    limit: u64,
    is_shared: bool,
}

impl Claim {
    /// Whether there is a slot for it beside these.
    pub fn fits<'a>(&'a self, holders: impl Iterator<Item = &'a Grant>) -> bool {
        if !self.is_shared {
            return (holders.count() as u64) < self.limit;
        }
        let mut held = HashMap::<(&str, bool), u64>::new();
        for grant in holders.chain([&self.grant]) {
            *held.entry((&grant.user, grant.admin)).or_default() += 1;
        }
        let mut claimed = 0;
        let mut others = 0;
        for ((user, admin), count) in held {
            let counted = if admin { count.saturating_sub(ADMIN_SLOTS) } else { count };
            if (user, admin) == (self.grant.user.as_str(), self.grant.admin) {
                claimed = counted;
            } else {
                others += counted;
            }
        }
        // The very last slot is for a token that has none.
        let room = self.limit.saturating_sub(others);
        claimed <= share(room).max(room.min(1))
    }
}

impl Registry {
    /// Whether there may be other users than that of `grant`. An authorizer of the application's own
    /// does not list them, but the user without a name is always a server's only one.
    fn is_shared(&self, grant: &Grant) -> bool {
        match self.settings.authorizer.as_ref().and_then(|it| it.tokens()) {
            Some(tokens) => tokens.list().len() > 1,
            None => grant.user != Grant::new("").user,
        }
    }

    pub(super) fn claim(&self, grant: &Grant) -> Claim {
        let limit = self.settings.limits.max_sessions as u64;
        Claim { grant: grant.clone(), limit, is_shared: self.is_shared(grant) }
    }

    /// Ends sessions that are past their grace period so that `grant` can have one more, if they
    /// are enough. Gives whether any was evicted.
    pub(super) async fn free_a_slot(&self, grant: &Grant) -> bool {
        let claim = self.claim(grant);
        let sessions =
            self.state.lock().sessions().map(|it| (it.id, it.grant.clone())).collect::<Vec<_>>();
        let enough = |gone: &[&Entry]| {
            let left = sessions.iter().filter(|(id, _)| gone.iter().all(|it| it.id != *id));
            claim.fits(left.map(|(_, grant)| grant))
        };
        self.evictable.evict("slot", enough).await
    }

    /// The budget of `grant` on a device, unless it has that to itself or has a limit of its own.
    pub(super) fn memory_share(
        &self,
        state: &mut State,
        grant: &Grant,
        device: usize,
    ) -> Option<MemoryBudget> {
        if self.settings.limits.token_memory_limit != u64::MAX || !self.is_shared(grant) {
            return None;
        }
        state.memory_shares.retain(|_, budget| !budget.is_alone());
        let budget = state.memory_shares.entry((grant.user.clone(), device));
        let whole = self.devices[device].1.budget();
        Some(budget.or_insert_with(|| whole.share("token share", share)).clone())
    }
}
