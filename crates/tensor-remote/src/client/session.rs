//! An open session, on the client: turns requests into messages, and messages into replies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tensor_ir::{DeviceInfo, Error, Reply, Request, Result};
use tensor_router::platform;

use crate::connection::Connection;
use crate::protocol::{Message, Purpose, Verdict, WINDOW, violation};
use crate::{ConnectError, Target};

/// The most devices that a client believes a server to have.
const MAX_DEVICES: u64 = 1024;

pub struct Session {
    pub connection: Connection,
    pub info: DeviceInfo,
    pub devices: usize,
    /// Once the session has ended, its cause.
    queries: Mutex<Result<Queries>>,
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
        timeout: Duration,
    ) -> Result<Arc<Self>, ConnectError> {
        let purpose = Purpose::Session { device: index as u64, window: WINDOW };
        let (link, Verdict::Welcome { window, devices: devices @ 1..=MAX_DEVICES, info, .. }) =
            target.greet(purpose, timeout).await?
        else {
            return Err(target.stranger());
        };
        let connection = Connection::new(link.sink, window);
        let queries = Mutex::new(Ok(Queries::default()));
        let session = Arc::new(Self { connection, info, devices: devices as usize, queries });

        let (shared, mut source, host) = (session.clone(), link.source, target.address.to_string());
        platform::spawn(async move {
            let cause = shared
                .connection
                .run(&mut *source, |message, payload| shared.receive(message, payload))
                .await;
            shared.fail(&cause.context(host));
            shared.connection.linger(&mut *source).await;
        })
        .map_err(ConnectError::invalid)?;
        Ok(session)
    }

    pub fn submit(&self, request: Request) {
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
            Request::Query { query, reply } => match &mut *self.queries.lock() {
                Ok(queries) => {
                    queries.asked += 1;
                    queries.unanswered.insert(queries.asked, reply);
                    (Message::Query { request: queries.asked, query }, Bytes::new())
                }
                Err(cause) => return reply.finish(Err(cause.clone())),
            },
        };
        self.connection.queue(message, payload);
    }

    fn receive(&self, message: Message, payload: Bytes) -> Result<()> {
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
            _ => return Err(violation("a server sent a request")),
        }
        self.connection.consume(cost);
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

    fn fail(&self, cause: &Error) {
        let queries = std::mem::replace(&mut *self.queries.lock(), Err(cause.clone()));
        for reply in queries.into_iter().flat_map(|queries| queries.unanswered.into_values()) {
            reply.finish(Err(cause.clone()));
        }
    }
}
