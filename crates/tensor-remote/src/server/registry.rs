//! A running server's devices and sessions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use event_listener::Event;
use parking_lot::Mutex;
use tensor_comm::Peer;
use tensor_compute::Backend;
use tensor_ir::{Error, ErrorKind};

use super::exports::Exports;
use super::peers::Peers;
use super::{Authorizer, PeerPolicy};
use crate::exchange::Exchange;
use crate::protocol::Refusal;
use crate::{DeviceStatus, ServerStatus, SessionStatus};

pub struct Settings {
    pub max_sessions: usize,
    pub authorizer: Option<Box<dyn Authorizer>>,
    pub peers: PeerPolicy,
    pub capability_lifetime: Duration,
}

pub struct Registry {
    /// Tells this run of the server from any other at the same address.
    pub id: u128,
    /// Each with what this machine calls it.
    pub devices: Vec<(String, Backend)>,
    pub settings: Settings,
    pub exports: Exports,
    pub peers: Peers,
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

/// What the server knows of one session, or of one link from another server.
pub struct Entry {
    pub id: u64,
    /// None for a link from another server.
    pub device: Option<usize>,
    pub peer: Peer,
    pub ops: AtomicU64,
    opened: Instant,
    exchange: OnceLock<Arc<Exchange>>,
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
    pub fn new(
        devices: Vec<(String, Backend)>,
        settings: Settings,
        peers: Peers,
    ) -> tensor_ir::Result<Self> {
        Ok(Self {
            id: u128::from_le_bytes(crate::random()?),
            devices,
            exports: Exports::new(settings.capability_lifetime),
            peers,
            settings,
            started: Instant::now(),
            state: Mutex::default(),
            session_ended: Event::new(),
        })
    }

    /// Seats a session on `device`, or a link from another server. Each kind has the same limit.
    pub fn admit(self: &Arc<Self>, device: Option<usize>, peer: Peer) -> Result<Seat, Refusal> {
        let mut state = self.state.lock();
        let alike =
            state.sessions.values().filter(|entry| entry.device.is_some() == device.is_some());
        if device.is_some_and(|index| index >= self.devices.len()) {
            return Err(Refusal::NoSuchDevice { count: self.devices.len() as u64 });
        } else if state.closing {
            return Err(Refusal::Other { reason: "the server is shutting down".into() });
        } else if alike.count() >= self.settings.max_sessions {
            return Err(Refusal::Full);
        }
        state.admitted += 1;
        let (id, ops) = (state.admitted, AtomicU64::new(0));
        let entry = Arc::new(Entry {
            id,
            device,
            peer,
            ops,
            opened: Instant::now(),
            exchange: OnceLock::new(),
        });
        state.sessions.insert(id, entry.clone());
        Ok(Seat { registry: self.clone(), entry })
    }

    /// Ends every session, and resolves when all are gone.
    pub async fn close(&self) {
        self.state.lock().closing = true;
        self.peers.close(&shutting_down());
        loop {
            let ended = self.session_ended.listen();
            let open: Vec<_> = self.state.lock().sessions.values().cloned().collect();
            if open.is_empty() {
                return;
            }
            open.iter()
                .filter_map(|entry| entry.exchange.get())
                .for_each(|link| link.connection.end(shutting_down()));
            ended.await;
        }
    }

    pub fn status(&self) -> ServerStatus {
        let state = self.state.lock();
        let mut status = state.past.clone();
        for entry in state.sessions.values() {
            let session = entry.status();
            add_counts(&mut status, &session);
            status.session_list.extend(entry.device.map(|_| session));
        }
        let devices = self.devices.iter().map(|(_, device)| DeviceStatus {
            name: device.info().name().to_owned(),
            memory_used_bytes: device.budget().used(),
            memory_limit_bytes: device.budget().limit(),
        });
        status.devices = devices.collect();
        status.memory_used_bytes =
            status.devices.iter().map(|device| device.memory_used_bytes).sum();
        status.sessions = status.session_list.len() as u64;
        status.server_links = state.sessions.len() as u64 - status.sessions;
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
        let traffic = self.exchange.get().map(|it| it.connection.traffic()).unwrap_or_default();
        SessionStatus {
            id: self.id,
            device: self.device.unwrap_or_default(),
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
    pub fn attach(&self, exchange: &Arc<Exchange>) {
        let state = self.registry.state.lock();
        self.entry.exchange.get_or_init(|| exchange.clone());
        if state.closing {
            exchange.connection.end(shutting_down());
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
