//! A client's part in keeping its window to what the server has memory for.

use tensor_compute::Request;

/// The window that a session always has. The largest message fits beside the credit that a receiver
/// has not handed back yet.
pub const LEAST_WINDOW: u64 = Request::CHUNK as u64 + (256 << 10);

/// How many windows' worth a sender sends, after it was granted less than it wants, before it asks
/// again.
const COOLDOWN_WINDOWS: u64 = 4;

/// The window that the peer has granted, and when to ask for another.
#[derive(Debug)]
pub struct Pacing {
    window: u64,
    /// The most that the peer grants.
    most: u64,
    is_asking: bool,
    /// What has to be sent before it asks again.
    cooldown: u64,
    /// The least window would have held it up since the last tick.
    was_needed: bool,
}

impl Pacing {
    pub fn new(most: u64) -> Self {
        Self { window: LEAST_WINDOW, most, is_asking: false, cooldown: 0, was_needed: false }
    }

    /// Whether a message of `cost` may leave while `unconsumed` is on its way. No message is too large
    /// for a peer that may have nothing left to hand back.
    pub fn allows(&self, unconsumed: u64, cost: u64) -> bool {
        unconsumed + cost <= self.window || unconsumed < LEAST_WINDOW / 16
    }

    /// Says that a message of `cost` has left, and `unconsumed` is on its way with it.
    pub fn sent(&mut self, unconsumed: u64, cost: u64) {
        self.cooldown = self.cooldown.saturating_sub(cost);
        self.was_needed |= unconsumed > LEAST_WINDOW;
    }

    /// Says that a message has to wait. Gives the window to ask for, if it is time to.
    pub fn blocked(&mut self) -> Option<u64> {
        let may_ask = !self.is_asking && self.cooldown == 0 && self.window < self.most;
        self.is_asking |= may_ask;
        may_ask.then_some(self.most)
    }

    pub fn granted(&mut self, window: u64) {
        self.is_asking = false;
        self.window = window.clamp(LEAST_WINDOW, self.most.max(LEAST_WINDOW));
        self.cooldown = COOLDOWN_WINDOWS * self.window;
        self.was_needed = true;
    }

    /// Says that the keep-alive period has passed. Gives whether to tell the peer that the least
    /// window will do, which holds from here on.
    pub fn tick(&mut self, unconsumed: u64) -> bool {
        self.cooldown = 0;
        let is_idle = !std::mem::take(&mut self.was_needed) && unconsumed <= LEAST_WINDOW;
        let gives_up = is_idle && !self.is_asking && self.window > LEAST_WINDOW;
        if gives_up {
            self.window = LEAST_WINDOW;
        }
        gives_up
    }
}
