//! A real transport whose links fail after so many bytes. A proxy cannot do that to Iroh, which
//! finds its way round one.

use std::io;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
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

/// Each link carries the next of `allowances`, and then fails; if `silently`, without a word.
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
        let left =
            Arc::new(AtomicI64::new(self.allowances.lock().unwrap().next().unwrap_or(i64::MAX)));
        let (opening, silently) = (self.real.connect(rule), self.silently);
        Box::pin(async move {
            let Link { sink, source, peer } = opening.await?;
            let sink = Box::new(Half { real: sink, left: left.clone(), silently });
            Ok(Link { sink, source: Box::new(Half { real: source, left, silently }), peer })
        })
    }
}

struct Half<T> {
    real: T,
    left: Arc<AtomicI64>,
    silently: bool,
}

impl<T> Half<T> {
    /// Counts `bytes`, and fails if they are past the allowance.
    fn spend(&self, bytes: usize) -> Poll<io::Result<()>> {
        match self.left.fetch_sub(bytes as i64, SeqCst) >= bytes as i64 {
            true => Poll::Ready(Ok(())),
            false if self.silently => Poll::Pending,
            false => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
        }
    }
}

impl FrameSink for Half<Box<dyn FrameSink>> {
    fn push(&mut self, frame: Bytes) {
        if matches!(self.spend(frame.len()), Poll::Ready(Ok(()))) {
            self.real.push(frame);
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.real.poll_flush(cx))?;
        self.spend(0)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.real.poll_close(cx)
    }
}

impl FrameSource for Half<Box<dyn FrameSource>> {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        let frame = ready!(self.real.poll_frame(cx, limit));
        self.spend(frame.iter().flatten().map(Bytes::len).sum()).map(|spent| spent.and(frame))
    }
}
