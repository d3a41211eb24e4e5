//! Where a server gets the bytes of a tensor that a client moves to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures_channel::oneshot;
use tensor_comm::{DialRule, Peer};
use tensor_compute::{Answer, Fetch, Reply, Route, Source, Ticket, TransferToken};
use tensor_ir::{Error, ErrorKind, Result};
use tensor_protocol::{ConnectError, Exchange, no_such_transfer};

use crate::registry::Registry;

/// How many links to the source may break under one chunk, before that way is given up.
const LINKS_PER_CHUNK: usize = 20;

/// Tries the ticket, and turns to the client for good once that fails.
#[derive(Clone)]
pub struct Import(Arc<Sources>);

struct Sources {
    registry: Arc<Registry>,
    client: Arc<Exchange>,
    rule: DialRule,
    ticket: Option<Ticket>,
    offered: Option<TransferToken>,
    through_client: bool,
    relaying: AtomicBool,
}

impl Import {
    pub fn new(
        registry: Arc<Registry>,
        client: Arc<Exchange>,
        peer: &Peer,
        ticket: Option<Ticket>,
        offered: Option<TransferToken>,
        through_client: bool,
    ) -> Self {
        let rule = registry.settings.peers.rule_for(peer, client.connection.path());
        Self(Arc::new(Sources {
            registry,
            client,
            rule,
            relaying: AtomicBool::new(ticket.is_none()),
            ticket,
            offered,
            through_client,
        }))
    }

    /// `reply`, made to tell the route that was taken.
    pub fn reporting_to(&self, reply: Box<dyn Reply>) -> Box<dyn Reply> {
        Box::new(Reporting(self.clone(), reply))
    }
}

impl Sources {
    async fn by_ticket(&self, ticket: &Ticket, offset: u64, len: u32) -> Result<Bytes> {
        let Registry { id, exports, peers, settings, .. } = &*self.registry;
        if ticket.server == *id {
            return exports.for_bearer(ticket.transfer_token).await?.fetch(offset, len).await;
        }
        // A fetch changes nothing, so one whose link breaks is asked again on a new one.
        let mut tries = 0;
        loop {
            let link = match peers.link(&settings.peers, self.rule, ticket)?.await {
                Err(ConnectError::Unauthorized { .. }) => return Err(no_such_transfer()),
                link => link?,
            };
            tries += 1;
            match link.fetch(ticket.transfer_token, offset, len).await {
                Err(_) if tries < LINKS_PER_CHUNK && link.connection.has_room().is_err() => {}
                fetched => return fetched,
            }
        }
    }

    async fn by_client(&self, offset: u64, len: u32) -> Result<Bytes> {
        self.client.fetch(self.offered.ok_or_else(no_such_transfer)?, offset, len).await
    }

    async fn chunk(&self, offset: u64, len: u32) -> Result<Bytes> {
        if let Some(ticket) =
            self.ticket.as_ref().filter(|_| !self.relaying.load(Ordering::Relaxed))
        {
            let mut direct = self.by_ticket(ticket, offset, len).await;
            // The source waits only briefly for an export that another server asks for, which may be
            // behind a long upload. For its own client it waits until the export has come.
            if direct == Err(no_such_transfer()) && self.by_client(0, 0).await.is_ok() {
                direct = self.by_ticket(ticket, offset, len).await;
            }
            match direct {
                // If the tensor itself is poisoned, the client's way gives that cause too.
                Err(cause) if self.through_client => {
                    tracing::debug!(%cause, "a move goes through its client");
                    self.relaying.store(true, Ordering::Relaxed);
                }
                direct => return direct,
            }
        }
        self.by_client(offset, len).await
    }
}

impl Source for Import {
    fn fetch(&self, offset: u64, len: u32) -> Fetch {
        // As a task it goes on while the session's thread waits for an earlier chunk.
        let (sources, (mut sender, chunk)) = (self.0.clone(), oneshot::channel());
        let spawned = tensor_platform::spawn(async move {
            tokio::select! {
                fetched = sources.client.connection.while_open(sources.chunk(offset, len)) => drop(sender.send(fetched)),
                () = sender.cancellation() => {}
            }
        });
        let dropped = |_| Error::new(ErrorKind::Internal, "a fetch was dropped");
        Box::pin(async move { spawned.and(chunk.await.map_err(dropped)?) })
    }
}

struct Reporting(Import, Box<dyn Reply>);

impl Reply for Reporting {
    fn data(&mut self, _: Bytes) {}

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        let sources = &self.0.0;
        let route = match &sources.ticket {
            _ if sources.relaying.load(Ordering::Relaxed) => Route::ThroughClient,
            Some(ticket) if ticket.server == sources.registry.id => Route::InServer,
            _ => Route::Direct,
        };
        self.1.finish(answer.map(|_| Answer::Moved { route }));
    }
}
