//! The state of a session's link, for a program to watch.

use std::sync::Arc;

use event_listener::Event;
use parking_lot::Mutex;
use tensor_ir::Error;
use tensor_platform::{Instant, Process};

/// How a session stands with its server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// The link is up.
    Connected,
    /// The link is down. Ops wait, and go on unchanged if a new one is up within the grace period.
    #[non_exhaustive]
    Reconnecting {
        /// What became of the last link.
        cause: String,
    },
    /// The link is up, and the server is shutting down.
    #[non_exhaustive]
    Draining {
        /// When it will end the session. In a browser this is the `web-time` crate's `Instant`.
        deadline: Instant,
    },
    /// The session is over, and its tensors fail with this error.
    Ended(Error),
}

/// A session's state, and how often it has changed.
pub(crate) struct Watched {
    state: Mutex<(ConnectionState, u64)>,
    changed: Event,
    process: Process,
}

impl Watched {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new((ConnectionState::Connected, 0)),
            changed: Event::new(),
            process: Process::current(),
        })
    }

    pub fn get(&self) -> ConnectionState {
        self.process.check().map_or_else(ConnectionState::Ended, |()| self.state.lock().0.clone())
    }

    pub fn set(&self, new: ConnectionState) {
        let mut state = self.state.lock();
        *state = (new, state.1 + 1);
        drop(state);
        self.changed.notify(usize::MAX);
    }

    pub fn watch(self: &Arc<Self>) -> ConnectionWatch {
        ConnectionWatch { seen: self.state.lock().1, watched: self.clone() }
    }
}

/// Follows a session's [`ConnectionState`]. It does not keep the session alive.
#[derive(Clone)]
pub struct ConnectionWatch {
    watched: Arc<Watched>,
    seen: u64,
}

impl ConnectionWatch {
    /// The state just now.
    pub fn state(&self) -> ConnectionState {
        self.watched.get()
    }

    /// The latest state, once that has changed since this watch began or last gave one. Changes
    /// in quick succession count as one. An ended session gives its state at once.
    pub async fn changed(&mut self) -> ConnectionState {
        loop {
            if let Err(error) = self.watched.process.check() {
                return ConnectionState::Ended(error);
            }
            let changed = self.watched.changed.listen();
            let (state, version) = self.watched.state.lock().clone();
            if std::mem::replace(&mut self.seen, version) != version
                || matches!(state, ConnectionState::Ended(_))
            {
                return state;
            }
            changed.await;
        }
    }

    /// Blocks for [`changed`](Self::changed); none if nothing changes within `timeout`.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(&mut self, timeout: std::time::Duration) -> Option<ConnectionState> {
        tensor_platform::block_on(self.changed(), Some(timeout), "await changed()").ok()
    }
}

impl std::fmt::Debug for ConnectionWatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ConnectionWatch").field(&self.state()).finish()
    }
}
