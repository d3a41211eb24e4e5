//! Counts what a session holds between its link and its thread, and sizes its window to the memory.
//!
//! A client starts with the least window, and asks for more when that holds it up. What it is granted
//! counts at once, and comes only from memory that no tensor is short of. So when memory is tight a
//! sender slows down, and the link is still read.

use std::sync::Arc;

use bytes::Bytes;
use event_listener::Event;
use parking_lot::{Mutex, MutexGuard};
use tensor_compute::{MemoryBudget, Reservation, heap};
use tensor_ir::Result;
use tensor_protocol::{LEAST_WINDOW, Message};

/// About what an idle session takes: its thread, its task and its link.
const SESSION: u64 = 128 << 10;
/// The most that its history of batches takes, and about how much smaller a batch is in there.
const HISTORY: u64 = 512 << 10;
const CODED: u64 = 8;
/// What it may hold in replies, and as much in transfers, however full the memory is.
const LEAST_HELD: u64 = 32 << 10;
/// What it may hold of each, until all sessions together have taken the overdraft past the memory.
const USUAL_HELD: u64 = 512 << 10;
const OVERDRAFT: u64 = 8 << 20;
/// The count moves in steps of this, so that few messages change it.
const STEP: u64 = 64 << 10;

/// A token's first few sessions get in however full the memory is, so that it can still free some.
const FIRST_OF_TOKEN: usize = 8;
/// The least windows of a server's first sessions are part of its fixed overhead.
const FIRST_OF_SERVER: usize = 64;

/// Counts the least window of a new session on `budget`, beside so many of its token and of the
/// server. Gives none if the memory has no room for the session.
pub fn reserve_session(
    budget: &MemoryBudget,
    of_token: usize,
    of_server: usize,
) -> Option<Reservation> {
    let mut counted = budget.overhead();
    if of_token >= FIRST_OF_TOKEN {
        let window = if of_server >= FIRST_OF_SERVER { LEAST_WINDOW } else { 0 };
        if !budget.has_room_for_overhead(2 * SESSION + window) {
            return None;
        }
        counted.resize(window);
    }
    Some(counted)
}

pub struct Queues {
    budget: MemoryBudget,
    max_window: u64,
    state: Mutex<State>,
    reply_left: Event,
}

struct State {
    counted: Reservation,
    window: u64,
    /// The cost of the requests that are not done.
    requests: u64,
    /// By [`Use`].
    held: [u64; 2],
    history: u64,
    /// The most that was on the heap, since it was last told of that.
    peak: u64,
}

#[derive(Clone, Copy)]
enum Use {
    /// Replies that the client has not acknowledged.
    Reply,
    /// Exports, and fetches that have no answer yet.
    Transfer,
}

/// Bytes that count until this is dropped.
pub struct Held {
    queues: Arc<Queues>,
    purpose: Use,
    bytes: u64,
}

impl State {
    fn beside_requests(&self) -> u64 {
        SESSION + self.history + self.held.iter().sum::<u64>()
    }

    /// What passes the least window counts, whether it is filled or only granted. The least itself
    /// could not be refused here, and so is left to [`reserve_session`].
    fn needed(&self) -> u64 {
        let queue = self.window.max(self.requests) - LEAST_WINDOW;
        (self.beside_requests() + queue).next_multiple_of(STEP)
    }

    fn recount(&mut self) {
        self.peak = self.peak.max(self.beside_requests() + self.requests);
        self.counted.resize(self.needed());
    }
}

impl Queues {
    pub fn new(budget: MemoryBudget, max_window: u64) -> Arc<Self> {
        heap::manage();
        let mut state = State {
            counted: budget.overhead(),
            window: LEAST_WINDOW,
            requests: 0,
            held: [0; 2],
            history: 0,
            peak: 0,
        };
        state.recount();
        Arc::new(Self { budget, max_window, state: Mutex::new(state), reply_left: Event::new() })
    }

    /// Counts a request. One that was sent past the window fails if the memory has no room for it.
    pub fn arrive(&self, message: &Message) -> Result<()> {
        let cost = message.cost();
        let mut state = self.state.lock();
        state.requests += cost;
        if let Message::Execute { .. } = message {
            state.history = (state.history + cost / CODED).min(HISTORY);
        }
        if state.requests > state.window {
            let needed = state.needed();
            let remedy = "session lost: its client does not keep to its window";
            state.counted.try_resize(needed).map_err(|cause| cause.context(remedy))?;
        }
        state.recount();
        Ok(())
    }

    pub fn done(&self, cost: u64) {
        let mut state = self.state.lock();
        state.requests = state.requests.saturating_sub(cost);
        state.recount();
    }

    /// The window for a client that wants `wanted`. It gets at most half of the room, so that some
    /// is left for the next.
    pub fn grant(&self, wanted: u64) -> u64 {
        let wanted = wanted.clamp(LEAST_WINDOW, self.max_window);
        let mut state = self.state.lock();
        if wanted < state.window {
            heap::freed(std::mem::take(&mut state.peak));
        }
        let room = self.budget.spare_overhead().saturating_add(state.window - LEAST_WINDOW);
        state.window = wanted.min((LEAST_WINDOW + room / 2).max(state.window));
        state.recount();
        state.window
    }

    /// Counts an export or a fetch. Past the first few, it fails if the memory has no room.
    pub fn hold_transfer(self: &Arc<Self>, bytes: u64) -> Result<Held> {
        let mut state = self.state.lock();
        if !self.may_hold(state.held[Use::Transfer as usize]) {
            let needed = state.needed() + bytes;
            let remedy = "session lost: it moves too many tensors at once";
            state.counted.try_resize(needed).map_err(|cause| cause.context(remedy))?;
        }
        Ok(self.hold(state, Use::Transfer, bytes))
    }

    /// `payload`, which keeps `bytes` counted until its message is acknowledged.
    pub fn counting(self: &Arc<Self>, payload: Bytes, bytes: u64) -> Bytes {
        struct Counted(Bytes, #[allow(dead_code, reason = "it counts until dropped")] Held);
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Counted(payload, self.hold(self.state.lock(), Use::Reply, bytes)))
    }

    fn hold(self: &Arc<Self>, mut state: MutexGuard<State>, purpose: Use, bytes: u64) -> Held {
        state.held[purpose as usize] += bytes;
        state.recount();
        Held { queues: self.clone(), purpose, bytes }
    }

    pub fn has_room_to_reply(&self) -> bool {
        let replies = self.state.lock().held[Use::Reply as usize];
        self.may_hold(replies) || replies <= self.budget.spare_overhead()
    }

    /// Whether a session that has `held` so much may go on though the memory has no room.
    fn may_hold(&self, held: u64) -> bool {
        held <= LEAST_HELD || (held <= USUAL_HELD && self.budget.overdraft() < OVERDRAFT)
    }

    /// Fails unless a reply of `bytes` that are no tensor's fits the memory, or is small.
    pub fn check_reply(&self, bytes: u64) -> Result<()> {
        if self.may_hold(bytes) { Ok(()) } else { self.budget.overhead().try_resize(bytes) }
    }

    pub async fn room_to_reply(&self) {
        loop {
            let left = self.reply_left.listen();
            if self.has_room_to_reply() {
                return;
            }
            left.await;
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut state = self.queues.state.lock();
        let held = &mut state.held[self.purpose as usize];
        let was_large = *held > LEAST_HELD;
        *held -= self.bytes;
        state.recount();
        drop(state);
        if was_large {
            self.queues.reply_left.notify(usize::MAX);
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        heap::freed(self.state.get_mut().peak);
    }
}
