//! One session's entry in a server's registry.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tensor_comm::{Link, Peer};
use tensor_compute::{MemoryBudget, MpscComputeChannel, Reservation};
use tensor_ir::Error;
use tensor_protocol::{Exchange, SessionKey, SessionStatus};
use tokio::sync::mpsc;

use crate::Grant;
use crate::errors::ErrorLog;
use crate::registry::Registry;

/// What the server knows of one session, or of one link from another server.
pub struct Entry {
    pub id: u64,
    pub grant: Grant,
    pub errors: ErrorLog,
    pub peer: Mutex<Peer>,
    /// None for a link from another server.
    pub session: Option<SessionEntry>,
    pub opened: Instant,
    pub exchange: OnceLock<Arc<Exchange>>,
    /// Why the operator has ended it, which may be before it has an exchange.
    pub ended: OnceLock<Error>,
    /// Until its last link is closed. A server that stops waits for that, and for no op.
    pub is_served: AtomicBool,
}

pub struct SessionEntry {
    pub device: usize,
    pub label: String,
    /// The secret that resumes it.
    pub key: SessionKey,
    pub budget: MemoryBudget,
    pub _least_window: Reservation,
    pub new_links: mpsc::Sender<NewLink>,
    pub connected: AtomicBool,
    pub ops: AtomicU64,
    pub channel: OnceLock<MpscComputeChannel>,
}

/// A link on which a client asks to go on, with the numbers of its `Purpose::Resume`.
pub struct NewLink {
    pub link: Link,
    pub attempt: u64,
    pub received: u64,
}

/// Keeps an entry in the registry, and so its slot taken, until it is dropped.
pub struct SessionGuard {
    pub registry: Arc<Registry>,
    pub entry: Arc<Entry>,
}

impl Entry {
    /// Why it has ended, if it has.
    pub fn end_cause(&self) -> Option<Error> {
        self.exchange
            .get()
            .and_then(|it| it.connection.has_room().err())
            .or_else(|| self.ended.get().cloned())
    }

    pub fn status(&self) -> SessionStatus {
        let mut status = SessionStatus::default();
        status.id = self.id;
        status.peer = self.peer.lock().to_string();
        status.age_seconds = self.opened.elapsed().as_secs_f64();
        if let Some(exchange) = self.exchange.get() {
            status.bytes_received = exchange.connection.bytes_received();
            status.bytes_sent = exchange.connection.bytes_sent();
        }
        let Some(session) = &self.session else { return status };
        let channel = session.channel.get();
        let idle = channel.and_then(MpscComputeChannel::idle_time);
        status.device_index = session.device;
        status.token_name = self.grant.name.clone();
        status.label = session.label.clone();
        status.connected = session.connected.load(Ordering::Relaxed);
        status.memory_used_bytes = session.budget.used();
        status.device_seconds = channel.map_or(0.0, |it| it.busy_time().as_secs_f64());
        status.idle_seconds = idle.map_or(status.age_seconds, |it| it.as_secs_f64());
        status.ops = session.ops.load(Ordering::Relaxed);
        status
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.registry.leave(&self.entry);
    }
}
