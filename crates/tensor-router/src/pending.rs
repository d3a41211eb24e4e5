//! An answer that is on its way.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use tensor_compute::{Answer, Counters, Reply};
use tensor_ir::{Error, ErrorKind, Result};

use crate::RunnerClient;

/// Builds a query's result as its bytes arrive.
pub trait Collect: Send + 'static {
    /// What the query gives.
    type Output: Send + 'static;

    /// Takes the next bytes.
    fn data(&mut self, _bytes: Bytes) -> Result<()> {
        Ok(())
    }

    /// Makes the result.
    fn finish(self, answer: Answer) -> Result<Self::Output>;
}

impl Collect for () {
    type Output = ();

    fn finish(self, _: Answer) -> Result<()> {
        Ok(())
    }
}

impl Collect for Vec<u8> {
    type Output = Self;

    fn data(&mut self, bytes: Bytes) -> Result<()> {
        if self.len() + bytes.len() > 1 << 30 {
            return Err(Error::new(ErrorKind::OutOfMemory, "the answer is longer than 1 GiB"));
        }
        self.extend_from_slice(&bytes);
        Ok(())
    }

    fn finish(self, _: Answer) -> Result<Self> {
        Ok(self)
    }
}

impl Collect for Counters {
    type Output = Self;

    fn finish(self, answer: Answer) -> Result<Self> {
        match answer {
            Answer::Counters { counters } => Ok(counters),
            _ => Err(Error::new(ErrorKind::Internal, "the device sent no counters")),
        }
    }
}

/// Counts a session's unanswered queries by its clones.
pub(crate) type Waiting = Arc<()>;

struct Collector<C: Collect> {
    collect: Result<C>,
    sender: oneshot::Sender<Result<C::Output>>,
    _counted: Option<Waiting>,
}

impl<C: Collect> Reply for Collector<C> {
    fn data(&mut self, bytes: Bytes) {
        if !self.sender.is_canceled()
            && let Ok(collect) = &mut self.collect
            && let Err(error) = collect.data(bytes)
        {
            self.collect = Err(error);
        }
    }

    fn finish(self: Box<Self>, answer: Result<Answer>) {
        let Self { collect, sender, .. } = *self;
        // An answer that nobody awaits any more is discarded.
        let _ = sender.send(answer.and_then(|answer| collect?.finish(answer)));
    }
}

/// The result of a read or a sync that is already queued.
///
/// Await it on any executor, or block on it with [`wait`](Self::wait). Dropping it discards the
/// answer and leaves the session as it was.
#[must_use = "the request is queued, but its result is lost unless it is awaited"]
pub struct Pending<T> {
    receiver: oneshot::Receiver<Result<T>>,
    timeout: Option<Duration>,
    /// Set when the future is first polled with a timeout.
    alarm: Option<tensor_platform::Sleep>,
    session: Option<RunnerClient>,
}

impl<T: Send + 'static> Pending<T> {
    /// The result, and the reply that gives it. While that lives it holds `counted`.
    pub(crate) fn new<C: Collect<Output = T>>(
        client: &RunnerClient,
        collect: C,
        counted: Option<Waiting>,
    ) -> (Self, Box<dyn Reply>) {
        let (sender, receiver) = oneshot::channel();
        let pending = Self {
            receiver,
            timeout: client.timeout(),
            alarm: None,
            session: Some(client.clone()),
        };
        (pending, Box::new(Collector { collect: Ok(collect), sender, _counted: counted }))
    }

    /// A result that has failed already.
    #[doc(hidden)]
    pub fn failed(error: Error) -> Self {
        let (sender, receiver) = oneshot::channel();
        let _ = sender.send(Err(error));
        Self { receiver, timeout: None, alarm: None, session: None }
    }

    /// Fails with [`ErrorKind::TimedOut`] if the wait lasts longer than `timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The same result, for a caller that bounds its wait itself and may wait again.
    #[doc(hidden)]
    pub fn without_timeout(mut self) -> Self {
        self.timeout = None;
        self
    }

    /// Blocks this thread until the result is here. That is safe inside an async runtime too.
    pub fn wait(self) -> Result<T> {
        wait(self, "await the result instead")
    }

    /// As [`wait`], without counting as a stall.
    pub(crate) fn wait_quietly(mut self, instead: &str) -> Result<T> {
        let timeout = self.timeout.take();
        tensor_platform::block_on(self, timeout, instead)?
    }
}

/// Blocks this thread for a result. A browser cannot, and fails with `instead` as the remedy.
pub fn wait<T: Send + 'static>(pending: Pending<T>, instead: &str) -> Result<T> {
    let alone = pending.session.clone().filter(RunnerClient::asks_one_thing);
    let (start, output) = (tensor_platform::Instant::now(), pending.wait_quietly(instead)?);
    alone.iter().for_each(|client| client.waited_since(start));
    Ok(output)
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(session) = &self.session {
            session.process().check()?;
        }
        if let Poll::Ready(received) = Pin::new(&mut self.receiver).poll(cx) {
            let lost = |_| Error::new(ErrorKind::SessionLost, "session lost: its runner has ended");
            return Poll::Ready(received.map_err(lost).flatten());
        }
        let Some(timeout) = self.timeout else { return Poll::Pending };
        let alarm = self.alarm.get_or_insert_with(|| tensor_platform::sleep(timeout));
        Pin::new(alarm).poll(cx).map(|()| Err(tensor_platform::timed_out(timeout)))
    }
}

impl<T> std::fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
