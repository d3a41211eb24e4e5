//! Hands a session's commands to the driver in batches, and waits for what it reads back.
//!
//! A session runs only a little ahead of the device, so that others are served between its
//! batches, and so that it leaves little work behind when it stops.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cubecl::server::{Handle, ServerError};
use tensor_ir::Result;

use crate::context::Context;
use crate::faults::Epoch;

/// The launches in a batch.
const BATCH: usize = 32;
/// After this many launches, or a quantum of work, a fence follows.
const FENCED_LAUNCHES: usize = 256;
/// How often a wait looks whether the session has stopped or the device is lost.
const LOOK: Duration = Duration::from_millis(20);

/// The bytes of a fetch's buffers, once they have come.
pub type Ticket = Rc<OnceCell<Result<Vec<Bytes>>>>;
type Arrival = Pin<Box<dyn Future<Output = Result<Vec<cubecl::bytes::Bytes>, ServerError>> + Send>>;

/// A read of some buffers, the flags and the heartbeat, in this order.
struct Fetch {
    arrival: Arrival,
    ticket: Ticket,
    epoch: Option<Epoch>,
    beat: u32,
}

#[derive(Default)]
pub struct Queue {
    /// How many it has queued.
    pub commands: u64,
    unsubmitted: usize,
    unfenced_launches: usize,
    unfenced_work: u64,
    /// Oldest first.
    fetches: VecDeque<Fetch>,
    /// The latest fence, which the session waits for once it has queued the next.
    fence: Option<Ticket>,
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn waker() -> Waker {
    Arc::new(Unpark(std::thread::current())).into()
}

impl Context {
    /// Notes a command of so much `work`, and waits if the device is too far behind.
    pub fn queued(&mut self, work: u64) -> Result<()> {
        let queue = &mut self.queue;
        self.gpu.commands.fetch_add(1, Ordering::Relaxed);
        queue.commands += 1;
        queue.unsubmitted += 1;
        queue.unfenced_launches += 1;
        queue.unfenced_work += work;
        if queue.unfenced_launches < FENCED_LAUNCHES
            && queue.unfenced_work < self.gpu.features.quantum()
        {
            return if queue.unsubmitted < BATCH { Ok(()) } else { self.submit() };
        }
        (queue.unfenced_launches, queue.unfenced_work) = (0, 0);
        let fence = self.start_fetch(Vec::new(), None)?;
        if let Some(previous) = self.queue.fence.replace(fence) {
            self.wait(&previous)?;
        }
        Ok(())
    }

    /// Starts the commands so far.
    pub fn submit(&mut self) -> Result<()> {
        if std::mem::take(&mut self.queue.unsubmitted) > 0 {
            self.gpu.runtime.submit(|client| client.flush())?;
        }
        Ok(())
    }

    /// Waits until the commands so far have run.
    pub fn finish(&mut self) -> Result<()> {
        self.launch_held()?;
        let fence = self.start_fetch(Vec::new(), None)?;
        self.wait(&fence).map(drop)
    }

    /// Waits for the commands so far and for every fetch, whatever has become of the session. cubecl
    /// would use the staging buffer of one that is dropped again, while it is still mapped.
    pub fn drain(&mut self) {
        let _ = self.start_fetch(Vec::new(), None);
        let waker = waker();
        while !self.queue.fetches.is_empty() {
            if !self.end_oldest_fetch(&waker) {
                std::thread::park_timeout(LOOK);
            }
        }
    }

    /// Starts to read `buffers` as the commands so far leave them, and the flags of the ops so far.
    /// It must not be called within an op, which may have a flag that it has not raised yet.
    pub fn fetch(&mut self, buffers: Vec<Handle>) -> Result<Ticket> {
        self.launch_held()?;
        let epoch = self.faults.end_epoch();
        self.start_fetch(buffers, Some(epoch))
    }

    fn start_fetch(&mut self, mut buffers: Vec<Handle>, epoch: Option<Epoch>) -> Result<Ticket> {
        let runtime = &self.gpu.runtime;
        buffers.extend(epoch.as_ref().and_then(Epoch::flags));
        buffers.extend(runtime.heartbeat.as_ref().map(|it| it.counter.clone()));
        if buffers.is_empty() {
            buffers.push(runtime.word.clone());
        }
        let started = runtime.submit(|client| {
            let client = client.clone();
            let mut arrival: Arrival = Box::pin(async move { client.read_async(buffers).await });
            // Until it is first polled, it has no place among the commands.
            Ok(match arrival.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => Box::pin(std::future::ready(outcome)),
                Poll::Pending => arrival,
            })
        });
        let (arrival, beat) = started.unwrap_or_else(|cause| {
            self.broken = Some(cause);
            (Box::pin(std::future::ready(Ok(Vec::new()))), 0)
        });
        self.queue.unsubmitted = 0;
        let ticket = Ticket::default();
        self.queue.fetches.push_back(Fetch { arrival, ticket: ticket.clone(), epoch, beat });
        self.check_usable().map(|()| ticket)
    }

    /// The bytes of a fetch.
    pub fn wait<'a>(&mut self, ticket: &'a Ticket) -> Result<&'a [Bytes]> {
        self.wait_until(|cx, timeout| cx.wait_for(ticket, timeout))
    }

    /// Repeats `attempt`, a wait with a timeout, until it gives something or the session stops.
    pub fn wait_until<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self, Duration) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(value) = attempt(self, LOOK)? {
                return Ok(value);
            }
            self.stop.check()?;
        }
    }

    /// The bytes of a fetch, if they come within `timeout`.
    pub fn wait_for<'a>(
        &mut self,
        ticket: &'a Ticket,
        timeout: Duration,
    ) -> Result<Option<&'a [Bytes]>> {
        let deadline = Instant::now() + timeout;
        let waker = waker();
        loop {
            self.check_usable()?;
            if let Some(outcome) = ticket.get() {
                return outcome.as_deref().map(Some).map_err(Clone::clone);
            } else if !self.end_oldest_fetch(&waker) {
                match deadline.checked_duration_since(Instant::now()) {
                    Some(left) => std::thread::park_timeout(left),
                    None => return Ok(None),
                }
            }
        }
    }

    /// Whether there was one whose bytes had come.
    pub fn end_oldest_fetch(&mut self, waker: &Waker) -> bool {
        let Some(mut fetch) = self.queue.fetches.pop_front() else { return false };
        let runtime = &self.gpu.runtime;
        let polled = runtime.call(|_| {
            match fetch.arrival.as_mut().poll(&mut std::task::Context::from_waker(waker)) {
                Poll::Ready(outcome) => outcome.map(Some),
                Poll::Pending => Ok(None),
            }
        });
        let Some(mut outcome) = polled.transpose() else {
            self.queue.fetches.push_front(fetch);
            return false;
        };
        if runtime.heartbeat.is_some()
            && let Ok(buffers) = &mut outcome
            && buffers.pop().is_some_and(|count| count[..4] != fetch.beat.to_le_bytes())
        {
            runtime.loss.record("the system killed a batch of its work");
        }
        if let Some(epoch) = fetch.epoch {
            let flags = match &mut outcome {
                Ok(buffers) => Ok(epoch.flags().and_then(|_| buffers.pop())),
                Err(cause) => Err(cause.clone()),
            };
            self.faults.resolve(epoch, flags.as_ref().map(|it| it.as_deref().unwrap_or_default()));
        }
        // The driver's staging buffers are soon needed again, so the bytes are copied out of them.
        let copied =
            outcome.map(|buffers| buffers.iter().map(|it| Bytes::copy_from_slice(it)).collect());
        let _ = fetch.ticket.set(copied);
        true
    }
}
