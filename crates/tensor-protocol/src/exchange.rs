//! Fetches over a connection, in both directions: asking for pinned bytes, and giving them out.
//!
//! The same three messages serve a link between two servers, and both legs of a relay.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_channel::oneshot;
use parking_lot::Mutex;
use tensor_compute::{Fetch, Request, TransferToken};
use tensor_ir::{Error, ErrorKind, Result};

use crate::{Connection, Message, lost, violation};

/// More fetches than any peer takes at once.
const MAX_ASKED: usize = 8192;

/// A connection with the fetches that are under way on it.
pub struct Exchange {
    /// What carries them.
    pub connection: Connection,
    asked: Mutex<Asked>,
    answering: AtomicUsize,
}

#[derive(Default)]
struct Asked {
    count: u64,
    unanswered: HashMap<u64, oneshot::Sender<Result<Bytes>>>,
}

impl Exchange {
    /// One with no fetch under way.
    pub fn new(connection: Connection) -> Arc<Self> {
        Arc::new(Self { connection, asked: Mutex::default(), answering: AtomicUsize::new(0) })
    }

    /// Asks the peer, now, for pinned bytes.
    pub fn fetch(self: &Arc<Self>, transfer_token: TransferToken, offset: u64, len: u32) -> Fetch {
        let (sender, answer) = oneshot::channel();
        let mut asked = self.asked.lock();
        asked.count += 1;
        let fetch = asked.count;
        asked.unanswered.insert(fetch, sender);
        let open = asked.unanswered.len().max(self.connection.free_backlog());
        drop(asked);
        if open > MAX_ASKED {
            self.connection.end(violation("it leaves fetches unanswered"));
        }
        self.connection.queue(Message::Fetch { fetch, transfer_token, offset, len }, Bytes::new());
        self.connection.flush();

        let exchange = self.clone();
        let dropped = |_| lost("a fetch was dropped");
        Box::pin(async move {
            exchange.connection.while_open(async { answer.await.map_err(dropped)? }).await
        })
    }

    /// How many fetches were ever asked here, if all are answered.
    pub fn answered_count(&self) -> Option<u64> {
        let asked = self.asked.lock();
        asked.unanswered.is_empty().then_some(asked.count)
    }

    /// Deals with a fetch, or the answer to one. `find` gives the bytes that the peer
    /// asks for, and it may ask for `limit` chunks at once.
    pub fn receive(
        self: &Arc<Self>,
        message: Message,
        payload: Bytes,
        limit: usize,
        find: impl FnOnce(TransferToken, u64, u32) -> Fetch,
    ) -> Result<()> {
        let (fetch, answer) = match message {
            Message::Chunk { fetch, .. } => (fetch, Ok(payload)),
            Message::NoChunk { fetch, cause } => (fetch, Err(cause)),
            Message::Fetch { fetch, transfer_token, offset, len }
                if len as usize <= Request::CHUNK =>
            {
                if self.answering.fetch_add(1, Ordering::Relaxed) + self.connection.free_backlog()
                    >= limit
                {
                    return Err(violation("it asked for too many chunks at once"));
                }
                return tensor_platform::spawn(
                    self.clone().answer(fetch, find(transfer_token, offset, len)),
                );
            }
            _ => return Err(violation("it sent a message that has no place here")),
        };
        let waiter = self
            .asked
            .lock()
            .unanswered
            .remove(&fetch)
            .ok_or_else(|| violation("it sent a chunk unasked"))?;
        let _ = waiter.send(answer);
        Ok(())
    }

    async fn answer(self: Arc<Self>, fetch: u64, chunk: Fetch) {
        let (message, payload) = match self.connection.while_open(chunk).await {
            Ok(bytes) => (Message::Chunk { fetch, len: bytes.len() as u32 }, bytes),
            Err(cause) => (Message::NoChunk { fetch, cause }, Bytes::new()),
        };
        self.answering.fetch_sub(1, Ordering::Relaxed);
        self.connection.queue(message, payload);
        self.connection.flush();
    }
}

/// The answer to a fetch whose transfer token is unknown, or no longer good.
pub fn no_such_transfer() -> Error {
    Error::new(ErrorKind::Connect, "the source knows no such transfer")
}
