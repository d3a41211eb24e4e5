//! What every transport provides.

use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::{BoxFuture, poll_fn};

use crate::DialRule;

/// A link of this crate keeps a copy of fewer bytes than this of each frame that it has sent. The
/// rest stays in the frame's own buffer.
pub const COPIED_PER_FRAME: usize = 8 << 10;

/// The sending half of a link.
pub trait FrameSink: Send {
    /// Queues a frame. The caller bounds the queue, by flushing before it adds much more.
    fn push(&mut self, frame: Bytes);

    /// Sends what is queued.
    ///
    /// Even after `Ready`, the waker may be woken when the transport has something of its own to
    /// send, and this should then be called again.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Sends what is queued, and ends this direction.
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// The way that frames take just now, if the transport knows it.
    fn path(&self) -> Option<LinkPath> {
        None
    }
}

/// The receiving half of a link.
pub trait FrameSource: Send {
    /// The next frame, or `None` at the end. One that claims more than `limit` bytes is an error
    /// of kind `InvalidInput`, before any memory is taken for it.
    fn poll_frame(&mut self, cx: &mut Context<'_>, limit: usize)
    -> Poll<io::Result<Option<Bytes>>>;

    /// How many bytes of the next frame have come. On a slow link this counts as a keep-alive.
    fn partial(&self) -> usize {
        0
    }

    /// Says that the peer has been let in, so it may now send more than a few KiB ahead.
    fn trust(&mut self) {}
}

/// An open link.
#[non_exhaustive]
pub struct Link {
    /// Where frames go.
    pub sink: Box<dyn FrameSink>,
    /// Where frames come from.
    pub source: Box<dyn FrameSource>,
    /// Who is at the other end.
    pub peer: Peer,
}

impl Link {
    /// A link of these halves.
    pub fn new(sink: Box<dyn FrameSink>, source: Box<dyn FrameSource>, peer: Peer) -> Self {
        Self { sink, source, peer }
    }

    /// Sends one frame.
    pub async fn send(&mut self, frame: Bytes) -> io::Result<()> {
        self.sink.push(frame);
        poll_fn(|cx| self.sink.poll_flush(cx)).await
    }

    /// Receives one frame of at most `limit` bytes. The end of the link is an error.
    pub async fn receive(&mut self, limit: usize) -> io::Result<Bytes> {
        let next = poll_fn(|cx| {
            let frame = self.source.poll_frame(cx, limit);
            if frame.is_pending() {
                // The transport may owe a pong. If the link is broken, reading will tell.
                let _ = self.sink.poll_flush(cx);
            }
            frame
        });
        let frame = next.await?;
        frame.ok_or_else(|| io::Error::new(io::ErrorKind::UnexpectedEof, "the link was closed"))
    }

    /// Ends the sending direction.
    pub async fn close(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.sink.poll_close(cx)).await
    }
}

/// The other end of a link.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Peer {
    /// This process.
    InProcess,
    /// One that the transport cannot name.
    Unknown,
    /// A socket.
    Socket(SocketAddr),
    /// An Iroh endpoint, which has proved that it holds this key.
    #[cfg(feature = "iroh")]
    Iroh(iroh::EndpointId),
}

/// The way that a link's frames take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkPath {
    /// Straight to this address.
    Direct(SocketAddr),
    /// Through the relay at this URL.
    Relayed(String),
    /// Through the proxy at this `host:port`.
    Proxied(String),
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InProcess => f.write_str("this process"),
            Self::Unknown => f.write_str("unknown"),
            Self::Socket(address) => address.fmt(f),
            #[cfg(feature = "iroh")]
            Self::Iroh(id) => write!(f, "iroh:{}", id.fmt_short()),
        }
    }
}

/// Why a link did not open.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The peer's name leads to no address.
    #[error("{0}")]
    NoAddress(String),
    /// Nothing answered, or not in this transport's protocol.
    #[error("{0}")]
    Unreachable(String),
    /// The peer's certificate is not trusted, or TLS failed in another way.
    #[error("{0}")]
    Tls(String),
    /// A proxy or a relay on the way to the peer failed, refused, or is not trusted.
    #[error("{cause}; {remedy}")]
    Blocked {
        /// What happened.
        cause: String,
        /// What to do about it.
        remedy: String,
    },
    /// The peer is a web page of this origin, which may not connect.
    #[error("a web page was refused: its origin {0:?} is not allowed")]
    Origin(String),
}

/// A link that is being opened.
pub type Opening = BoxFuture<'static, Result<Link, LinkError>>;

/// A page has one thread, so there the future need not be `Send`.
#[cfg(all(any(feature = "websocket", feature = "iroh"), target_family = "wasm"))]
pub(crate) fn opening(future: impl Future<Output = Result<Link, LinkError>> + 'static) -> Opening {
    Box::pin(send_wrapper::SendWrapper::new(future))
}

#[cfg(all(feature = "iroh", not(target_family = "wasm")))]
pub(crate) fn opening(
    future: impl Future<Output = Result<Link, LinkError>> + Send + 'static,
) -> Opening {
    Box::pin(future)
}

/// Opens links to one peer.
pub trait Connector: Send + Sync {
    /// Opens a link, to an address that `rule` allows.
    fn connect(&self, rule: DialRule) -> Opening;
}

/// Takes the links that peers open.
pub trait Listener: Send {
    /// The next link. Its handshake runs in the returned future, so a slow peer delays no other.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>>;
}

pub(crate) fn too_long(len: u64, limit: usize) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        format!("a frame of {len} bytes is past the limit of {limit}"),
    )
}

pub(crate) fn unreachable(cause: impl fmt::Display) -> LinkError {
    LinkError::Unreachable(cause.to_string())
}
