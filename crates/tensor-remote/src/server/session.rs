//! An open session, on the server: turns messages into requests, and replies into messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tensor_comm::Link;
use tensor_compute::ComputeChannel;
use tensor_ir::{Answer, Reply, Request, Result};
use tensor_router::platform;

use super::registry::Seat;
use crate::connection::Connection;
use crate::protocol::{Message, Verdict, WINDOW, violation};

pub async fn serve(link: Link, seat: Seat, version: u16, peer_window: u64) {
    let (Link { mut sink, mut source, peer }, entry) = (link, &seat.entry);
    let (devices, backend) =
        (seat.registry.devices.len() as u64, &seat.registry.devices[entry.device]);
    let info = backend.info().clone();
    sink.push(
        Verdict::Welcome { version, features: Vec::new(), window: WINDOW, devices, info }.encode(),
    );
    let connection = Arc::new(Connection::new(sink, peer_window));
    seat.attach(&connection);
    tracing::info!(session = entry.id, %peer, device = entry.device, "session opened");

    let credit = connection.clone();
    match backend.open(move |cost| credit.consume(cost)) {
        Ok(channel) => {
            let handle = |message, payload| {
                let request = into_request(message, payload, &connection)?;
                if let Request::Execute(batch) = &request {
                    entry.ops.fetch_add(batch.len() as u64, Ordering::Relaxed);
                }
                // The client's credit bounds this queue, so the link is always read.
                channel.push(request);
                Ok(())
            };
            let cause = connection.run(&mut *source, handle).await;
            channel.stop();
            tracing::info!(session = entry.id, %cause, "session ended");
        }
        Err(cause) => connection.end(cause),
    }
    connection.linger(&mut *source).await;
}

fn into_request(message: Message, data: Bytes, connection: &Arc<Connection>) -> Result<Request> {
    Ok(match message {
        Message::Execute { batch } => Request::Execute(batch),
        Message::Create { id, dims, dtype, .. } => Request::Create { id, dims, dtype, data },
        Message::Empty { id, dims, dtype } => Request::Empty { id, dims, dtype },
        Message::Write { id, offset, .. } => Request::Write { id, offset, data },
        Message::Query { request, query } => Request::Query {
            query,
            reply: Box::new(WireReply { connection: connection.clone(), request, admitted: false }),
        },
        _ => return Err(violation("a client sent a reply")),
    })
}

/// Answers a query from the session's own thread.
struct WireReply {
    connection: Arc<Connection>,
    request: u64,
    admitted: bool,
}

impl WireReply {
    /// Holds the session up while earlier replies have not left, so a client that never reads
    /// makes nothing grow.
    fn wait_for_turn(&mut self) {
        if !std::mem::replace(&mut self.admitted, true) && self.connection.has_room() == Ok(false) {
            let _ = platform::block_on(self.connection.room(), None, "");
        }
    }
}

impl Reply for WireReply {
    fn data(&mut self, mut bytes: Bytes) {
        self.wait_for_turn();
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(Request::CHUNK));
            self.connection
                .queue(Message::Data { request: self.request, len: chunk.len() as u32 }, chunk);
        }
    }

    fn finish(mut self: Box<Self>, answer: Result<Answer>) {
        self.wait_for_turn();
        self.connection.queue(Message::Done { request: self.request, answer }, Bytes::new());
        self.connection.flush();
    }
}
