//! Links inside one process.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_channel::mpsc::{Receiver, Sender, channel};
use futures_util::StreamExt;

use crate::link::{too_long, unreachable};
use crate::{Connector, DialRule, FrameSink, FrameSource, Link, Listener, Opening, Peer};

/// How many frames, or links not yet accepted, wait before their sender has to.
const DEPTH: usize = 16;

/// The two ends of a link.
pub fn pair() -> (Link, Link) {
    let ((a_out, b_in), (b_out, a_in)) = (channel(DEPTH), channel(DEPTH));
    let end = |sender, receiver: Receiver<Bytes>| {
        let sink = Sink { sender, queue: VecDeque::new() };
        Link::new(Box::new(sink), Box::new(receiver), Peer::InProcess)
    };
    (end(a_out, a_in), end(b_out, b_in))
}

/// A listener, and the connector that reaches it.
pub fn transport() -> (impl Connector + Clone, impl Listener) {
    channel::<Link>(DEPTH)
}

struct Sink {
    sender: Sender<Bytes>,
    queue: VecDeque<Bytes>,
}

impl FrameSink for Sink {
    fn push(&mut self, frame: Bytes) {
        self.queue.push_back(frame);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let closed = |_| io::Error::from(io::ErrorKind::BrokenPipe);
        while let Some(frame) = self.queue.front() {
            ready!(self.sender.poll_ready(cx)).map_err(closed)?;
            self.sender.start_send(frame.clone()).map_err(closed)?;
            self.queue.pop_front();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx).map_ok(|()| self.sender.close_channel())
    }
}

impl FrameSource for Receiver<Bytes> {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        self.poll_next_unpin(cx).map(|frame| match frame {
            Some(frame) if frame.len() > limit => Err(too_long(frame.len() as u64, limit)),
            frame => Ok(frame),
        })
    }
}

impl Connector for Sender<Link> {
    fn connect(&self, _: DialRule) -> Opening {
        let (near, far) = pair();
        let sent = self.clone().try_send(far);
        let opened = sent.map(|()| near).map_err(|_| unreachable("the listener is gone"));
        Box::pin(std::future::ready(opened))
    }
}

impl Listener for Receiver<Link> {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>> {
        match ready!(self.poll_next_unpin(cx)) {
            Some(link) => Poll::Ready(Ok(Box::pin(std::future::ready(Ok(link))))),
            None => Poll::Pending,
        }
    }
}
