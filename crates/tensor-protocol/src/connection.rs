//! Drives a [`Flow`] over one link after another. Client and server each have one for a session.
//!
//! One task reads the link. Whoever has something to send writes it on its own thread, which
//! spares a hand-off; the task takes over only when the link is full.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use event_listener::Event;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use tensor_comm::{FrameSink, FrameSource, LinkPath};
use tensor_ir::{Error, Result};

use crate::{Assembler, Flow, Frame, Message, SessionLimits, violation};

/// How long the last frames of a session have to leave.
const LINGER: Duration = Duration::from_secs(2);
/// The backlog at which senders are told to wait.
const BACKLOG: u64 = 4 << 20;
/// The bytes that are handed to the link between flushes, and so may delay a control frame.
const BURST: usize = 64 << 10;

/// One side of a session, over whichever link it has.
pub struct Connection {
    /// What the server has set for the session.
    pub limits: SessionLimits,
    flow: Mutex<Flow>,
    /// None between links.
    sink: Mutex<Option<Box<dyn FrameSink>>>,
    /// Why a write to this link has failed.
    write_failure: Mutex<Option<io::Error>>,
    /// The last link ended in the middle of a message from the peer.
    cut_short: AtomicBool,
    /// There may be frames that whoever holds `sink` has not seen.
    dirty: AtomicBool,
    /// The waker of the task in `run`.
    task: Mutex<Option<Waker>>,
    backlog: AtomicU64,
    changed: Event,
    closed: Event,
    ended: OnceLock<Error>,
    bytes_sent: AtomicU64,
    bytes_received: AtomicU64,
}

/// Why a link is no longer read.
pub enum Stop {
    /// The session is over.
    Ended(Error),
    /// The link is gone, and the session can go on over another.
    Broken(String),
}

impl Connection {
    /// A session that starts on `sink`. This side takes `window`, and the peer `peer_window`.
    pub fn new(
        sink: Box<dyn FrameSink>,
        limits: SessionLimits,
        [window, peer_window]: [u64; 2],
    ) -> Self {
        Self {
            limits,
            flow: Mutex::new(Flow::new(window, peer_window)),
            sink: Mutex::new(Some(sink)),
            write_failure: Mutex::new(None),
            cut_short: AtomicBool::new(false),
            dirty: AtomicBool::new(false),
            task: Mutex::new(None),
            backlog: AtomicU64::new(0),
            changed: Event::new(),
            closed: Event::new(),
            ended: OnceLock::new(),
            bytes_sent: AtomicU64::new(0),
            bytes_received: AtomicU64::new(0),
        }
    }

    /// See [`Flow::pace`].
    pub fn pace(&self) {
        self.flow.lock().pace();
    }

    /// See [`Flow::expect_window`].
    pub fn expect_window(&self, window: u64) {
        self.flow.lock().expect_window(window);
    }

    /// Gives up the link, which must no longer be read. Returns the last message that has arrived.
    pub fn detach(&self) -> u64 {
        drop(self.sink.lock().take());
        *self.write_failure.lock() = None;
        self.flow.lock().received()
    }

    /// After `detach`: goes on over `sink`, with what follows the `peer_received` messages.
    pub fn resume(&self, sink: Box<dyn FrameSink>, peer_received: u64) {
        let resumed = self.flow.lock().resume(peer_received);
        resumed.unwrap_or_else(|cause| self.end(cause));
        *self.sink.lock() = Some(sink);
    }

    /// After `resume`: how many messages have crossed, if the last link has lost one.
    pub fn stuck_at(&self) -> Option<u64> {
        let flow = self.flow.lock();
        (self.cut_short.load(Ordering::Relaxed) || !flow.is_acknowledged()).then(|| flow.crossed())
    }

    /// Queues a message. It leaves with the next [`flush`](Self::flush).
    pub fn queue(&self, message: Message, payload: Bytes) {
        let mut flow = self.flow.lock();
        if self.ended.get().is_none() {
            flow.send(message, payload);
            self.backlog.store(flow.backlog(), Ordering::SeqCst);
        }
    }

    /// Writes what the link takes without waiting, and leaves the rest to the task.
    pub fn flush(&self) {
        // Until the task has first run there is no waker, and that first run flushes.
        let task = self.task.lock().clone();
        if let Some(task) = task {
            tensor_platform::unconstrained(|| self.write(&mut Context::from_waker(&task)));
        }
    }

    /// Gives the peer credit back.
    pub fn consume(&self, cost: u64) {
        if self.flow.lock().consume(cost) {
            self.flush();
        }
    }

    /// Whether the backlog is short; an error once the session has ended.
    #[inline]
    pub fn has_room(&self) -> Result<bool> {
        match self.ended.get() {
            Some(cause) => Err(cause.clone()),
            None => Ok(self.backlog.load(Ordering::SeqCst) < BACKLOG),
        }
    }

    /// Resolves once the backlog has been below half its limit, so that a run of messages fits.
    pub async fn room(&self) -> Result<()> {
        loop {
            let changed = self.changed.listen();
            if self.has_room()? && self.backlog.load(Ordering::SeqCst) < BACKLOG / 2 {
                return Ok(());
            }
            changed.await;
            // Another sender may have been quicker. To ask for half again could starve this one.
            if self.has_room()? {
                return Ok(());
            }
        }
    }

    /// The bytes of the frames that were sent, on all links.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Ordering::Relaxed)
    }

    /// The bytes of the frames that have arrived, on all links.
    pub fn bytes_received(&self) -> u64 {
        self.bytes_received.load(Ordering::Relaxed)
    }

    /// See [`Flow::free_backlog`].
    pub fn free_backlog(&self) -> usize {
        self.flow.lock().free_backlog()
    }

    /// The way that frames take just now, if the transport knows it.
    pub fn path(&self) -> Option<LinkPath> {
        let path = self.sink.lock().as_ref().and_then(|sink| sink.path());
        // A sender that found the sink locked has left its frames to us.
        self.flush();
        path
    }

    /// Resolves once the session has ended, with the cause.
    pub async fn ended(&self) -> Error {
        loop {
            let closed = self.closed.listen();
            match self.ended.get() {
                Some(cause) => return cause.clone(),
                None => closed.await,
            }
        }
    }

    /// The output of `work`, unless the session ends first.
    pub async fn while_open<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match select(pin!(work), pin!(self.ended())).await {
            Either::Left((output, _)) => output,
            Either::Right((cause, _)) => Err(cause),
        }
    }

    /// Ends the session, unless it has ended already, and tells the peer why.
    pub fn end(&self, cause: Error) {
        let mut flow = self.flow.lock();
        if self.ended.set(cause.clone()).is_ok() {
            flow.close(cause);
            drop(flow);
            self.changed.notify(usize::MAX);
            self.closed.notify(usize::MAX);
            self.task.lock().iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Reads the link and gives `handle` each message, until it breaks or the session ends.
    pub async fn run(
        &self,
        source: &mut dyn FrameSource,
        mut handle: impl FnMut(Message, Bytes) -> Result<()>,
    ) -> Stop {
        let SessionLimits { keep_alive, frame_limit, .. } = self.limits;
        let (mut assembler, mut tick) =
            (Assembler::new(frame_limit as usize), tensor_platform::sleep(keep_alive));
        let mut arrived = self.bytes_received.load(Ordering::Relaxed);
        let mut ticked = tensor_platform::Instant::now();
        let stop = poll_fn(|cx| {
            self.task.lock().get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            let mut broken = None;
            match self.read(cx, source, &mut assembler, &mut handle) {
                Poll::Ready(Stop::Ended(cause)) => self.end(cause),
                Poll::Ready(Stop::Broken(cause)) => broken = Some(cause),
                Poll::Pending => {}
            }
            // A browser holds back a hidden page's timers, but not the peer's keep-alives.
            let mut is_late = ticked.elapsed() >= keep_alive;
            while std::mem::take(&mut is_late) || Pin::new(&mut tick).poll(cx).is_ready() {
                (tick, ticked) =
                    (tensor_platform::sleep(keep_alive), tensor_platform::Instant::now());
                let mut flow = self.flow.lock();
                // On a slow link, any part of a message counts as a keep-alive.
                let now = self.bytes_received.load(Ordering::Relaxed) + source.partial() as u64;
                if std::mem::replace(&mut arrived, now) != now {
                    flow.reset_silence();
                }
                if !flow.tick() {
                    broken = Some("the link has gone silent".into());
                }
            }
            self.write(cx);
            let broken = broken.or_else(|| self.write_failure.lock().take().map(|e| e.to_string()));
            let stop = self.ended.get().cloned().map(Stop::Ended).or(broken.map(Stop::Broken));
            stop.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        self.cut_short.store(assembler.is_waiting() || source.partial() > 0, Ordering::Relaxed);
        stop
    }

    /// As `run` and then `linger`, for a link that no other replaces.
    pub async fn run_once(
        &self,
        source: &mut dyn FrameSource,
        handle: impl FnMut(Message, Bytes) -> Result<()>,
    ) {
        if let Stop::Broken(cause) = self.run(source, handle).await {
            self.detach();
            self.end(crate::lost(cause));
        }
        self.linger(source).await;
    }

    /// After `run`: sends the last frames, and waits for the peer to close. Closing a socket that
    /// has unread bytes would reset it, and the peer might never see why the session ended.
    pub async fn linger(&self, source: &mut dyn FrameSource) {
        if self.sink.lock().is_none() {
            return;
        }
        let closing = async {
            let close = |cx: &mut Context| {
                let Some(sink) = &mut *self.sink.lock() else { return Poll::Ready(Ok(())) };
                ready!(self.drain(&mut **sink, cx))?;
                sink.poll_close(cx)
            };
            let _ = poll_fn(close).await;
            while let Ok(Some(_)) =
                poll_fn(|cx| source.poll_frame(cx, tensor_compute::Request::CHUNK)).await
            {
            }
        };
        tensor_platform::within(LINGER, closing).await;
        self.detach();
    }

    fn read(
        &self,
        cx: &mut Context,
        source: &mut dyn FrameSource,
        assembler: &mut Assembler,
        handle: &mut impl FnMut(Message, Bytes) -> Result<()>,
    ) -> Poll<Stop> {
        // A peer that never pauses must not keep this task from writing, or others from running.
        for _ in 0..32 {
            let frame = match ready!(source.poll_frame(cx, assembler.limit())) {
                Ok(Some(frame)) => frame,
                Ok(None) => return Poll::Ready(Stop::Broken("the link was closed".into())),
                // On a new link, the same frame would come again.
                Err(e) if e.kind() == io::ErrorKind::InvalidInput => {
                    return Poll::Ready(Stop::Ended(violation(e)));
                }
                Err(e) => return Poll::Ready(Stop::Broken(e.to_string())),
            };
            self.bytes_received.fetch_add(frame.len() as u64, Ordering::Relaxed);
            let taken = assembler.take(frame).and_then(|whole| {
                let Some((mut head, payload)) = whole else { return Ok(()) };
                self.flow.lock().receive(&mut head)?;
                match head.message {
                    Message::Ack | Message::WindowUpdate { .. } => Ok(()),
                    Message::Close { cause } => Err(cause),
                    message => handle(message, payload),
                }
            });
            if let Err(cause) = taken {
                return Poll::Ready(Stop::Ended(cause));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn write(&self, cx: &mut Context) {
        self.dirty.store(true, Ordering::SeqCst);
        while self.dirty.load(Ordering::SeqCst) {
            let Some(mut slot) = self.sink.try_lock() else { return };
            self.dirty.store(false, Ordering::SeqCst);
            if let Some(sink) = &mut *slot
                && let Poll::Ready(Err(cause)) = self.drain(&mut **sink, cx)
            {
                (*slot, *self.write_failure.lock()) = (None, Some(cause));
                cx.waker().wake_by_ref();
            }
            drop(slot);
            // Orders the unlock before the next look at `dirty`.
            std::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    fn drain(&self, sink: &mut dyn FrameSink, cx: &mut Context) -> Poll<std::io::Result<()>> {
        loop {
            ready!(sink.poll_flush(cx))?;
            let mut pushed = 0;
            while pushed < BURST
                && let Some(frame) = self.next_frame()
            {
                pushed += frame.head.len() + frame.payload.len();
                frame.pieces(self.limits.frame_limit as usize).for_each(|piece| sink.push(piece));
            }
            if pushed == 0 {
                return Poll::Ready(Ok(()));
            }
            self.bytes_sent.fetch_add(pushed as u64, Ordering::Relaxed);
        }
    }

    fn next_frame(&self) -> Option<Frame> {
        let mut flow = self.flow.lock();
        let frame = flow.next_frame()?;
        let (now, before) = (flow.backlog(), self.backlog.swap(flow.backlog(), Ordering::SeqCst));
        drop(flow);
        if before >= BACKLOG / 2 && now < BACKLOG / 2 {
            self.changed.notify(usize::MAX);
        }
        Some(frame)
    }
}
