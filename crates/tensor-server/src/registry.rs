//! A running server's devices and sessions.

mod shares;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use event_listener::Event;
use parking_lot::Mutex;
use tensor_comm::Peer;
use tensor_compute::{Backend, MemoryBudget};
use tensor_ir::{Error, ErrorKind};
use tensor_protocol::{
    DeviceStatus, Exchange, LABEL_LEN, Message, Refusal, ServerStatus, SessionKey, SessionStatus,
    lost,
};
use tensor_store::WeightStore;
use tokio::sync::mpsc;

use crate::entry::{Entry, NewLink, SessionEntry, SessionGuard};
use crate::errors::ErrorLog;
use crate::evictable::EvictableSessions;
use crate::exports::Exports;
use crate::peers::Peers;
use crate::{AccessRequest, Authorizer, Grant, Limits, PeerPolicy};

/// For how many sessions the server remembers why they ended, to tell a client that comes back.
const REMEMBERED_ENDS: usize = 4096;

pub struct Settings {
    pub limits: Limits,
    pub store: Option<WeightStore>,
    pub authorizer: Option<Box<dyn Authorizer>>,
    pub peers: PeerPolicy,
    pub transfer_lifetime: Duration,
}

pub struct Registry {
    /// Tells this run of the server from any other at the same address.
    pub id: u128,
    /// Each with what this machine calls it.
    pub devices: Vec<(String, Backend)>,
    pub settings: Settings,
    pub exports: Exports,
    pub peers: Peers,
    pub errors: ErrorLog,
    pub evictable: Arc<EvictableSessions>,
    started: Instant,
    state: Mutex<State>,
    /// A session has ended or passed its grace period, or a drain has begun.
    changed: Event,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<u64, Arc<Entry>>,
    admitted: u64,
    user_budgets: HashMap<String, MemoryBudget>,
    /// By user and device.
    memory_shares: HashMap<(String, usize), MemoryBudget>,
    /// The counts of the sessions that have ended.
    past: ServerStatus,
    /// The latest of those, by key, with their causes.
    ends: VecDeque<(SessionKey, Error)>,
    draining_since: Option<Instant>,
    closing: bool,
}

impl State {
    fn sessions(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.entries.values().filter(|entry| entry.session.is_some())
    }
}

fn is_served(entry: &Arc<Entry>) -> bool {
    entry.is_served.load(Ordering::SeqCst)
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::EndedByOperator, "session lost: the server was shut down")
}

impl Registry {
    pub fn new(
        devices: Vec<(String, Backend)>,
        settings: Settings,
        peers: Peers,
    ) -> tensor_ir::Result<Self> {
        let evictable = Arc::<EvictableSessions>::default();
        for (_, backend) in &devices {
            backend.budget().reclaim_from(Arc::<EvictableSessions>::downgrade(&evictable));
        }
        Ok(Self {
            id: u128::from_le_bytes(tensor_platform::random_bytes()?),
            devices,
            exports: Exports::new(settings.transfer_lifetime),
            peers,
            errors: ErrorLog::default(),
            evictable,
            settings,
            started: Instant::now(),
            state: Mutex::default(),
            changed: Event::new(),
        })
    }

    /// What the authorizer grants, if the server has one.
    pub fn authorize(&self, request: &AccessRequest) -> Option<Grant> {
        self.settings.authorizer.as_ref().map_or(Some(Grant::new("")), |it| it.authorize(request))
    }

    pub fn is_draining(&self) -> bool {
        self.state.lock().draining_since.is_some()
    }

    /// Admits a session on `device`. The second result gives the links on which it goes on.
    pub async fn admit_session(
        self: &Arc<Self>,
        device: usize,
        label: &str,
        grant: Grant,
        peer: Peer,
    ) -> Result<(SessionGuard, mpsc::Receiver<NewLink>), Refusal> {
        loop {
            match self.try_admit_session(device, label, grant.clone(), peer.clone()) {
                Err(Refusal::Full) => {}
                admitted => return admitted,
            }
            if !self.free_a_slot(&grant).await {
                return self.try_admit_session(device, label, grant, peer);
            }
        }
    }

    fn try_admit_session(
        self: &Arc<Self>,
        device: usize,
        label: &str,
        grant: Grant,
        peer: Peer,
    ) -> Result<(SessionGuard, mpsc::Receiver<NewLink>), Refusal> {
        let (_, backend) = self
            .devices
            .get(device)
            .ok_or(Refusal::NoSuchDevice { count: self.devices.len() as u64 })?;
        let Limits { token_memory_limit, session_memory_limit, .. } = self.settings.limits;
        let key =
            SessionKey(tensor_platform::random_bytes().map_err(|cause| Refusal::Failed { cause })?);
        let (mut state, (new_links, links)) = (self.state.lock(), mpsc::channel(2));
        let share = self.memory_share(&mut state, &grant, device);
        state.user_budgets.retain(|_, budget| !budget.is_alone());
        let user = state
            .user_budgets
            .entry(grant.user.clone())
            .or_insert_with(|| MemoryBudget::of("token", token_memory_limit, &[]));
        let around = Vec::from_iter([&*user].into_iter().chain(&share).chain([backend.budget()]));
        let budget = MemoryBudget::of("session", session_memory_limit, &around);
        let of_token = state.sessions().filter(|it| it.grant.user == grant.user).count();
        let window = super::queues::reserve_session(&budget, of_token, state.sessions().count());
        let session = SessionEntry {
            device,
            label: tensor_ir::printable(&String::from_iter(label.chars().take(LABEL_LEN))),
            key,
            budget,
            _least_window: window.ok_or(Refusal::Full)?,
            new_links,
            connected: true.into(),
            ops: 0.into(),
            channel: OnceLock::new(),
        };
        Ok((self.admit(&mut state, Some(session), grant, peer)?, links))
    }

    /// Admits a link from another server, which has a transfer token of the session `exporter` and ends
    /// with that one's token. Such links have slots of their own, by the rules for sessions.
    pub fn admit_server(
        self: &Arc<Self>,
        peer: Peer,
        exporter: u64,
    ) -> Result<SessionGuard, Refusal> {
        let mut state = self.state.lock();
        let grant = state.entries.get(&exporter).ok_or(Refusal::Unauthorized)?.grant.clone();
        self.admit(&mut state, None, grant, peer)
    }

    fn admit(
        self: &Arc<Self>,
        state: &mut State,
        session: Option<SessionEntry>,
        grant: Grant,
        peer: Peer,
    ) -> Result<SessionGuard, Refusal> {
        let alike =
            state.entries.values().filter(|entry| entry.session.is_some() == session.is_some());
        // During a drain, the sessions that are left may still move their tensors away.
        if state.closing || (state.draining_since.is_some() && session.is_some()) {
            return Err(Refusal::Other { reason: "the server is shutting down".into() });
        } else if !self.claim(&grant).fits(alike.map(|entry| &entry.grant)) {
            return Err(Refusal::Full);
        }
        state.admitted += 1;
        let (id, peer, opened) = (state.admitted, Mutex::new(peer), Instant::now());
        let entry = Arc::new(Entry {
            id,
            errors: self.errors.of(&grant, Some(id), session.as_ref().map_or("", |it| &it.label)),
            grant,
            peer,
            session,
            opened,
            exchange: OnceLock::new(),
            ended: OnceLock::new(),
            is_served: true.into(),
        });
        state.entries.insert(id, entry.clone());
        Ok(SessionGuard { registry: self.clone(), entry })
    }

    /// Gives `entry` its exchange, and tells that what it has missed.
    pub fn attach(&self, entry: &Entry, exchange: &Arc<Exchange>) {
        let state = self.state.lock();
        entry.exchange.get_or_init(|| exchange.clone());
        entry.ended.get().into_iter().for_each(|cause| exchange.connection.end(cause.clone()));
        state.draining_since.into_iter().for_each(|since| self.tell_deadline(entry, since));
    }

    /// Says that `entry` has no link any more, though its last op may still run.
    pub fn served(&self, entry: &Entry) {
        entry.is_served.store(false, Ordering::SeqCst);
        self.changed.notify(usize::MAX);
    }

    /// Says that `entry` has had no link for its grace period.
    pub fn mark_evictable(&self, entry: &Arc<Entry>) {
        self.evictable.add(entry);
        self.changed.notify(usize::MAX);
    }

    pub fn leave(&self, entry: &Entry) {
        let mut state = self.state.lock();
        let _dropped_after_the_lock = state.entries.remove(&entry.id);
        add_counts(&mut state.past, &entry.status());
        if state.ends.len() == REMEMBERED_ENDS {
            state.ends.pop_front();
        }
        state.ends.extend(entry.session.as_ref().map(|it| it.key).zip(entry.end_cause()));
        drop(state);
        self.evictable.remove(entry);
        self.changed.notify(usize::MAX);
    }

    /// The open session that has this key, or why there is none.
    pub fn find(&self, key: SessionKey) -> Result<Arc<Entry>, Error> {
        let state = self.state.lock();
        if let Some(entry) =
            state.entries.values().find(|it| it.session.as_ref().is_some_and(|it| it.key == key))
        {
            return entry.end_cause().map_or(Ok(entry.clone()), Err);
        }
        let cause =
            state.ends.iter().find(|(ended, _)| *ended == key).map(|(_, cause)| cause.clone());
        Err(cause
            .unwrap_or_else(|| lost("the server no longer knows it, and may have been restarted")))
    }

    /// Ends the entries that are `chosen`, and counts the sessions among them.
    pub fn end(&self, cause: &Error, chosen: impl Fn(&Entry) -> bool) -> usize {
        let state = self.state.lock();
        let entries: Vec<_> = state
            .entries
            .values()
            .filter(|it| chosen(it) && it.end_cause().is_none())
            .cloned()
            .collect();
        entries.iter().for_each(|entry| drop(entry.ended.set(cause.clone())));
        drop(state);
        entries
            .iter()
            .filter_map(|entry| entry.exchange.get())
            .for_each(|it| it.connection.end(cause.clone()));
        entries.iter().filter(|entry| entry.session.is_some()).count()
    }

    /// Refuses new sessions from now on, and tells the others their deadline.
    pub fn drain(&self) {
        let mut state = self.state.lock();
        let since = *state.draining_since.get_or_insert_with(Instant::now);
        tracing::info!(sessions = state.sessions().count(), deadline = ?self.settings.limits.drain, "draining");
        state.sessions().for_each(|entry| self.tell_deadline(entry, since));
        self.changed.notify(usize::MAX);
    }

    fn tell_deadline(&self, entry: &Entry, since: Instant) {
        if let Some(exchange) = entry.exchange.get().filter(|_| entry.session.is_some()) {
            let left = self.settings.limits.drain.saturating_sub(since.elapsed());
            let millis = left.as_millis().try_into().unwrap_or(u64::MAX);
            exchange.connection.queue(Message::Draining { millis }, Bytes::new());
            exchange.connection.flush();
        }
    }

    /// Resolves once a drain has left no session within its grace period, or has reached its deadline.
    pub async fn drained(&self) {
        self.until(|state| state.draining_since.is_some()).await;
        let is_awaited = |entry: &Arc<Entry>| is_served(entry) && !self.evictable.holds(entry);
        tensor_platform::within(
            self.settings.limits.drain,
            self.until(|state| !state.sessions().any(is_awaited)),
        )
        .await;
    }

    /// Ends every session, and resolves when all are gone.
    pub async fn close(&self) {
        self.state.lock().closing = true;
        self.peers.close(&shutting_down());
        self.end(&shutting_down(), |_| true);
        self.until(|state| !state.entries.values().any(is_served)).await;
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.listen();
            if holds(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// The status as `viewer` may see it; all of it for none.
    pub fn status(&self, viewer: Option<&Grant>) -> ServerStatus {
        let state = self.state.lock();
        let mut status = state.past.clone();
        for entry in state.entries.values() {
            let mut session = entry.status();
            add_counts(&mut status, &session);
            if entry.session.is_some()
                && viewer.is_none_or(|it| it.admin || it.user == entry.grant.user)
            {
                let token = state.user_budgets.get(&entry.grant.user);
                session.token_memory_used_bytes = token.map_or(0, MemoryBudget::used);
                status.session_list.push(session);
            }
        }
        status.sessions = state.sessions().count() as u64;
        status.server_links = state.entries.len() as u64 - status.sessions;
        status.draining = state.draining_since.is_some();
        drop(state);
        // A server that lets anyone in has one user, and no admin.
        (status.errors, status.recent_errors) =
            self.errors.read(viewer.filter(|_| self.settings.authorizer.is_some()));
        for (_, backend) in &self.devices {
            let mut device = DeviceStatus::default();
            device.name = backend.info().name().to_owned();
            device.memory_used_bytes = backend.budget().used();
            device.memory_limit_bytes = backend.budget().limit();
            status.devices.push(device);
        }
        status.memory_used_bytes =
            status.devices.iter().map(|device| device.memory_used_bytes).sum();
        (status.store_used_bytes, status.store_limit_bytes) =
            self.settings.store.as_ref().map_or((0, 0), |store| (store.used(), store.limit()));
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
