//! An open session, on the server: turns messages into work for its thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use parking_lot::Mutex;
use tensor_compute::{ComputeChannel, MpscComputeChannel};
use tensor_ir::{Query, Request, Result, Routes};

use super::exports::OwnExports;
use super::import::Import;
use super::reply::WireReply;
use super::seat::{Seat, SessionEntry};
use super::weights::Loads;
use crate::exchange::Exchange;
use crate::protocol::{Message, violation};

/// How many chunks a peer may ask for at once. Answers are slices of pinned bytes, not copies.
pub const MAX_FETCHES: usize = 4096;

pub struct Session<'a> {
    seat: &'a Seat,
    entry: &'a SessionEntry,
    exchange: &'a Arc<Exchange>,
    channel: &'a MpscComputeChannel,
    exports: OwnExports<'a>,
    loads: Option<Arc<Mutex<Loads>>>,
}

impl<'a> Session<'a> {
    pub fn new(
        seat: &'a Seat,
        entry: &'a SessionEntry,
        exchange: &'a Arc<Exchange>,
        channel: &'a MpscComputeChannel,
    ) -> Self {
        let loads = |store| {
            Arc::new(Mutex::new(Loads::new(
                store,
                seat.entry.grant.clone(),
                exchange.clone(),
                seat.entry.errors.clone(),
            )))
        };
        let loads = seat.registry.settings.store.clone().map(loads);
        Self {
            seat,
            entry,
            exchange,
            channel,
            exports: OwnExports::new(&seat.registry.exports, seat.entry.id),
            loads,
        }
    }

    /// Takes a message. The client's credit bounds the channel's queue, so this never waits.
    pub fn handle(&mut self, message: Message, data: Bytes) -> Result<()> {
        self.request_for(message, data)
            .map(|it| it.into_iter().for_each(|it| self.channel.push(it)))
    }

    /// What the session's thread has to do for a message, if anything.
    fn request_for(&mut self, message: Message, data: Bytes) -> Result<Option<Request>> {
        let (Seat { registry, entry }, exchange) = (self.seat, self.exchange);
        let reply = |request| WireReply::new(exchange, &entry.errors, request);
        Ok(Some(match message {
            Message::Execute { batch } => {
                self.entry.ops.fetch_add(batch.len() as u64, Ordering::Relaxed);
                Request::Execute(batch)
            }
            Message::Create { id, dims, dtype, .. } => Request::Create { id, dims, dtype, data },
            Message::Empty { id, dims, dtype } => Request::Empty { id, dims, dtype },
            Message::Write { id, offset, .. } => Request::Write { id, offset, data },
            Message::Query { request, query } => Request::Query { query, reply: reply(request) },
            Message::Export { id, capability } => {
                Request::Query { query: Query::Read { id }, reply: self.exports.pin(capability)? }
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
            Message::Release { capability } => {
                self.exports.release(capability);
                exchange.connection.consume(Request::BASE_COST);
                return Ok(None);
            }
            message => {
                let (registry, session) = (registry.clone(), entry.id);
                exchange.receive(message, data, MAX_FETCHES, |capability, offset, len| {
                    Box::pin(async move {
                        registry.exports.for_owner(session, capability, offset, len).await
                    })
                })?;
                return Ok(None);
            }
        }))
    }
}
