//! A running server's devices and sessions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use event_listener::Event;
use parking_lot::Mutex;
use tensor_comm::Peer;
use tensor_compute::Backend;
use tensor_ir::{Error, ErrorKind};

use crate::connection::Connection;
use crate::protocol::Refusal;
use crate::{DeviceStatus, ServerStatus, SessionStatus};

pub struct Registry {
    pub devices: Vec<Backend>,
    max_sessions: usize,
    started: Instant,
    state: Mutex<State>,
    session_ended: Event,
}

#[derive(Default)]
struct State {
    sessions: BTreeMap<u64, Arc<Entry>>,
    admitted: u64,
    /// The counts of the sessions that have ended.
    past: ServerStatus,
    closing: bool,
}

/// What the server knows of one session.
pub struct Entry {
    pub id: u64,
    pub device: usize,
    pub peer: Peer,
    pub ops: AtomicU64,
    opened: Instant,
    connection: OnceLock<Arc<Connection>>,
}

/// A session's place on the server, given up on drop.
pub struct Seat {
    pub registry: Arc<Registry>,
    pub entry: Arc<Entry>,
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::EndedByOperator, "the server was shut down")
}

impl Registry {
    pub fn new(devices: Vec<Backend>, max_sessions: usize) -> Self {
        Self {
            devices,
            max_sessions,
            started: Instant::now(),
            state: Mutex::default(),
            session_ended: Event::new(),
        }
    }

    pub fn admit(self: &Arc<Self>, device: u64, peer: Peer) -> Result<Seat, Refusal> {
        let count = self.devices.len() as u64;
        let mut state = self.state.lock();
        if device >= count {
            return Err(Refusal::NoSuchDevice { count });
        } else if state.closing {
            return Err(Refusal::Other { reason: "the server is shutting down".into() });
        } else if state.sessions.len() >= self.max_sessions {
            return Err(Refusal::Full);
        }
        state.admitted += 1;
        let (id, device, ops) = (state.admitted, device as usize, AtomicU64::new(0));
        let entry = Arc::new(Entry {
            id,
            device,
            peer,
            ops,
            opened: Instant::now(),
            connection: OnceLock::new(),
        });
        state.sessions.insert(id, entry.clone());
        Ok(Seat { registry: self.clone(), entry })
    }

    /// Ends every session, and resolves when all are gone.
    pub async fn close(&self) {
        self.state.lock().closing = true;
        loop {
            let ended = self.session_ended.listen();
            let open: Vec<_> = self.state.lock().sessions.values().cloned().collect();
            if open.is_empty() {
                return;
            }
            open.iter()
                .filter_map(|entry| entry.connection.get())
                .for_each(|link| link.end(shutting_down()));
            ended.await;
        }
    }

    pub fn status(&self) -> ServerStatus {
        let state = self.state.lock();
        let mut status = state.past.clone();
        for session in state.sessions.values().map(|entry| entry.status()) {
            add_counts(&mut status, &session);
            status.session_list.push(session);
        }
        let devices = self.devices.iter().map(|device| DeviceStatus {
            name: device.info().name().to_owned(),
            memory_used_bytes: device.budget().used(),
            memory_limit_bytes: device.budget().limit(),
        });
        status.devices = devices.collect();
        status.memory_used_bytes =
            status.devices.iter().map(|device| device.memory_used_bytes).sum();
        status.sessions = state.sessions.len() as u64;
        status.version = env!("CARGO_PKG_VERSION").into();
        status.uptime_seconds = self.started.elapsed().as_secs_f64();
        status
    }
}

fn add_counts(total: &mut ServerStatus, session: &SessionStatus) {
    total.ops += session.ops;
    total.bytes_received += session.bytes_received;
    total.bytes_sent += session.bytes_sent;
}

impl Entry {
    fn status(&self) -> SessionStatus {
        let traffic =
            self.connection.get().map(|connection| connection.traffic()).unwrap_or_default();
        SessionStatus {
            id: self.id,
            device: self.device,
            peer: self.peer.to_string(),
            age_seconds: self.opened.elapsed().as_secs_f64(),
            ops: self.ops.load(Ordering::Relaxed),
            bytes_received: traffic.bytes_received,
            bytes_sent: traffic.bytes_sent,
        }
    }
}

impl Seat {
    /// Lets the server end the session.
    pub fn attach(&self, connection: &Arc<Connection>) {
        let state = self.registry.state.lock();
        self.entry.connection.get_or_init(|| connection.clone());
        if state.closing {
            connection.end(shutting_down());
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.registry.state.lock();
        state.sessions.remove(&self.entry.id);
        add_counts(&mut state.past, &self.entry.status());
        drop(state);
        self.registry.session_ended.notify(usize::MAX);
    }
}
