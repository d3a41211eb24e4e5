//! An open session, on the server: turns messages into requests, and replies into messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tensor_comm::Link;
use tensor_compute::ComputeChannel;
use tensor_ir::{Answer, Query, Reply, Request, Result, Routes, Source};
use tensor_router::platform;

use super::exports::OwnExports;
use super::import::Import;
use super::registry::Seat;
use crate::exchange::Exchange;
use crate::protocol::{Message, Verdict, WINDOW};

/// How many chunks a peer may ask for at once. Answers are slices of pinned bytes, not copies.
const MAX_FETCHES: usize = 4096;

pub async fn serve(link: Link, seat: Seat, version: u16, peer_window: u64) {
    let (Link { mut sink, mut source, .. }, registry) = (link, &seat.registry);
    let backend = &registry.devices[seat.entry.device.unwrap_or_default()].1;
    let (devices, info) =
        (registry.devices.iter().map(|(label, _)| label.clone()).collect(), backend.info().clone());
    sink.push(
        Verdict::Welcome {
            version,
            features: Vec::new(),
            window: WINDOW,
            server: registry.id,
            devices,
            info,
        }
        .encode(),
    );
    let exchange = Exchange::new(sink, peer_window);
    seat.attach(&exchange);

    let (credit, connection) = (exchange.clone(), &exchange.connection);
    match backend.open(move |cost| credit.connection.consume(cost)) {
        Ok(channel) => {
            let mut session = Session {
                seat: &seat,
                exchange: &exchange,
                exports: OwnExports::new(&registry.exports, seat.entry.id),
            };
            // The client's credit bounds the channel's queue, so the link is always read.
            let handle = |message, payload| {
                session
                    .request_for(message, payload)
                    .map(|it| it.into_iter().for_each(|it| channel.push(it)))
            };
            let cause = connection.run(&mut *source, handle).await;
            channel.stop();
            tracing::info!(session = seat.entry.id, %cause, "session ended");
        }
        Err(cause) => connection.end(cause),
    }
    connection.linger(&mut *source).await;
}

/// Gives another server the pinned bytes that it has capabilities for, and nothing else.
pub async fn serve_transfers(link: Link, seat: Seat, version: u16) {
    let Link { mut sink, mut source, .. } = link;
    sink.push(Verdict::Transfers { version }.encode());
    let exchange = Exchange::new(sink, WINDOW);
    seat.attach(&exchange);
    let handle = |message, payload| {
        exchange.receive(message, payload, MAX_FETCHES, |capability, offset, len| {
            let registry = seat.registry.clone();
            Box::pin(async move {
                registry.exports.for_bearer(capability).await?.fetch(offset, len).await
            })
        })
    };
    exchange.connection.run(&mut *source, handle).await;
    exchange.connection.linger(&mut *source).await;
}

struct Session<'a> {
    seat: &'a Seat,
    exchange: &'a Arc<Exchange>,
    exports: OwnExports<'a>,
}

impl Session<'_> {
    /// What the session's thread has to do for a message, if anything.
    fn request_for(&mut self, message: Message, data: Bytes) -> Result<Option<Request>> {
        let (Seat { registry, entry }, exchange) = (self.seat, self.exchange);
        let reply =
            |request| Box::new(WireReply { exchange: exchange.clone(), request, admitted: false });
        Ok(Some(match message {
            Message::Execute { batch } => {
                entry.ops.fetch_add(batch.len() as u64, Ordering::Relaxed);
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
                let import = Import::new(
                    registry.clone(),
                    exchange.clone(),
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

/// Answers a query from the session's own thread.
struct WireReply {
    exchange: Arc<Exchange>,
    request: u64,
    admitted: bool,
}

impl WireReply {
    /// Holds the session up while earlier replies have not left, so a client that never reads
    /// makes nothing grow.
    fn wait_for_turn(&mut self) {
        if !std::mem::replace(&mut self.admitted, true)
            && self.exchange.connection.has_room() == Ok(false)
        {
            let _ = platform::block_on(self.exchange.connection.room(), None, "");
        }
    }
}

impl Reply for WireReply {
    fn data(&mut self, mut bytes: Bytes) {
        self.wait_for_turn();
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(Request::CHUNK));
            self.exchange
                .connection
                .queue(Message::Data { request: self.request, len: chunk.len() as u32 }, chunk);
        }
    }

    fn finish(mut self: Box<Self>, answer: Result<Answer>) {
        self.wait_for_turn();
        self.exchange
            .connection
            .queue(Message::Done { request: self.request, answer }, Bytes::new());
        self.exchange.connection.flush();
    }
}
