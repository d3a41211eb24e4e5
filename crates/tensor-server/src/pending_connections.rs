//! The connections that are not let in yet. When there are too many, the oldest silent ones are evicted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use event_listener::Event;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// How long a connection may be silent before it can be evicted. So a crowd of real clients takes
/// turns, and does not push each other out.
const MIN_SILENCE: Duration = Duration::from_millis(250);

/// How far a connection has come.
#[derive(Clone, Copy)]
pub enum Stage {
    /// Its socket is open.
    Accepted,
    /// Its transport's own handshake is done.
    Opened,
    /// It has said what it wants, and has to take the answer.
    Requested,
}

/// Room for a number of connections.
pub struct PendingConnections {
    capacity: usize,
    state: Mutex<State>,
    left: Event,
}

#[derive(Default)]
struct State {
    entered: u64,
    /// For each [`Stage`], the connections by their numbers.
    stages: [BTreeMap<u64, Waiting>; 3],
}

struct Waiting {
    /// When it reached its stage.
    since: Instant,
    evicted: Arc<Notify>,
}

/// One connection's slot, given up on drop.
pub struct PendingSlot {
    pending: Arc<PendingConnections>,
    number: u64,
    stage: AtomicUsize,
    is_released: AtomicBool,
    evicted: Arc<Notify>,
}

impl State {
    /// Evicts the longest silent connection of the most crowded stage, so that a flood pushes out
    /// nobody who has come further, or less far. Gives how long that one may still stay, if it may.
    fn evict(&mut self) -> Result<(), Duration> {
        let Some(crowd) = self.stages.iter_mut().max_by_key(|it| it.len()) else { return Ok(()) };
        let Some((&number, oldest)) = crowd.iter().min_by_key(|(_, it)| it.since) else {
            return Ok(());
        };
        if let Some(left) = MIN_SILENCE.checked_sub(oldest.since.elapsed()) {
            return Err(left);
        }
        oldest.evicted.notify_one();
        crowd.remove(&number);
        Ok(())
    }
}

impl PendingConnections {
    /// Room for `capacity` of them.
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, state: Mutex::default(), left: Event::new() })
    }

    /// A slot for a connection that has just been accepted.
    pub async fn enter(self: &Arc<Self>) -> PendingSlot {
        loop {
            let left = self.left.listen();
            match self.try_enter() {
                Ok(slot) => return slot,
                Err(wait) => _ = tensor_platform::within(wait, left).await,
            }
        }
    }

    fn try_enter(self: &Arc<Self>) -> Result<PendingSlot, Duration> {
        let mut state = self.state.lock();
        if state.stages.iter().map(BTreeMap::len).sum::<usize>() >= self.capacity {
            state.evict()?;
        }
        state.entered += 1;
        let number = state.entered;
        let stage = Stage::Accepted as usize;
        let evicted = Arc::<Notify>::default();
        let waiting = Waiting { since: Instant::now(), evicted: evicted.clone() };
        state.stages[stage].insert(number, waiting);
        Ok(PendingSlot {
            pending: self.clone(),
            number,
            stage: stage.into(),
            is_released: false.into(),
            evicted,
        })
    }

    /// After a failed accept, most often for lack of a file descriptor: frees those of some silent
    /// connections, and pauses.
    pub async fn shed(&self) {
        for _ in 0..self.capacity.div_ceil(8) {
            let _ = self.state.lock().evict();
        }
        tensor_platform::sleep(Duration::from_millis(100)).await;
    }
}

impl PendingSlot {
    /// The output of `work`, unless the connection is evicted first.
    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let evicted = async {
            self.evicted.notified().await;
            if self.is_released.load(Relaxed) {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            output = work => Some(output),
            () = evicted => {
                tracing::debug!("a silent connection was evicted");
                None
            }
        }
    }

    /// Says that the connection has come as far as `stage`.
    pub fn reach(&self, stage: Stage) {
        let stages = &mut self.pending.state.lock().stages;
        let before = self.stage.swap(stage as usize, Relaxed);
        if let Some(waiting) = stages[before].remove(&self.number) {
            let waiting = Waiting { since: Instant::now(), ..waiting };
            stages[stage as usize].insert(self.number, waiting);
        }
    }

    /// Gives the slot up, so that the connection is never evicted.
    pub fn release(&self) {
        self.is_released.store(true, Relaxed);
        self.evicted.notify_one();
        self.pending.state.lock().stages[self.stage.load(Relaxed)].remove(&self.number);
        self.pending.left.notify(usize::MAX);
    }
}

impl Drop for PendingSlot {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_evicts_its_own_oldest_and_nobody_at_another_stage() {
        let enter = |pending: &Arc<PendingConnections>| {
            tensor_platform::block_on(pending.enter(), None, "").unwrap()
        };
        for (flood, real) in [(Stage::Accepted, Stage::Opened), (Stage::Requested, Stage::Accepted)]
        {
            let pending = PendingConnections::new(4);
            let mut slots = Vec::new();
            for stage in [real, flood, flood, flood, flood, flood] {
                slots.push(enter(&pending));
                slots[slots.len() - 1].reach(stage);
            }
            let is_evicted = |slot: &PendingSlot| {
                slot.unless_evicted(std::future::pending::<()>()).now_or_never().is_some()
            };
            assert_eq!(
                Vec::from_iter(slots.iter().map(is_evicted)),
                [false, true, true, false, false, false]
            );
        }
    }
}
