//! Serves a link that was let in; and a session on one link after another, until it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tensor_comm::{FrameSource, Link};
use tensor_compute::Source;
use tensor_ir::Result;
use tensor_protocol::{
    Connection, Exchange, HandshakeReply, SessionLimits, Stop, WINDOWS, goodbye, lost,
};
use tokio::sync::mpsc::Receiver;

use crate::entry::{NewLink, SessionEntry, SessionGuard};
use crate::queues::Queues;
use crate::session::{MAX_FETCHES, Session};

/// Serves a new session, whose client takes `window`.
pub async fn serve_session(
    link: Link,
    new_links: Receiver<NewLink>,
    guard: SessionGuard,
    limits: SessionLimits,
    window: u64,
) {
    let guard = Arc::new(guard);
    let (Link { mut sink, source, .. }, registry) = (link, &guard.registry);
    let Some(entry) = &guard.entry.session else { return };
    let backend =
        registry.devices[entry.device].1.limited(entry.budget.clone(), limits.max_tensors);
    let welcome = HandshakeReply::Welcome {
        limits,
        key: entry.key,
        server: registry.id,
        devices: registry.devices.iter().map(|(label, _)| label.clone()).collect(),
        info: backend.info().clone(),
        has_store: registry.settings.store.is_some(),
    };
    sink.push(welcome.encode());
    let windows = [limits.window, window.clamp(*WINDOWS.start(), limits.window)];
    let exchange = Exchange::new(Connection::new(sink, limits, windows));
    registry.attach(&guard.entry, &exchange);

    let (credit, connection, mut source) = (exchange.clone(), &exchange.connection, Some(source));
    // The session's thread keeps the guard, so the limit on sessions bounds those threads too.
    let kept = guard.clone();
    let queues = Queues::new(entry.budget.clone(), limits.window);
    let counted = queues.clone();
    let done = move |cost| {
        let _ = &kept;
        counted.done(cost);
        credit.connection.consume(cost);
    };
    match backend.open(done) {
        Ok(channel) => {
            let channel = entry.channel.get_or_init(|| channel);
            let mut links = Links { guard: &guard, entry, connection, new_links, attempt: 0 };
            links
                .run(&mut Session::new(&guard, entry, &exchange, queues, channel), &mut source)
                .await;
            channel.stop();
        }
        Err(cause) => connection.end(cause),
    }
    let cause = connection.ended().await;
    tracing::info!(session = guard.entry.id, %cause, "session ended");
    if cause != goodbye() {
        guard.entry.errors.add(&cause);
    }
    if let Some(mut source) = source {
        connection.linger(&mut *source).await;
    }
    entry.connected.store(false, Ordering::Relaxed);
    registry.served(&guard.entry);
}

struct Links<'a> {
    guard: &'a SessionGuard,
    entry: &'a SessionEntry,
    connection: &'a Connection,
    new_links: Receiver<NewLink>,
    /// That of the latest link.
    attempt: u64,
}

impl Links<'_> {
    /// Returns once the session has ended, with its last link's `source` if that is still up.
    async fn run(&mut self, session: &mut Session<'_>, source: &mut Option<Box<dyn FrameSource>>) {
        let (connection, id) = (self.connection, self.guard.entry.id);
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
                    link.sink.push(HandshakeReply::Resumed { received }.encode());
                    connection.resume(link.sink, peer_received);
                    (*source, *self.guard.entry.peer.lock()) = (Some(link.source), link.peer);
                    self.entry.connected.store(true, Ordering::Relaxed);
                    tracing::debug!(session = id, "session resumed");
                }
                Err(cause) => connection.end(cause),
            }
        }
    }

    /// The next link, if it comes in time. Past the grace period, others may end the session.
    async fn wait_for_client(&mut self) -> Result<NewLink> {
        let SessionGuard { registry, entry } = self.guard;
        let grace = self.connection.limits.grace;
        let max_grace = registry.settings.limits.max_grace;
        if let Some(new) = tensor_platform::within(grace, self.next()).await {
            return Ok(new);
        }
        registry.mark_evictable(entry);
        tracing::info!(session = entry.id, "session is past its grace period");
        let new = tensor_platform::within(max_grace.saturating_sub(grace), self.next()).await;
        new.inspect(|_| registry.evictable.resumed(entry)).ok_or_else(|| {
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

/// Gives another server the pinned bytes that it has transfer tokens for, and nothing else.
pub async fn serve_transfers(link: Link, guard: SessionGuard) {
    let (Link { mut sink, mut source, .. }, limits) =
        (link, guard.registry.settings.limits.for_session(None));
    sink.push(HandshakeReply::Transfers { limits }.encode());
    let exchange = Exchange::new(Connection::new(sink, limits, [0, 0]));
    guard.registry.attach(&guard.entry, &exchange);
    let handle = |message, payload| {
        exchange.receive(message, payload, MAX_FETCHES, |transfer_token, offset, len| {
            let registry = guard.registry.clone();
            Box::pin(async move {
                registry.exports.for_bearer(transfer_token).await?.fetch(offset, len).await
            })
        })
    };
    exchange.connection.run_once(&mut *source, handle).await;
}
