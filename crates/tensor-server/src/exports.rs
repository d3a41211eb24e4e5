//! The bytes that a server's sessions have pinned for transfers.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use event_listener::Event;
use parking_lot::Mutex;
use tensor_compute::{Answer, Pinned, Reply, Source, TransferToken};
use tensor_ir::Result;
use tensor_protocol::{no_such_transfer, violation};

use crate::queues::Held;

/// The most transfers that one session has pinned at once.
const MAX_EXPORTS: usize = 1 << 16;
/// How long a transfer token that is not known yet is waited for: a fetch can overtake its export.
const EXPORT_WAIT: Duration = Duration::from_secs(3);

/// Every session's pinned bytes, by transfer token.
pub struct Exports {
    table: Mutex<HashMap<TransferToken, Export>>,
    added: Event,
    lifetime: Duration,
}

#[derive(Clone)]
struct Export {
    session: u64,
    bytes: Pinned,
    ready_since: Arc<OnceLock<Instant>>,
    _counted: Arc<Held>,
}

/// Notes when the read behind an export has run.
struct TimedReply(Box<dyn Reply>, Arc<OnceLock<Instant>>);

impl Reply for TimedReply {
    fn data(&mut self, bytes: Bytes) {
        self.0.data(bytes);
    }

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        self.1.get_or_init(Instant::now);
        self.0.finish(answer);
    }
}

impl Exports {
    pub fn new(lifetime: Duration) -> Self {
        Self { table: Mutex::default(), added: Event::new(), lifetime }
    }

    /// The bytes for anyone who holds the transfer token, until it expires.
    pub async fn for_bearer(&self, transfer_token: TransferToken) -> Result<Pinned> {
        self.unexpired(transfer_token).await.map(|export| export.bytes)
    }

    /// The session that has pinned those.
    pub async fn exporter(&self, transfer_token: TransferToken) -> Result<u64> {
        self.unexpired(transfer_token).await.map(|export| export.session)
    }

    async fn unexpired(&self, transfer_token: TransferToken) -> Result<Export> {
        let export = tensor_platform::within(EXPORT_WAIT, self.find(transfer_token)).await;
        let unexpired = |export: &Export| {
            export.ready_since.get().map_or(Duration::ZERO, Instant::elapsed) < self.lifetime
        };
        export.filter(unexpired).ok_or_else(no_such_transfer)
    }

    /// A chunk for the session that pinned it, however late that or its export comes.
    pub async fn for_owner(
        &self,
        session: u64,
        transfer_token: TransferToken,
        offset: u64,
        len: u32,
    ) -> Result<Bytes> {
        let export =
            Some(self.find(transfer_token).await).filter(|export| export.session == session);
        export.ok_or_else(no_such_transfer)?.bytes.fetch(offset, len).await
    }

    async fn find(&self, transfer_token: TransferToken) -> Export {
        loop {
            let added = self.added.listen();
            let found = self.table.lock().get(&transfer_token).cloned();
            match found {
                Some(export) => return export,
                None => added.await,
            }
        }
    }
}

/// One session's exports, which end with it.
pub struct SessionExports<'a> {
    all: &'a Exports,
    session: u64,
    count: usize,
}

impl<'a> SessionExports<'a> {
    pub fn new(all: &'a Exports, session: u64) -> Self {
        Self { all, session, count: 0 }
    }

    /// Makes room for bytes under `transfer_token`, and gives the reply for the read that brings them.
    pub fn pin(&mut self, transfer_token: TransferToken, counted: Held) -> Result<Box<dyn Reply>> {
        let ((bytes, reply), ready_since) = (Pinned::new(), Arc::<OnceLock<_>>::default());
        let mut table = self.all.table.lock();
        if self.count == MAX_EXPORTS || table.contains_key(&transfer_token) {
            return Err(violation(format_args!(
                "it used a transfer token twice, or pinned more than {MAX_EXPORTS} tensors"
            )));
        }
        table.insert(
            transfer_token,
            Export {
                session: self.session,
                bytes,
                ready_since: ready_since.clone(),
                _counted: counted.into(),
            },
        );
        drop(table);
        self.count += 1;
        self.all.added.notify(usize::MAX);
        Ok(Box::new(TimedReply(reply, ready_since)))
    }

    pub fn release(&mut self, transfer_token: TransferToken) {
        let mut table = self.all.table.lock();
        if table.get(&transfer_token).is_some_and(|export| export.session == self.session) {
            self.count -= 1;
            let _freed_after_the_lock = (table.remove(&transfer_token), drop(table));
        }
    }
}

impl Drop for SessionExports<'_> {
    fn drop(&mut self) {
        if self.count > 0 {
            let mut table = self.all.table.lock();
            table.retain(|_, export| export.session != self.session);
            table.shrink_to_fit();
        }
    }
}
