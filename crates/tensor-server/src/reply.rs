//! Sends the answer to a client's question.

use std::sync::Arc;

use bytes::Bytes;
use tensor_comm::COPIED_PER_FRAME;
use tensor_compute::{Answer, Reply, Request};
use tensor_ir::Result;
use tensor_protocol::{ACK_BYTES, Exchange, Message};

use crate::errors::ErrorLog;
use crate::queues::Queues;

/// About what a reply's messages take until they are acknowledged, apart from their bytes.
const REPLY: u64 = 512;
/// What more an error or the counters may take.
const LONG_ANSWER: u64 = 2048;

/// What a session's replies go through.
#[derive(Clone)]
pub struct Replies {
    pub exchange: Arc<Exchange>,
    pub queues: Arc<Queues>,
    pub errors: ErrorLog,
}

/// Answers a query from the session's own thread.
pub struct WireReply {
    replies: Replies,
    request: u64,
    admitted: bool,
    /// The bytes that the connection and its link keep copies of.
    copied: u64,
}

impl Replies {
    pub fn to(&self, request: u64) -> Box<WireReply> {
        Box::new(WireReply { replies: self.clone(), request, admitted: false, copied: 0 })
    }
}

impl WireReply {
    /// Holds the session up while earlier replies have not left, so a client that never reads
    /// makes nothing grow.
    fn wait_for_room(&mut self) {
        if std::mem::replace(&mut self.admitted, true) {
            return;
        }
        let Replies { exchange, queues, .. } = &self.replies;
        let connection = &exchange.connection;
        let is_short_of_memory = !queues.has_room_to_reply();
        if is_short_of_memory {
            // A client that only waits would acknowledge a few small replies at its next keep-alive.
            connection.queue(Message::AckRequest, Bytes::new());
            connection.flush();
        }
        if is_short_of_memory || connection.has_room() == Ok(false) {
            let room = async {
                queues.room_to_reply().await;
                connection.room().await
            };
            let _ = tensor_platform::block_on(connection.while_open(room), None, "");
        }
    }

    /// As [`data`](Reply::data), for bytes that are no tensor's and so do not count yet.
    pub fn uncounted_data(&mut self, bytes: Vec<u8>) -> Result<()> {
        self.wait_for_room();
        let len = bytes.len() as u64;
        self.replies.queues.check_reply(len)?;
        self.data(self.replies.queues.counting(bytes.into(), len));
        Ok(())
    }
}

impl Reply for WireReply {
    fn data(&mut self, mut bytes: Bytes) {
        self.wait_for_room();
        while !bytes.is_empty() {
            let chunk = bytes.split_to(bytes.len().min(Request::CHUNK));
            self.copied += chunk.len().min(COPIED_PER_FRAME) as u64;
            if chunk.len() < ACK_BYTES {
                self.copied += chunk.len() as u64;
            }
            let message = Message::Data { request: self.request, len: chunk.len() as u32 };
            self.replies.exchange.connection.queue(message, chunk);
        }
    }

    fn finish(mut self: Box<Self>, answer: Result<Answer>) {
        if let Err(cause) = &answer {
            self.replies.errors.add_failure(cause);
        }
        self.wait_for_room();
        let Replies { exchange, queues, .. } = &self.replies;
        let long = if answer == Ok(Answer::Done) { 0 } else { LONG_ANSWER };
        // It is acknowledged after the bytes, so it can count for those.
        let counted = queues.counting(Bytes::new(), REPLY + long + self.copied);
        exchange.connection.queue(Message::Done { request: self.request, answer }, counted);
        exchange.connection.flush();
    }
}
