//! The sessions that are past their grace period, and are kept until their room is needed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::Event;
use parking_lot::Mutex;
use tensor_compute::{MemoryBudget, Reclaim};
use tensor_protocol::lost;

use crate::entry::Entry;

/// How long the room of a session that was ended is waited for. A custom op cannot be stopped.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct EvictableSessions {
    /// Oldest first.
    all: Mutex<Vec<Evictable>>,
    left: Event,
}

struct Evictable {
    entry: Arc<Entry>,
    /// When it was ended for its room.
    ended: Option<Instant>,
}

impl Evictable {
    fn can_be_evicted(&self) -> bool {
        self.ended.is_none_or(|since| since.elapsed() < EVICTION_TIMEOUT)
    }
}

impl EvictableSessions {
    pub fn add(&self, entry: &Arc<Entry>) {
        self.all.lock().push(Evictable { entry: entry.clone(), ended: None });
    }

    pub fn holds(&self, entry: &Entry) -> bool {
        self.all.lock().iter().any(|it| it.entry.id == entry.id)
    }

    /// Says that its client is back. That is too late for one that was ended.
    pub fn resumed(&self, entry: &Entry) {
        self.all.lock().retain(|it| it.entry.id != entry.id || it.ended.is_some());
    }

    /// Says that its slot and its memory are free.
    pub fn remove(&self, entry: &Entry) {
        self.all.lock().retain(|it| it.entry.id != entry.id);
        self.left.notify(usize::MAX);
    }

    /// Ends the oldest sessions that are `enough` to give up their `room`, and resolves when they are
    /// gone. Ends none if all together are not enough. Gives whether any was evicted.
    pub async fn evict(&self, room: &str, enough: impl Fn(&[&Entry]) -> bool) -> bool {
        let leaving = self.end_enough(room, enough);
        let gone = async {
            loop {
                let left = self.left.listen();
                if !self.all.lock().iter().any(|it| leaving.contains(&it.entry.id)) {
                    return;
                }
                left.await;
            }
        };
        if !leaving.is_empty() {
            tensor_platform::within(EVICTION_TIMEOUT, gone).await;
        }
        !leaving.is_empty()
    }

    fn end_enough(&self, room: &str, enough: impl Fn(&[&Entry]) -> bool) -> Vec<u64> {
        let mut all = self.all.lock();
        let mut candidates = Vec::from_iter(all.iter().filter(|it| it.can_be_evicted()));
        // Room that is being freed already costs nobody else a session.
        candidates.sort_by_key(|it| it.ended.is_none());
        let candidates = Vec::from_iter(candidates.iter().map(|it| &*it.entry));
        let chosen = Vec::from_iter(first_enough(&candidates, enough).iter().map(|it| it.id));

        let mut ended = Vec::new();
        for evictable in all.iter_mut().filter(|it| chosen.contains(&it.entry.id)) {
            evictable.ended.get_or_insert_with(Instant::now);
            ended.push(evictable.entry.clone());
        }
        drop(all);
        let cause = lost(format_args!(
            "its link was down for longer than the grace period, and the server needed its {room}"
        ));
        for exchange in ended.iter().filter_map(|entry| entry.exchange.get()) {
            exchange.connection.end(cause.clone());
        }
        chosen
    }
}

/// The earliest of `all` that are `enough` together, without any that is not needed; or none.
fn first_enough<T: Copy>(all: &[T], enough: impl Fn(&[T]) -> bool) -> Vec<T> {
    if !enough(all) {
        return Vec::new();
    }
    let count = (0..all.len()).find(|count| enough(&all[..*count])).unwrap_or(all.len());
    let mut chosen = all[..count].to_vec();
    for index in (0..count).rev() {
        let spared = chosen.remove(index);
        if !enough(&chosen) {
            chosen.insert(index, spared);
        }
    }
    chosen
}

fn budget(entry: &Entry) -> Option<MemoryBudget> {
    entry.session.as_ref().map(|session| session.budget.clone())
}

impl Reclaim for EvictableSessions {
    fn reclaimable(&self) -> Vec<MemoryBudget> {
        let all = self.all.lock();
        all.iter().filter(|it| it.can_be_evicted()).filter_map(|it| budget(&it.entry)).collect()
    }

    fn reclaim(&self, enough: &dyn Fn(&[MemoryBudget]) -> bool) -> bool {
        let freed = self.evict("memory", |entries| {
            enough(&Vec::from_iter(entries.iter().filter_map(|entry| budget(entry))))
        });
        tensor_platform::block_on(freed, None, "").unwrap_or(false)
    }
}
