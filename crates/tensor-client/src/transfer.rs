//! The client's part in a move: it makes the transfer token, and keeps the source's bytes pinned
//! until the destination has them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tensor_comm::Address;
use tensor_compute::{Answer, Fetch, Reply, Routes, Source, Ticket, TransferToken};
use tensor_ir::{Result, TensorId};
use tensor_protocol::Message;

use crate::session::Session;

/// Bytes that a server has pinned.
struct Exported {
    session: Arc<Session>,
    transfer_token: TransferToken,
}

impl Source for Exported {
    fn fetch(&self, offset: u64, len: u32) -> Fetch {
        let (chunk, session) =
            (self.session.exchange.fetch(self.transfer_token, offset, len), self.session.clone());
        Box::pin(async move {
            chunk.await.map_err(|cause| {
                session
                    .connection()
                    .has_room()
                    .map_or_else(|ended| session.explain(&ended), |_| cause)
            })
        })
    }

    fn ticket(&self) -> Option<Ticket> {
        let address = self.session.target.address.to_string();
        let ticket =
            Ticket { address, server: self.session.server, transfer_token: self.transfer_token };
        Some(ticket).filter(|ticket| ticket.address.len() <= Address::MAX_LEN)
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        self.session
            .connection()
            .queue(Message::Release { transfer_token: self.transfer_token }, Bytes::new());
        self.session.connection().flush();
    }
}

/// An import that a server has not finished.
struct Importing {
    session: Arc<Session>,
    offered_as: Option<TransferToken>,
    source: Arc<dyn Source>,
    reply: Box<dyn Reply>,
}

impl Reply for Importing {
    fn data(&mut self, _: Bytes) {}

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        let Self { session, offered_as, source, reply } = *self;
        let offered =
            offered_as.and_then(|transfer_token| session.offered.lock().remove(&transfer_token));
        drop((offered, source));
        if let Ok(Answer::Moved { route }) = answer {
            session.moves[route as usize].fetch_add(1, Ordering::Relaxed);
        }
        reply.finish(answer);
    }
}

impl Session {
    pub fn export(self: &Arc<Self>, id: TensorId) -> Result<Arc<dyn Source>> {
        let transfer_token = TransferToken(tensor_platform::random_bytes()?);
        self.connection().queue(Message::Export { id, transfer_token }, Bytes::new());
        Ok(Arc::new(Exported { session: self.clone(), transfer_token }))
    }

    /// What an `Import` tells the server of `source`, and the reply that ends the offer.
    pub(crate) fn offer(
        self: &Arc<Self>,
        source: Arc<dyn Source>,
        routes: Routes,
        reply: Box<dyn Reply>,
    ) -> (Option<Ticket>, Option<TransferToken>, Box<dyn Reply>) {
        let ticket = source.ticket();
        let offered_as = tensor_platform::random_bytes().ok().map(TransferToken);
        if let Some(transfer_token) = offered_as {
            self.offered.lock().insert(transfer_token, source.clone());
        }
        // Within one server nothing is dialled or relayed, whatever the routes.
        let ticket = ticket.filter(|ticket| routes.direct || ticket.server == self.server);
        (
            ticket,
            offered_as,
            Box::new(Importing { session: self.clone(), offered_as, source, reply }),
        )
    }
}
