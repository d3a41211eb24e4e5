//! An open session, on the client: turns requests into messages, and messages into replies.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tensor_compute::{Reply, Request, Source, TransferToken};
use tensor_ir::{DeviceInfo, Error, Result, printable};
use tensor_platform::Instant;
use tensor_protocol::{
    ConnectError, Connection, Exchange, HandshakeReply, Message, Purpose, WINDOW, no_such_transfer,
    violation,
};

use crate::reconnect::Reconnector;
use crate::watch::Watched;
use crate::weights::Held;
use crate::{ConnectionState, SessionOptions, Target};

/// The most devices that a client believes a server to have.
const MAX_DEVICES: usize = 1024;
/// How many chunks a server may ask of this process at once, and so how many it holds for one. It
/// leaves room for this side's own fetches, and for those of an import that has just failed.
const MAX_FETCHES: usize = 16 * Request::CHUNKS_AHEAD;

pub struct Session {
    pub exchange: Arc<Exchange>,
    pub target: Target,
    pub(crate) state: Arc<Watched>,
    pub reconnects: AtomicU64,
    /// What the server's store holds, if it has one. A load keeps this locked.
    pub(crate) store: Option<Mutex<Held>>,
    pub info: DeviceInfo,
    /// The number by which the server knows itself.
    pub server: u128,
    /// What the server's machine calls its devices.
    pub devices: Arc<[String]>,
    /// What the server may fetch from this process.
    pub offered: Mutex<HashMap<TransferToken, Arc<dyn Source>>>,
    /// Tensors that have arrived, by their route's tag.
    pub moves: [AtomicU64; 3],
    /// Once the session has ended, its cause.
    queries: Mutex<Result<Queries>>,
    /// Delays the process's exit from this side's goodbye until the link's task has ended.
    goodbye: Mutex<Option<Box<dyn Send>>>,
}

#[derive(Default)]
struct Queries {
    asked: u64,
    unanswered: BTreeMap<u64, Box<dyn Reply>>,
}

impl Session {
    pub async fn open(
        target: &Target,
        index: usize,
        options: &SessionOptions,
    ) -> Result<Arc<Self>, ConnectError> {
        let SessionOptions { connect_timeout, grace, .. } = *options;
        let purpose = Purpose::Session {
            device: index as u64,
            window: WINDOW,
            grace,
            label: options.label(),
        };
        let (link, HandshakeReply::Welcome { has_store, limits, key, server, devices, info }) =
            target.connect(purpose, connect_timeout).await?
        else {
            return Err(target.not_a_server());
        };
        if index >= devices.len() || devices.len() > MAX_DEVICES || !limits.is_valid() {
            return Err(target.not_a_server());
        }
        let session = Arc::new(Self {
            exchange: Exchange::new(Connection::new(link.sink, limits, [WINDOW, limits.window])),
            target: target.clone(),
            state: Watched::new(),
            reconnects: AtomicU64::new(0),
            store: has_store.then(Mutex::default),
            info,
            server,
            devices: devices.iter().map(|label| printable(label)).collect(),
            offered: Mutex::default(),
            moves: Default::default(),
            queries: Mutex::new(Ok(Queries::default())),
            goodbye: Mutex::default(),
        });

        session.connection().pace();
        let (shared, reconnector) = (session.clone(), Reconnector::new(key, connect_timeout));
        tensor_platform::spawn(async move { reconnector.run(&shared, link.source).await })
            .map_err(ConnectError::invalid)?;
        Ok(session)
    }

    #[inline]
    pub fn connection(&self) -> &Connection {
        &self.exchange.connection
    }

    pub fn hold_exit(&self) {
        *self.goodbye.lock() = Some(Box::new(tensor_platform::delay_exit()));
    }

    /// The cause of the session's end, with the server that it was on.
    pub fn explain(&self, cause: &Error) -> Error {
        let address = &self.target.address;
        Error::new(cause.kind(), format_args!("{address}: {cause}{}", address.hint()))
    }

    pub fn submit(self: &Arc<Self>, request: Request) {
        let length = |data: &Bytes| data.len() as u32;
        let (message, payload) = match request {
            Request::Execute(batch) => (Message::Execute { batch }, Bytes::new()),
            Request::Create { id, dims, dtype, data } => {
                (Message::Create { id, dims, dtype, len: length(&data) }, data)
            }
            Request::Empty { id, dims, dtype } => {
                (Message::Empty { id, dims, dtype }, Bytes::new())
            }
            Request::Write { id, offset, data } => {
                (Message::Write { id, offset, len: length(&data) }, data)
            }
            Request::Query { query, reply } => {
                return self.ask(reply, |request| Message::Query { request, query });
            }
            Request::Import { id, dims, dtype, source, routes, reply } => {
                // Bytes that no server holds can only come from here.
                let through_client = routes.through_client || source.ticket().is_none();
                let (ticket, offered, reply) = self.offer(source, routes, reply);
                return self.ask(reply, |request| Message::Import {
                    request,
                    id,
                    dims,
                    dtype,
                    ticket,
                    offered,
                    through_client,
                });
            }
        };
        self.connection().queue(message, payload);
    }

    /// Queues the message that `question` makes of the number under which `reply` awaits its answer.
    pub(crate) fn ask(&self, reply: Box<dyn Reply>, question: impl FnOnce(u64) -> Message) {
        if let Some(request) = self.await_answer(reply) {
            self.connection().queue(question(request), Bytes::new());
        }
    }

    /// The number under which `reply` now waits; none if the session has ended, and it was told.
    fn await_answer(&self, reply: Box<dyn Reply>) -> Option<u64> {
        let cause = match &mut *self.queries.lock() {
            Ok(queries) => {
                queries.asked += 1;
                queries.unanswered.insert(queries.asked, reply);
                return Some(queries.asked);
            }
            Err(cause) => cause.clone(),
        };
        reply.finish(Err(cause));
        None
    }

    pub(crate) fn receive(&self, message: Message, payload: Bytes) -> Result<()> {
        let cost = message.cost();
        match message {
            Message::Data { request, .. } => {
                // Copying a chunk takes a while, so the table is not locked meanwhile.
                let mut reply = self.take(request)?;
                reply.data(payload);
                if let Ok(queries) = &mut *self.queries.lock() {
                    queries.unanswered.insert(request, reply);
                }
            }
            Message::Done { request, answer } => self.take(request)?.finish(answer),
            // The connection has acknowledged it.
            Message::AckRequest => {}
            Message::Draining { millis } => {
                let deadline = Instant::now() + Duration::from_millis(millis.min(u32::MAX.into()));
                self.state.set(ConnectionState::Draining { deadline });
            }
            message => self.exchange.receive(
                message,
                payload,
                MAX_FETCHES,
                |transfer_token, offset, len| {
                    let source = self.offered.lock().get(&transfer_token).cloned();
                    source.map_or_else(
                        || Box::pin(async { Err(no_such_transfer()) }) as _,
                        |it| it.fetch(offset, len),
                    )
                },
            )?,
        }
        self.connection().consume(cost);
        Ok(())
    }

    fn take(&self, request: u64) -> Result<Box<dyn Reply>> {
        let reply = self
            .queries
            .lock()
            .as_mut()
            .ok()
            .and_then(|queries| queries.unanswered.remove(&request));
        reply.ok_or_else(|| violation("it answered what was not asked"))
    }

    pub(crate) fn fail(&self, cause: &Error) {
        let cause = self.explain(cause);
        self.state.set(ConnectionState::Ended(cause.clone()));
        let queries = std::mem::replace(&mut *self.queries.lock(), Err(cause.clone()));
        for reply in queries.into_iter().flat_map(|queries| queries.unanswered.into_values()) {
            reply.finish(Err(cause.clone()));
        }
    }
}
