//! The queue between a session's client and the thread that owns its tensors.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use event_listener::{Event, Listener};
use parking_lot::Mutex;
use tensor_ir::{Dims, Error, ErrorKind, Instruction, Meta, Result, TensorId};

use crate::runner::Runner;
use crate::{ComputeServer, Loader, Query, Reply, Request, StopFlag, Work};

/// The [`Request::cost`] at which a queue is full.
const CAPACITY: u64 = 8 << 20;

/// How long a worker yields before it sleeps. A client that has just had an answer sends its next
/// batch within this, and waking a sleeping core would double the round trip.
const STAY_AWAKE: Duration = Duration::from_micros(100);

/// A handle to one session's ordered queue. Every method but `push` waits while the queue is full.
pub trait ComputeChannel: Clone + Send + Sync {
    /// Queues `request` at once, for a caller that bounds what it sends by other means.
    fn push(&self, request: Request);

    /// Blocks until the queue has room.
    fn wait_for_room(&self);

    /// Queues `request` once there is room.
    fn send(&self, request: Request) {
        self.wait_for_room();
        self.push(request);
    }

    /// Makes tensor `id` from all of its bytes.
    fn create(&self, id: TensorId, meta: &Meta, data: Bytes) {
        self.send(Request::Create {
            id,
            dims: Dims::from_slice(&meta.shape),
            dtype: meta.dtype,
            data,
        });
    }

    /// Makes tensor `id` of zeros.
    fn empty(&self, id: TensorId, meta: &Meta) {
        self.send(Request::Empty { id, dims: Dims::from_slice(&meta.shape), dtype: meta.dtype });
    }

    /// Runs a batch.
    fn execute(&self, batch: Vec<Instruction>) {
        self.send(Request::Execute(batch));
    }

    /// Gives `reply` the bytes of tensor `id`.
    fn read(&self, id: TensorId, reply: Box<dyn Reply>) {
        self.send(Request::Query { query: Query::Read { id }, reply });
    }

    /// Gives `reply` the first failure since the last sync, once all earlier work is done.
    fn sync(&self, reply: Box<dyn Reply>) {
        self.send(Request::Query { query: Query::Sync, reply });
    }
}

/// A [`ComputeChannel`] to a worker thread, which sleeps while idle and ends with the last handle.
#[derive(Clone, Debug)]
pub struct MpscComputeChannel {
    // Requests differ in size a thousandfold, so the bound is on their cost and not their number.
    sender: Sender<(Job, u64)>,
    gauge: Arc<Gauge>,
}

enum Job {
    Request(Request),
    Load(LoadStep),
}

type LoadStep = Box<dyn FnOnce(&mut dyn Loader) + Send>;

#[derive(Debug, Default)]
struct Gauge {
    /// How long the device has been busy, and when the last job ended.
    worked: Mutex<(Duration, Option<Instant>)>,
    queued: AtomicU64,
    stopped: Arc<AtomicBool>,
    room: Event,
}

impl Gauge {
    /// A queue that has stopped makes nobody wait.
    #[inline]
    fn is_below(&self, cost: u64) -> bool {
        self.queued.load(Ordering::SeqCst) < cost || self.stopped.load(Ordering::SeqCst)
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.room.notify(usize::MAX);
    }
}

impl MpscComputeChannel {
    pub(crate) fn spawn(
        done: Box<dyn FnMut(u64) + Send>,
        body: impl FnOnce(Worker) + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = crossbeam_channel::unbounded();
        let gauge = Arc::<Gauge>::default();
        let worker = Worker { receiver, gauge: gauge.clone(), done };
        std::thread::Builder::new().name("tt-session".into()).spawn(|| body(worker)).map_err(
            |e| Error::new(ErrorKind::OutOfMemory, format!("cannot start a session's thread: {e}")),
        )?;
        Ok(Self { sender, gauge })
    }

    /// Whether a request can be sent without waiting.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.gauge.is_below(CAPACITY)
    }

    /// Resolves once the queue has been less than half full, so that a run of requests fits.
    pub async fn room(&self) {
        loop {
            let changed = self.gauge.room.listen();
            if self.gauge.is_below(CAPACITY / 2) {
                return;
            }
            changed.await;
            // Another producer may have been quicker. To ask for half again could starve this one.
            if self.has_room() {
                return;
            }
        }
    }

    /// Queues a step in the loading of a weight, as `push` does a request.
    pub fn push_load(&self, cost: u64, step: impl FnOnce(&mut dyn Loader) + Send + 'static) {
        self.queue(Job::Load(Box::new(step)), cost);
    }

    /// How long the session's ops and reads have taken.
    pub fn busy_time(&self) -> Duration {
        self.gauge.worked.lock().0
    }

    /// How long it has had nothing to do; none if it never had anything.
    pub fn idle_time(&self) -> Option<Duration> {
        match self.gauge.queued.load(Ordering::SeqCst) {
            0 => self.gauge.worked.lock().1.map(|since| since.elapsed()),
            _ => Some(Duration::ZERO),
        }
    }

    fn queue(&self, job: Job, cost: u64) {
        self.gauge.queued.fetch_add(cost, Ordering::SeqCst);
        // If the worker has ended, dropping the job tells whoever awaits its reply.
        let _ = self.sender.send((job, cost));
    }

    /// Ends the session: sets its backend's [`StopFlag`], and drops the work that is queued.
    pub fn stop(&self) {
        self.gauge.stop();
        // An idle worker has to wake to see it.
        self.push(Request::Execute(Vec::new()));
    }
}

impl ComputeChannel for MpscComputeChannel {
    fn push(&self, request: Request) {
        let cost = request.cost();
        self.queue(Job::Request(request), cost);
    }

    fn wait_for_room(&self) {
        while !self.has_room() {
            let changed = self.gauge.room.listen();
            if !self.has_room() {
                changed.wait();
            }
        }
    }
}

/// The receiving end of a channel.
pub(crate) struct Worker {
    receiver: Receiver<(Job, u64)>,
    gauge: Arc<Gauge>,
    done: Box<dyn FnMut(u64) + Send>,
}

impl Worker {
    pub fn stop_flag(&self) -> StopFlag {
        StopFlag(self.gauge.stopped.clone())
    }

    fn next(&self) -> Option<(Job, u64)> {
        let mut since = None;
        while self.receiver.is_empty()
            && since.get_or_insert_with(Instant::now).elapsed() < STAY_AWAKE
        {
            std::thread::yield_now();
        }
        self.receiver.recv().ok()
    }

    /// Adds the time that `runner` has been busy to the session's.
    fn add_busy_time<S: ComputeServer>(&self, runner: &mut Runner<S>) {
        let mut worked = self.gauge.worked.lock();
        *worked = (worked.0 + std::mem::take(&mut runner.busy), Some(Instant::now()));
    }

    /// Runs the session until it is stopped, or until all that its handles have sent is done.
    pub fn run<S: ComputeServer>(&mut self, mut runner: Runner<S>) {
        loop {
            // `stop` sends a job too, so this ends even if the read never does.
            while runner.has_pending_reads() && self.receiver.is_empty() {
                runner.wait_for_read();
                self.add_busy_time(&mut runner);
            }
            let Some((job, cost)) = self.next() else { return };
            let stopped = &self.gauge.stopped;
            if stopped.load(Ordering::Relaxed) {
                return;
            }
            match job {
                Job::Request(request) => runner.handle(request, stopped),
                // A step may send a reply.
                Job::Load(step) if runner.finish_reads(stopped) => {
                    runner.recorded(Work::Upload, |runner| step(runner));
                }
                Job::Load(_) => return,
            }
            runner.poll_reads();
            self.add_busy_time(&mut runner);
            (self.done)(cost);
            // Producers wake at half, so that they run in bursts and not once for each request.
            let before = self.gauge.queued.fetch_sub(cost, Ordering::SeqCst);
            if before >= CAPACITY / 2 && before - cost < CAPACITY / 2 {
                self.gauge.room.notify(usize::MAX);
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.gauge.stop();
    }
}
