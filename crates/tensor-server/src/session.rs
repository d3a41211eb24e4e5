//! An open session, on the server: turns messages into work for its thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use parking_lot::Mutex;
use tensor_compute::{ComputeChannel, MpscComputeChannel, Query, Request, Routes};
use tensor_ir::Result;
use tensor_protocol::{Exchange, LEAST_WINDOW, Message, violation};

use crate::entry::{SessionEntry, SessionGuard};
use crate::exports::SessionExports;
use crate::import::Import;
use crate::queues::Queues;
use crate::reply::Replies;
use crate::weights::Loads;

/// How many chunks a peer may ask for at once. Answers are slices of pinned bytes, not copies.
pub const MAX_FETCHES: usize = 4096;
/// About the bytes that it takes to keep track of an export, or of a fetch.
const TRANSFER: u64 = 1024;

pub struct Session<'a> {
    guard: &'a SessionGuard,
    entry: &'a SessionEntry,
    replies: Replies,
    channel: &'a MpscComputeChannel,
    exports: SessionExports<'a>,
    loads: Option<Arc<Mutex<Loads>>>,
}

impl<'a> Session<'a> {
    pub fn new(
        guard: &'a SessionGuard,
        entry: &'a SessionEntry,
        exchange: &Arc<Exchange>,
        queues: Arc<Queues>,
        channel: &'a MpscComputeChannel,
    ) -> Self {
        exchange.connection.expect_window(LEAST_WINDOW);
        let errors = guard.entry.errors.clone();
        let replies = Replies { exchange: exchange.clone(), queues, errors };
        let loads = |store| Loads::new(store, guard.entry.grant.clone(), replies.clone());
        let loads = guard.registry.settings.store.clone().map(|it| Arc::new(Mutex::new(loads(it))));
        Self {
            guard,
            entry,
            replies,
            channel,
            exports: SessionExports::new(&guard.registry.exports, guard.entry.id),
            loads,
        }
    }

    /// Takes a message. The client's credit bounds the channel's queue, so this never waits.
    pub fn handle(&mut self, message: Message, data: Bytes) -> Result<()> {
        self.replies.queues.arrive(&message)?;
        self.request_for(message, data)
            .map(|it| it.into_iter().for_each(|it| self.channel.push(it)))
    }

    /// What the session's thread has to do for a message, if anything.
    fn request_for(&mut self, message: Message, data: Bytes) -> Result<Option<Request>> {
        let SessionGuard { registry, entry } = self.guard;
        let Replies { exchange, queues, .. } = &self.replies;
        let reply = |request| self.replies.to(request);
        Ok(Some(match message {
            Message::Execute { batch } => {
                self.entry.ops.fetch_add(batch.len() as u64, Ordering::Relaxed);
                Request::Execute(batch)
            }
            Message::Create { id, dims, dtype, .. } => Request::Create { id, dims, dtype, data },
            Message::Empty { id, dims, dtype } => Request::Empty { id, dims, dtype },
            Message::Write { id, offset, .. } => Request::Write { id, offset, data },
            Message::Query { request, query } => Request::Query { query, reply: reply(request) },
            Message::Export { id, transfer_token } => {
                let reply = self.exports.pin(transfer_token, queues.hold_transfer(TRANSFER)?)?;
                Request::Query { query: Query::Read { id }, reply }
            }
            Message::Import { request, id, dims, dtype, ticket, offered, through_client } => {
                let peer = entry.peer.lock().clone();
                let import = Import::new(
                    registry.clone(),
                    exchange.clone(),
                    &peer,
                    ticket,
                    offered,
                    through_client,
                );
                let reply = import.reporting_to(reply(request));
                Request::Import {
                    id,
                    dims,
                    dtype,
                    source: Arc::new(import),
                    routes: Routes::ANY,
                    reply,
                }
            }
            Message::Offer { .. }
            | Message::Load { .. }
            | Message::Block { .. }
            | Message::Loaded { .. }
            | Message::Published { .. } => {
                let loads = self
                    .loads
                    .clone()
                    .ok_or_else(|| violation("it asked for a store, and there is none"))?;
                self.channel.push_load(message.cost(), move |loader| {
                    loads.lock().handle(message, data, loader)
                });
                return Ok(None);
            }
            Message::Release { transfer_token } => {
                self.exports.release(transfer_token);
                queues.done(Request::BASE_COST);
                exchange.connection.consume(Request::BASE_COST);
                return Ok(None);
            }
            Message::WindowRequest { window: wanted } => {
                if exchange.connection.free_backlog() > MAX_FETCHES {
                    return Err(violation("it acknowledges nothing"));
                }
                let window = queues.grant(wanted);
                exchange.connection.expect_window(window);
                if wanted > LEAST_WINDOW {
                    exchange.connection.queue(Message::WindowUpdate { window }, Bytes::new());
                }
                return Ok(None);
            }
            message => {
                let (registry, session) = (registry.clone(), entry.id);
                let is_fetch = matches!(message, Message::Fetch { .. });
                let counted = is_fetch.then(|| queues.hold_transfer(TRANSFER)).transpose()?;
                exchange.receive(message, data, MAX_FETCHES, |transfer_token, offset, len| {
                    Box::pin(async move {
                        let _counted = counted;
                        registry.exports.for_owner(session, transfer_token, offset, len).await
                    })
                })?;
                return Ok(None);
            }
        }))
    }
}
