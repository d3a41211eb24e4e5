//! Serves a link that was let in; and a session on one link after another, until it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tensor_comm::{FrameSource, Link};
use tensor_compute::Source;
use tensor_ir::Result;
use tensor_protocol::{Connection, Exchange, Stop, Terms, Verdict, WINDOWS, goodbye, lost};
use tokio::sync::mpsc::Receiver;

use crate::queues::Queues;
use crate::seat::{NewLink, Seat, SessionEntry};
use crate::session::{MAX_FETCHES, Session};

/// Serves a new session, whose client takes `window`.
pub async fn serve_session(
    link: Link,
    new_links: Receiver<NewLink>,
    seat: Seat,
    version: u16,
    terms: Terms,
    window: u64,
) {
    let seat = Arc::new(seat);
    let (Link { mut sink, source, .. }, registry) = (link, &seat.registry);
    let Some(entry) = &seat.entry.session else { return };
    let backend = registry.devices[entry.device].1.limited(entry.budget.clone(), terms.max_tensors);
    let store = registry.settings.store.iter().map(|_| Verdict::STORE);
    let welcome = Verdict::Welcome {
        version,
        features: store.chain([Verdict::PACING]).map(String::from).collect(),
        terms,
        key: entry.key,
        server: registry.id,
        devices: registry.devices.iter().map(|(label, _)| label.clone()).collect(),
        info: backend.info().clone(),
    };
    sink.push(welcome.encode());
    let windows = [terms.window, window.clamp(*WINDOWS.start(), terms.window)];
    let exchange = Exchange::new(Connection::new(sink, terms, windows));
    registry.attach(&seat.entry, &exchange);

    let (credit, connection, mut source) = (exchange.clone(), &exchange.connection, Some(source));
    // The session's thread keeps the seat, so the limit on sessions bounds those threads too.
    let kept = seat.clone();
    let queues = Queues::new(entry.budget.clone(), terms.window);
    let counted = queues.clone();
    let done = move |cost| {
        let _ = &kept;
        counted.done(cost);
        credit.connection.consume(cost);
    };
    match backend.open(done) {
        Ok(channel) => {
            let channel = entry.channel.get_or_init(|| channel);
            let mut links = Links { seat: &seat, entry, connection, new_links, attempt: 0 };
            links
                .run(&mut Session::new(&seat, entry, &exchange, queues, channel), &mut source)
                .await;
            channel.stop();
        }
        Err(cause) => connection.end(cause),
    }
    let cause = connection.ended().await;
    tracing::info!(session = seat.entry.id, %cause, "session ended");
    if cause != goodbye() {
        seat.entry.errors.add(&cause);
    }
    if let Some(mut source) = source {
        connection.linger(&mut *source).await;
    }
    entry.connected.store(false, Ordering::Relaxed);
    registry.served(&seat.entry);
}

struct Links<'a> {
    seat: &'a Seat,
    entry: &'a SessionEntry,
    connection: &'a Connection,
    new_links: Receiver<NewLink>,
    /// That of the latest link.
    attempt: u64,
}

impl Links<'_> {
    /// Returns once the session has ended, with its last link's `source` if that is still up.
    async fn run(&mut self, session: &mut Session<'_>, source: &mut Option<Box<dyn FrameSource>>) {
        let (connection, id) = (self.connection, self.seat.entry.id);
        while let Some(current) = source {
            // A client may give a link up before this side sees anything wrong with it.
            let new = tokio::select! {
                stop = connection.run(&mut **current, |message, payload| session.handle(message, payload)) => {
                    let Stop::Broken(cause) = stop else { return };
                    tracing::debug!(session = id, cause = tensor_ir::printable(&cause), "link lost");
                    None
                }
                new = self.next() => Some(new),
            };
            let received = connection.detach();
            *source = None;
            self.entry.connected.store(false, Ordering::Relaxed);
            let waited = async {
                match new {
                    Some(new) => Ok(new),
                    None => self.wait_for_client().await,
                }
            };
            match connection.while_open(waited).await {
                Ok(NewLink { mut link, received: peer_received, .. }) => {
                    link.sink.push(Verdict::Resumed { received }.encode());
                    connection.resume(link.sink, peer_received);
                    (*source, *self.seat.entry.peer.lock()) = (Some(link.source), link.peer);
                    self.entry.connected.store(true, Ordering::Relaxed);
                    tracing::debug!(session = id, "session resumed");
                }
                Err(cause) => connection.end(cause),
            }
        }
    }

    /// The next link, if it comes in time. Past the grace period, others may end the session.
    async fn wait_for_client(&mut self) -> Result<NewLink> {
        let Seat { registry, entry } = self.seat;
        let grace = self.connection.terms.grace;
        let max_grace = registry.settings.limits.max_grace;
        if let Some(new) = tensor_platform::within(grace, self.next()).await {
            return Ok(new);
        }
        registry.fall_asleep(entry);
        tracing::info!(session = entry.id, "session is past its grace period");
        let new = tensor_platform::within(max_grace.saturating_sub(grace), self.next()).await;
        new.inspect(|_| registry.sleepers.wake(entry)).ok_or_else(|| {
            lost(format_args!(
                "its link was down for longer than the longest grace period, {max_grace:?}"
            ))
        })
    }

    /// The next link that is newer than any so far.
    async fn next(&mut self) -> NewLink {
        while let Some(new) = self.new_links.recv().await {
            if new.attempt > self.attempt {
                self.attempt = new.attempt;
                return new;
            }
        }
        std::future::pending().await
    }
}

/// Gives another server the pinned bytes that it has capabilities for, and nothing else.
pub async fn serve_transfers(link: Link, seat: Seat, version: u16) {
    let (Link { mut sink, mut source, .. }, terms) =
        (link, seat.registry.settings.limits.terms(None));
    sink.push(Verdict::Transfers { version, terms }.encode());
    let exchange = Exchange::new(Connection::new(sink, terms, [0, 0]));
    seat.registry.attach(&seat.entry, &exchange);
    let handle = |message, payload| {
        exchange.receive(message, payload, MAX_FETCHES, |capability, offset, len| {
            let registry = seat.registry.clone();
            Box::pin(async move {
                registry.exports.for_bearer(capability).await?.fetch(offset, len).await
            })
        })
    };
    exchange.connection.run_once(&mut *source, handle).await;
}
