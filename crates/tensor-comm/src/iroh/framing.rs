//! Frames on a QUIC stream: each is its length, as four little-endian bytes, and then its bytes.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use iroh::TransportAddr;
use iroh::endpoint::{Connection, RecvStream, SendStream};

use super::endpoint::WINDOW;
use super::shared_endpoint::SharedEndpoint;
use crate::byte_stream::{Outgoing, Reader, Writer};
use crate::link::too_long;
use crate::{COPIED_PER_FRAME, FrameSink, FrameSource, Link, LinkPath, Peer};

/// The endpoint that a link was dialled from, which the link keeps open.
pub enum Dialler {
    Library(Arc<SharedEndpoint>),
    Application(#[allow(dead_code, reason = "it is only kept")] iroh::Endpoint),
}

/// A link on `streams`. One that was accepted has no `dialler`: its router keeps the endpoint.
pub fn link(
    connection: Connection,
    (sender, receiver): (SendStream, RecvStream),
    dialler: Option<Dialler>,
) -> Link {
    let peer = Peer::Iroh(connection.remote_id());
    let writer = Writer::with_body_writer(sender, share_body);
    let sink = Sink { writer, connection: connection.clone(), dialler, is_closing: false };
    let source = Source { reader: Reader::new(receiver), connection, len: None, frame: Vec::new() };
    Link::new(Box::new(sink), Box::new(source), peer)
}

/// Gives QUIC the body's own buffer, which it keeps until the peer acknowledges it. A copy would be
/// up to a window of memory that no limit counts.
///
/// The tail is left to be copied. A peer may delay the acknowledgement of the last packet, and a
/// tensor must be free by the time that its reader's next op arrives.
fn share_body(
    stream: &mut SendStream,
    cx: &mut Context<'_>,
    body: &Bytes,
) -> Poll<io::Result<usize>> {
    let mut chunks = [body.slice(..=body.len() - COPIED_PER_FRAME)];
    let mut chunks = &mut chunks[..];
    pin!(stream.write_many_chunks(&mut chunks)).poll(cx).map_err(io::Error::from)
}

struct Sink {
    writer: Writer<SendStream>,
    connection: Connection,
    dialler: Option<Dialler>,
    is_closing: bool,
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Some(Dialler::Library(shared)) = &self.dialler
            && !self.is_closing
        {
            shared.clone().linger();
        }
    }
}

impl FrameSink for Sink {
    fn push(&mut self, body: Bytes) {
        let mut header = [0; 14];
        header[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        self.writer.push(Outgoing { header, header_len: 4, body, mask: None });
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.poll_flush(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_closing = true;
        self.writer.poll_close(cx)
    }

    fn path(&self) -> Option<LinkPath> {
        match self.connection.paths().iter().find(|path| path.is_selected())?.remote_addr() {
            TransportAddr::Ip(address) => Some(LinkPath::Direct(*address)),
            TransportAddr::Relay(url) => Some(LinkPath::Relayed(url.to_string())),
            _ => None,
        }
    }
}

struct Source {
    reader: Reader<RecvStream>,
    connection: Connection,
    /// The length of the frame that is being read.
    len: Option<usize>,
    frame: Vec<u8>,
}

impl FrameSource for Source {
    fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
    ) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            if let Some(len) = self.len {
                ready!(self.reader.poll_fill(cx, &mut self.frame, len))?;
                self.len = None;
                return Poll::Ready(Ok(Some(self.reader.finish(std::mem::take(&mut self.frame)))));
            }
            match self
                .reader
                .ahead()
                .first_chunk()
                .map(|header| u32::from_le_bytes(*header) as usize)
            {
                Some(len) if len > limit => return Poll::Ready(Err(too_long(len as u64, limit))),
                Some(len) => {
                    self.reader.consume(4);
                    self.len = Some(len);
                }
                None if ready!(self.reader.poll_more(cx))? => {}
                None => return Poll::Ready(Ok(None)),
            }
        }
    }

    fn partial(&self) -> usize {
        self.frame.len()
    }

    fn trust(&mut self) {
        self.connection.set_receive_window(WINDOW.into());
    }
}
