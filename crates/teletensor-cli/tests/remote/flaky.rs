//! A real transport whose links fail after so many bytes. A proxy cannot do that to Iroh, which
//! finds its way round one.

use std::io;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use teletensor::transport::{Connector, DialRule, FrameSink, FrameSource, Link, Opening};
use teletensor::{Device, IrohHost, RemoteHost, RemoteOptions};
use tensor_comm::websocket::WebSocketUrl;
use tensor_testkit::Server;

pub fn connector(server: &Server) -> Box<dyn Connector> {
    match server.spec.parse::<IrohHost>() {
        Ok(host) if server.spec.starts_with("iroh") => Box::new(host),
        _ => Box::new(server.spec.parse::<WebSocketUrl>().unwrap()),
    }
}

/// Each link carries the next of `allowances` each way, and then fails; if `silently`, without a word.
pub fn flaky(
    server: &Server,
    allowances: impl Iterator<Item = i64> + Send + 'static,
    silently: bool,
) -> RemoteOptions {
    let flaky =
        Flaky { real: connector(server), allowances: Mutex::new(Box::new(allowances)), silently };
    Device::remote_options(&RemoteHost::custom("flaky", flaky)).new_session()
}

struct Flaky {
    real: Box<dyn Connector>,
    allowances: Mutex<Box<dyn Iterator<Item = i64> + Send>>,
    silently: bool,
}

impl Connector for Flaky {
    fn connect(&self, rule: DialRule) -> Opening {
        let left = self.allowances.lock().unwrap().next().unwrap_or(i64::MAX);
        let (opening, silently) = (self.real.connect(rule), self.silently);
        Box::pin(async move {
            let Link { sink, source, peer, .. } = opening.await?;
            let sink = Box::new(Half { real: sink, left, silently, closed: false });
            let source = Box::new(Half { real: source, left, silently, closed: false });
            Ok(Link::new(sink, source, peer))
        })
    }
}

struct Half<T> {
    real: T,
    left: i64,
    silently: bool,
    closed: bool,
}

impl FrameSink for Half<Box<dyn FrameSink>> {
    fn push(&mut self, frame: Bytes) {
        self.left -= frame.len() as i64;
        if self.left >= 0 {
            self.real.push(frame);
        }
    }

    /// What came before the cut still arrives, and the server then drops the link.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.left < 0 && !self.silently { self.poll_close(cx) } else { self.real.poll_flush(cx) }
    }

    /// Closing a QUIC stream twice is an error, which would drop the link with what it still holds.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.closed {
            ready!(self.real.poll_close(cx))?;
            self.closed = true;
        }
        Poll::Ready(Ok(()))
    }
}

impl FrameSource for Half<Box<dyn FrameSource>> {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        if self.left >= 0 {
            let frame = ready!(self.real.poll_frame(cx, limit))?;
            self.left -= frame.as_ref().map_or(0, Bytes::len) as i64;
            if self.left >= 0 {
                return Poll::Ready(Ok(frame));
            }
        }
        if self.silently {
            Poll::Pending
        } else {
            Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
        }
    }
}
