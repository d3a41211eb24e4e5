//! Drives a [`Flow`] over a link. Client and server each have one for a session.
//!
//! One task reads the link. Whoever has something to send writes it on its own thread, which
//! spares a hand-off; the task takes over only when the link is full.

use std::future::poll_fn;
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
use tensor_ir::{Error, ErrorKind, Result};
use tensor_router::{Traffic, platform};

use crate::protocol::{Flow, Frame, HEAD_LIMIT, Head, Message, violation};

/// How often [`Flow::tick`] is called.
const TICK: Duration = Duration::from_secs(5);
/// How long the last frames of a session have to leave.
const LINGER: Duration = Duration::from_secs(2);
/// The backlog at which senders are told to wait.
const BACKLOG: u64 = 4 << 20;
/// The bytes that are handed to the link between flushes, and so may delay a control frame.
const BURST: usize = 64 << 10;

pub struct Connection {
    flow: Mutex<Flow>,
    sink: Mutex<Box<dyn FrameSink>>,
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

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::SessionLost, format!("session lost: {cause}"))
}

impl Connection {
    pub fn new(sink: Box<dyn FrameSink>, peer_window: u64) -> Self {
        Self {
            flow: Mutex::new(Flow::new(peer_window)),
            sink: Mutex::new(sink),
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
            platform::unconstrained(|| self.write(&mut Context::from_waker(&task)));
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

    /// Resolves once the backlog is short.
    pub async fn room(&self) -> Result<()> {
        while !self.has_room()? {
            let changed = self.changed.listen();
            if !self.has_room()? {
                changed.await;
            }
        }
        Ok(())
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            bytes_sent: self.bytes_sent.load(Ordering::Relaxed),
            bytes_received: self.bytes_received.load(Ordering::Relaxed),
            ..Traffic::default()
        }
    }

    pub fn transfer_backlog(&self) -> usize {
        self.flow.lock().transfer_backlog()
    }

    pub fn path(&self) -> Option<LinkPath> {
        let path = self.sink.lock().path();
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

    /// Reads the link and gives `handle` each message, until the session ends. Returns why it did.
    pub async fn run(
        &self,
        source: &mut dyn FrameSource,
        mut handle: impl FnMut(Message, Bytes) -> Result<()>,
    ) -> Error {
        let (mut head, mut tick) = (None, platform::sleep(TICK));
        poll_fn(|cx| {
            self.task.lock().get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            while Pin::new(&mut tick).poll(cx).is_ready() {
                tick = platform::sleep(TICK);
                let alive = self.flow.lock().tick();
                alive.unwrap_or_else(|cause| self.end(cause));
            }
            if let Poll::Ready(Err(cause)) = self.read(cx, source, &mut head, &mut handle) {
                self.end(cause);
            }
            self.write(cx);
            self.ended.get().map_or(Poll::Pending, |cause| Poll::Ready(cause.clone()))
        })
        .await
    }

    /// After `run`: sends the last frames, and waits for the peer to close. Closing a socket that
    /// has unread bytes would reset it, and the peer might never see why the session ended.
    pub async fn linger(&self, source: &mut dyn FrameSource) {
        let closing = async {
            let close = |cx: &mut Context| {
                let mut sink = self.sink.lock();
                ready!(self.drain(&mut **sink, cx))?;
                sink.poll_close(cx)
            };
            let _ = poll_fn(close).await;
            while let Ok(Some(_)) =
                poll_fn(|cx| source.poll_frame(cx, tensor_ir::Request::CHUNK)).await
            {}
        };
        platform::within(LINGER, closing).await;
    }

    fn read(
        &self,
        cx: &mut Context,
        source: &mut dyn FrameSource,
        waiting: &mut Option<Head>,
        handle: &mut impl FnMut(Message, Bytes) -> Result<()>,
    ) -> Poll<Result<()>> {
        // A peer that never pauses must not keep this task from writing, or others from running.
        for _ in 0..32 {
            let payload_len = waiting.as_ref().and_then(|head| head.message.payload_len());
            let frame =
                ready!(source.poll_frame(cx, payload_len.unwrap_or(HEAD_LIMIT))).map_err(lost)?;
            let frame = frame.ok_or_else(|| lost("the link was closed"))?;
            self.bytes_received.fetch_add(frame.len() as u64, Ordering::Relaxed);
            let (head, payload) = match waiting.take() {
                Some(head) if payload_len == Some(frame.len()) => (head, frame),
                Some(_) => return Poll::Ready(Err(violation("a chunk is shorter than announced"))),
                None => match Head::decode(&frame)? {
                    head if head.message.payload_len().is_some() => {
                        *waiting = Some(head);
                        continue;
                    }
                    head => (head, Bytes::new()),
                },
            };
            self.flow.lock().receive(&head)?;
            match head.message {
                Message::Ack => {}
                Message::Close { cause } => return Poll::Ready(Err(cause)),
                message => handle(message, payload)?,
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn write(&self, cx: &mut Context) {
        self.dirty.store(true, Ordering::SeqCst);
        while self.dirty.load(Ordering::SeqCst) {
            let Some(mut sink) = self.sink.try_lock() else { return };
            self.dirty.store(false, Ordering::SeqCst);
            let drained = self.drain(&mut **sink, cx);
            drop(sink);
            // Orders the unlock before the next look at `dirty`.
            std::sync::atomic::fence(Ordering::SeqCst);
            if let Poll::Ready(Err(cause)) = drained {
                return self.end(lost(cause));
            }
        }
    }

    fn drain(&self, sink: &mut dyn FrameSink, cx: &mut Context) -> Poll<std::io::Result<()>> {
        loop {
            ready!(sink.poll_flush(cx))?;
            let mut pushed = 0;
            while pushed < BURST
                && let Some(Frame { head, payload }) = self.next_frame()
            {
                let coded = head.encode();
                pushed += coded.len() + payload.len();
                sink.push(coded);
                if head.message.payload_len().is_some() {
                    sink.push(payload);
                }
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
