//! Sends the answer to a client's question.

use std::sync::Arc;

use bytes::Bytes;
use tensor_ir::{Answer, Reply, Request, Result};
use tensor_router::platform;

use super::errors::ErrorLog;
use crate::exchange::Exchange;
use crate::protocol::Message;

/// Answers a query from the session's own thread.
pub struct WireReply {
    exchange: Arc<Exchange>,
    errors: ErrorLog,
    request: u64,
    admitted: bool,
}

impl WireReply {
    pub fn new(exchange: &Arc<Exchange>, errors: &ErrorLog, request: u64) -> Box<Self> {
        Box::new(Self {
            exchange: exchange.clone(),
            errors: errors.clone(),
            request,
            admitted: false,
        })
    }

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
        if let Err(cause) = &answer {
            self.errors.add_failure(cause);
        }
        self.wait_for_turn();
        self.exchange
            .connection
            .queue(Message::Done { request: self.request, answer }, Bytes::new());
        self.exchange.connection.flush();
    }
}
