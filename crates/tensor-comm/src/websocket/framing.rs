//! WebSocket messages on an upgraded stream.
//!
//! Tungstenite does the handshake and codes the headers. Its stream type is not used after that:
//! its halves share a lock, it copies each message through a buffer, and its size limit cannot
//! rise once a peer is known.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use crate::byte_stream::{Outgoing, Reader, Writer, apply_mask};
use crate::link::too_long;
use crate::{FrameSink, FrameSource, Link, LinkPath, Peer};

const CONTROL_LIMIT: usize = 125;

pub fn link<R, W>(reader: R, writer: W, role: Role, path: LinkPath) -> Link
where
    R: AsyncRead + Unpin + Send + 'static,
    W: AsyncWrite + Unpin + Send + 'static,
{
    let peer = match &path {
        LinkPath::Direct(address) => Peer::Socket(*address),
        // A proxy does not say to which address it has connected.
        _ => Peer::Unknown,
    };
    let ping = Arc::<Ping>::default();
    let sink = Sink { writer: Writer::new(writer), role, ping: ping.clone(), closing: false, path };
    let source = Source {
        reader: Reader::new(reader),
        role,
        ping,
        piece: None,
        message: None,
        control: Vec::new(),
    };
    Link::new(Box::new(sink), Box::new(source), peer)
}

/// The latest ping that has no answer yet. Only the latest needs one.
#[derive(Default)]
struct Ping {
    body: Mutex<Option<Bytes>>,
    sink: AtomicWaker,
}

struct Sink<W> {
    writer: Writer<W>,
    role: Role,
    ping: Arc<Ping>,
    closing: bool,
    path: LinkPath,
}

impl<W: AsyncWrite + Unpin> Sink<W> {
    fn queue(&mut self, opcode: OpCode, body: Bytes) {
        let mask = (self.role == Role::Client).then(rand::random);
        let (fields, mut header) =
            (FrameHeader { opcode, mask, ..FrameHeader::default() }, [0; 14]);
        let formatted = fields.format(body.len() as u64, &mut &mut header[..]);
        debug_assert!(formatted.is_ok(), "no header is longer than 14 bytes");
        self.writer.push(Outgoing {
            header,
            header_len: fields.len(body.len() as u64),
            body,
            mask,
        });
    }
}

impl<W: AsyncWrite + Unpin + Send> FrameSink for Sink<W> {
    fn push(&mut self, frame: Bytes) {
        self.queue(OpCode::Data(Data::Binary), frame);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.ping.sink.register(cx.waker());
        loop {
            ready!(self.writer.poll_flush(cx))?;
            let Some(body) = self.ping.body.lock().take() else { return Poll::Ready(Ok(())) };
            self.queue(OpCode::Control(Control::Pong), body);
        }
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.closing, true) {
            self.queue(OpCode::Control(Control::Close), Bytes::new());
        }
        self.writer.poll_close(cx)
    }

    fn path(&self) -> Option<LinkPath> {
        Some(self.path.clone())
    }
}

/// A WebSocket frame whose body is being read into `start..end` of its buffer.
struct Piece {
    header: FrameHeader,
    start: usize,
    end: usize,
}

struct Source<R> {
    reader: Reader<R>,
    role: Role,
    ping: Arc<Ping>,
    piece: Option<Piece>,
    /// The message so far, if one has begun.
    message: Option<Vec<u8>>,
    control: Vec<u8>,
}

fn invalid(why: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

impl<R: AsyncRead + Unpin> Source<R> {
    /// Checks a header against the state of the message, and says where its body goes.
    fn begin(&mut self, header: FrameHeader, len: u64, limit: usize) -> io::Result<Piece> {
        if header.rsv1
            || header.rsv2
            || header.rsv3
            || header.mask.is_some() != (self.role == Role::Server)
        {
            return Err(invalid("a WebSocket frame has the wrong flags"));
        }
        let (start, limit) = match (header.opcode, &self.message) {
            (OpCode::Control(_), _) if header.is_final => (0, CONTROL_LIMIT),
            (OpCode::Data(Data::Binary), None) => (0, limit),
            (OpCode::Data(Data::Continue), Some(message)) => (message.len(), limit),
            (opcode, _) => return Err(invalid(format!("unexpected WebSocket frame: {opcode}"))),
        };
        match len.saturating_add(start as u64) {
            end if end > limit as u64 => Err(too_long(end, limit)),
            end => Ok(Piece { header, start, end: end as usize }),
        }
    }
}

impl<R: AsyncRead + Unpin + Send> FrameSource for Source<R> {
    fn partial(&self) -> usize {
        self.message.as_ref().map_or(0, Vec::len)
    }

    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            let Some(Piece { header, start, end }) = &self.piece else {
                let mut cursor = Cursor::new(self.reader.ahead());
                if let Some((header, len)) = FrameHeader::parse(&mut cursor).map_err(invalid)? {
                    self.reader.consume(cursor.position() as usize);
                    self.piece = Some(self.begin(header, len, limit)?);
                } else if !ready!(self.reader.poll_more(cx))? {
                    return Poll::Ready(Ok(None));
                }
                continue;
            };
            let body = match header.opcode {
                OpCode::Control(_) => &mut self.control,
                OpCode::Data(_) => self.message.get_or_insert_default(),
            };
            ready!(self.reader.poll_fill(cx, body, *end))?;
            if let Some(mask) = header.mask {
                apply_mask(&mut body[*start..], mask);
            }
            let (opcode, is_final) = (header.opcode, header.is_final);
            self.piece = None;
            match opcode {
                OpCode::Data(_) if is_final => {
                    return Poll::Ready(Ok(self
                        .message
                        .take()
                        .map(|message| self.reader.finish(message))));
                }
                OpCode::Control(Control::Close) => return Poll::Ready(Ok(None)),
                OpCode::Control(Control::Ping) => {
                    *self.ping.body.lock() = Some(std::mem::take(&mut self.control).into());
                    self.ping.sink.wake();
                }
                _ => self.control.clear(),
            }
        }
    }
}
