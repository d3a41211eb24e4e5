//! One session, as its user sees it: an ordered queue that any thread adds to.

mod idle;
mod inherited;
mod ops;
mod profile;
mod stalls;

use std::any::Any;
use std::fmt;
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tensor_compute::{Counters, Query, Reply, Request};
use tensor_ir::{Error, ErrorKind, Meta, Result, TensorId};
use tensor_platform::Process;

use self::inherited::Inherited;
pub use self::ops::Decompose;
pub use self::profile::Recorded;
use crate::batch::Batch;
use crate::marks::{MarkedRead, SharedMarks};
use crate::pending::{Collect, Pending};
use crate::{RouterTensor, RunnerChannel, pending};

/// The most queries that a session has unanswered. They never wait for credit, so this bounds them.
const MAX_WAITING: usize = 1 << 16;

/// One session. Clones share it, and it ends with the last clone, tensor and pending read.
#[derive(Clone)]
pub struct RunnerClient(Arc<Session>);

/// A handle to a session that does not keep it alive.
#[derive(Clone, Default)]
pub struct WeakClient(Weak<Session>);

struct Session {
    /// No other may take the locks below, or use the channel.
    process: Process,
    channel: Box<dyn RunnerChannel>,
    queue: Mutex<Queue>,
    /// The seed of random ops, and how many numbers they have drawn.
    random: Mutex<(u64, u64)>,
    /// The tag of the precision that its matmuls ask for.
    precision: AtomicU8,
    waiting: pending::Waiting,
    stalls: Mutex<stalls::Stalls>,
    timeout: Option<Duration>,
}

#[derive(Default)]
struct Queue {
    batch: Batch,
    timer_set: bool,
    /// Present while the session is profiled.
    marks: Option<SharedMarks>,
}

impl RunnerClient {
    /// A session over `channel`.
    pub fn new(channel: impl RunnerChannel) -> Self {
        Self::with_timeout(channel, None)
    }

    /// A session in which no wait lasts longer than `timeout`, unless it is given another.
    pub fn with_timeout(channel: impl RunnerChannel, timeout: Option<Duration>) -> Self {
        Self(Arc::new(Session {
            process: Process::current(),
            channel: Box::new(channel),
            queue: Mutex::default(),
            random: Mutex::new((tensor_platform::random_seed(), 0)),
            precision: AtomicU8::new(0),
            waiting: pending::Waiting::default(),
            stalls: Mutex::default(),
            timeout,
        }))
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.0.timeout
    }

    /// The process that opened the session. In any other, all calls fail.
    #[inline]
    pub fn process(&self) -> Process {
        self.0.process
    }

    /// The channel to the runner.
    #[inline]
    pub fn channel(&self) -> &dyn RunnerChannel {
        if self.0.process.is_current() { &*self.0.channel } else { &Inherited }
    }

    /// The channel, if it is a `C`.
    pub fn channel_as<C: RunnerChannel>(&self) -> Option<&C> {
        (self.channel() as &dyn Any).downcast_ref()
    }

    /// A handle that does not keep the session alive.
    pub fn downgrade(&self) -> WeakClient {
        WeakClient(Arc::downgrade(&self.0))
    }

    /// Queues a read of `tensor` into `collector`, which ends the batch.
    pub fn read<C: Collect>(&self, tensor: &RouterTensor, collector: C) -> Pending<C::Output> {
        if let Err(error) = self.check_owner(&"read", tensor) {
            return Pending::failed(error);
        }
        let (id, marks) = (tensor.id(), self.marks());
        self.ask(collector, |mut reply| {
            if let Some(marks) = marks {
                let place = marks.lock().read_sent(id);
                reply = Box::new(MarkedRead { reply, place, marks });
            }
            self.0.channel.submit(Request::Query { query: Query::Read { id }, reply });
        })
    }

    /// Queues a wait for all earlier work. It gives the first failure since the last one.
    pub fn sync(&self) -> Pending<()> {
        self.query(Query::Sync, ())
    }

    /// Queues a reading of the runner's counters.
    pub fn counters(&self) -> Pending<Counters> {
        self.query(Query::Counters, Counters::default())
    }

    /// Queues a trial of whether `bytes` can be allocated.
    pub fn try_reserve(&self, bytes: u64) -> Pending<()> {
        self.query(Query::Reserve { bytes }, ())
    }

    /// Sets the session's random numbers to those of `seed`, after `drawn` of them.
    pub fn seed(&self, seed: u64, drawn: u64) {
        if self.0.process.is_current() {
            *self.0.random.lock() = (seed, drawn);
        }
    }

    /// The seed and the counter for an op that draws `count` random numbers.
    pub fn draw(&self, count: u64) -> (u64, u64) {
        if !self.0.process.is_current() {
            return (0, 0);
        }
        let mut random = self.0.random.lock();
        let drawn = *random;
        random.1 = random.1.wrapping_add(count);
        drawn
    }

    fn query<C: Collect>(&self, query: Query, collector: C) -> Pending<C::Output> {
        self.ask(collector, |reply| self.0.channel.submit(Request::Query { query, reply }))
    }

    /// Sends the batch, and then the question that `submit` gives the channel with its reply.
    pub fn ask<C: Collect>(
        &self,
        collector: C,
        submit: impl FnOnce(Box<dyn Reply>),
    ) -> Pending<C::Output> {
        if let Err(error) = self.0.process.check() {
            return Pending::failed(error);
        } else if Arc::strong_count(&self.0.waiting) > MAX_WAITING {
            let message = format!("{MAX_WAITING} reads are unanswered on {self}; await some first");
            return Pending::failed(Error::new(ErrorKind::OutOfMemory, message));
        }
        let (pending, reply) = Pending::new(self, collector, Some(self.0.waiting.clone()));
        self.after_batch(|_| submit(reply));
        pending
    }

    /// Sends the batch, and with it what `submit` gives the channel.
    pub(crate) fn after_batch<T>(&self, submit: impl FnOnce(&dyn RunnerChannel) -> T) -> T {
        let mut queue = self.0.queue.lock();
        self.submit_batch(&mut queue);
        let submitted = submit(self.channel());
        drop(queue);
        self.0.channel.flush();
        submitted
    }

    /// Sends the batch, and then a request that makes a new tensor.
    pub(crate) fn submit_new(
        &self,
        meta: Meta,
        request: impl FnOnce(TensorId) -> Request,
    ) -> Result<RouterTensor> {
        self.wait_for_credit()?;
        self.make(meta, |id| self.0.channel.submit(request(id)))
    }

    /// Sends the batch, and then what `submit` gives the channel to make a new tensor. This does
    /// not wait for credit.
    pub fn make(&self, meta: Meta, submit: impl FnOnce(TensorId)) -> Result<RouterTensor> {
        self.0.process.check()?;
        let mut queue = self.0.queue.lock();
        queue.batch.check_ids(1, || self.0.channel.max_tensors())?;
        self.submit_batch(&mut queue);
        let id = queue.batch.new_id();
        submit(id);
        drop(queue);
        self.0.channel.flush();
        Ok(RouterTensor::new(id, meta, self.clone()))
    }

    /// Frees a tensor. This never waits for credit.
    #[inline]
    pub(crate) fn release(&self, id: TensorId) {
        if !self.0.process.is_current() {
            return;
        }
        let mut queue = self.0.queue.lock();
        queue.batch.release(id);
        if queue.batch.is_full() {
            self.flush(&mut queue);
        } else {
            self.set_timer(&mut queue);
        }
    }

    fn check_owner(&self, doing: &dyn fmt::Display, tensor: &RouterTensor) -> Result<()> {
        if tensor.client() == self {
            return Ok(());
        }
        self.0.process.check().and(tensor.client().0.process.check())?;
        let (here, there) = (self.to_string(), tensor.client().to_string());
        let session = if here == there { "another session of " } else { "" };
        Err(Error::invalid(format!(
            "{doing}: one tensor is on {here} and one on {session}{there}; move one with to_device"
        )))
    }

    /// Waits for credit, holding no lock, so that other threads' drops and reads go on.
    #[inline]
    pub fn wait_for_credit(&self) -> Result<()> {
        if self.channel().has_credit()? {
            return Ok(());
        }
        tensor_platform::block_on(
            self.0.channel.ready(),
            self.0.timeout,
            "await device.ready() before this op",
        )?
    }

    /// Locks the queue for an instruction that makes `ids` tensors.
    #[inline]
    fn queue_with_room(&self, ids: usize) -> Result<MutexGuard<'_, Queue>> {
        self.wait_for_credit()?;
        let mut queue = self.0.queue.lock();
        queue.batch.check_ids(ids, || self.0.channel.max_tensors())?;
        // A full batch leaves before the next op and not after its last, whose inputs are
        // likely to be dropped next.
        if queue.batch.is_full() {
            self.flush(&mut queue);
        }
        Ok(queue)
    }

    fn flush(&self, queue: &mut Queue) {
        self.submit_batch(queue);
        self.0.channel.flush();
    }

    fn submit_batch(&self, queue: &mut Queue) {
        if !queue.batch.is_empty() {
            queue.marks.iter().for_each(|marks| marks.lock().batch_sent());
            self.0.channel.submit(Request::Execute(queue.batch.take()));
        }
    }
}

impl WeakClient {
    /// The session, if anything still holds it.
    pub fn upgrade(&self) -> Option<RunnerClient> {
        self.0.upgrade().map(RunnerClient)
    }
}

impl PartialEq for RunnerClient {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for RunnerClient {}

impl std::hash::Hash for RunnerClient {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Display for RunnerClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.channel.fmt(f)
    }
}

impl fmt::Debug for RunnerClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RunnerClient({self})")
    }
}
