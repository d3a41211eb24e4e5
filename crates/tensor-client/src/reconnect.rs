//! Keeps a session going over one link after another.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::{Either, maybe_done, select};
use tensor_comm::FrameSource;
use tensor_ir::Result;
use tensor_platform::Instant;
use tensor_protocol::{
    ConnectError, Connection, HandshakeReply, Purpose, Refusal, SessionKey, Stop, lost,
};

use crate::ConnectionState;
use crate::session::Session;

/// The backoff before the second attempt. It doubles up to the longest.
const MIN_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// After a link that has lasted this long, the first attempt is made at once.
const STEADY: Duration = Duration::from_millis(100);
/// So many links in a row that carry no whole message, over the grace period, end the session.
const FUTILE_LINKS: u32 = 5;

pub struct Reconnector {
    key: SessionKey,
    connect_timeout: Duration,
    attempts: u64,
    backoff: Duration,
    stuck: Option<Stuck>,
}

/// A run of links that have all broken within the same message.
struct Stuck {
    at: u64,
    since: Instant,
    links: u32,
}

impl Reconnector {
    pub fn new(key: SessionKey, connect_timeout: Duration) -> Self {
        Self { key, connect_timeout, attempts: 0, backoff: Duration::ZERO, stuck: None }
    }

    /// Reads the session's links, from `source` on, until the session has ended.
    pub async fn run(mut self, session: &Session, mut source: Box<dyn FrameSource>) {
        let connection = session.connection();
        let cause = loop {
            let since = Instant::now();
            let broken = match connection
                .run(&mut *source, |message, payload| session.receive(message, payload))
                .await
            {
                Stop::Ended(cause) => break cause,
                Stop::Broken(cause) => tensor_ir::printable(&cause),
            };
            let (received, before) = (connection.detach(), session.state.get());
            drop(source);
            // Links that break at once must not be made as fast as they can be.
            self.backoff =
                if since.elapsed() < STEADY { self.backoff.min(STEADY) } else { Duration::ZERO };
            session.state.set(ConnectionState::Reconnecting { cause: broken.clone() });
            match connection.while_open(self.new_link(session, received, &broken)).await {
                Ok(new) => source = new,
                Err(cause) => {
                    connection.end(cause.clone());
                    return session.fail(&cause);
                }
            }
            if self.is_futile(connection) {
                let grace = connection.limits.grace;
                let cause = lost(format_args!(
                    "for {grace:?}, each link broke before a whole message had crossed ({broken})"
                ));
                connection.end(cause.clone());
                break cause;
            }
            session.reconnects.fetch_add(1, Ordering::Relaxed);
            session.state.set(before);
        };
        session.fail(&cause);
        connection.linger(&mut *source).await;
    }

    /// Counts the link that has just been replaced.
    fn is_futile(&mut self, connection: &Connection) -> bool {
        self.stuck = connection.stuck_at().map(|at| match self.stuck.take() {
            Some(stuck) if stuck.at == at => Stuck { links: stuck.links + 1, ..stuck },
            _ => Stuck { at, since: Instant::now(), links: 0 },
        });
        self.stuck.as_ref().is_some_and(|stuck| {
            stuck.links >= FUTILE_LINKS && stuck.since.elapsed() > connection.limits.grace
        })
    }

    async fn new_link(
        &mut self,
        session: &Session,
        received: u64,
        broken: &str,
    ) -> Result<Box<dyn FrameSource>> {
        let grace = session.connection().limits.grace;
        // The server keeps the session of a client that sleeps, so only the time awake counts.
        let mut grace_timer = pin!(maybe_done(tensor_platform::awake_for(grace)));
        let mut last_failure = None;
        loop {
            let mut attempt = pin!(self.attempt(session, received));
            let outcome = match select(attempt.as_mut(), grace_timer.as_mut()).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => match last_failure {
                    // However short the grace period is, the server is asked once.
                    None => attempt.await,
                    Some(failure) => {
                        return Err(lost(format_args!(
                            "{broken}, and no new link came within {grace:?} ({failure})"
                        )));
                    }
                },
            };
            match outcome {
                Ok(answer) => return answer,
                Err(failure) => last_failure = Some(failure),
            }
        }
    }

    /// The server's answer, which is a link or why the session is over; or why none has come.
    async fn attempt(
        &mut self,
        session: &Session,
        received: u64,
    ) -> Result<Result<Box<dyn FrameSource>>, ConnectError> {
        self.back_off().await;
        self.attempts += 1;
        let purpose = Purpose::Resume { key: self.key, attempt: self.attempts, received };
        match session.target.handshake(purpose, self.connect_timeout).await? {
            (link, HandshakeReply::Resumed { received }) => {
                session.connection().resume(link.sink, received);
                Ok(Ok(link.source))
            }
            (_, HandshakeReply::Refused { refusal: Refusal::Failed { cause } }) => Ok(Err(cause)),
            (_, HandshakeReply::Refused { refusal }) => {
                Ok(Err(lost(ConnectError::from_refusal("the server", 0, refusal))))
            }
            _ => Err(session.target.not_a_server()),
        }
    }

    /// Waits between a half and all of the backoff, so that a server's clients do not come at once.
    async fn back_off(&mut self) {
        if !self.backoff.is_zero() {
            let [share] = tensor_platform::random_bytes().unwrap_or([0]);
            tensor_platform::sleep(self.backoff * (256 + u32::from(share)) / 512).await;
        }
        self.backoff = (self.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
    }
}
