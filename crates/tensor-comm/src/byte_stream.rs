//! Buffering for transports that put frames on a stream of bytes.
//!
//! Small frames share a system call. Large ones go between the stream and their own buffer
//! without a copy.

use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

/// What is read ahead, and the size from which a frame is written from where it lies.
const SMALL: usize = crate::COPIED_PER_FRAME;
/// How much is masked or gathered before a write: it stays in the cache until the kernel copies it.
const STAGE: usize = 256 << 10;
/// Frames of this size and more get a recycled buffer, which spares its page faults.
const RECYCLED: usize = 768 << 10;
const SPARE_BUFFERS: usize = 8;

/// All links share these, so an idle one keeps none. A frame has only bytes that its own link read.
/// Nothing waits for the lock, which a forked child may find held for good.
static SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

struct Recycled(Vec<u8>);

impl AsRef<[u8]> for Recycled {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        if let Some(mut spares) = SPARES.try_lock()
            && spares.len() < SPARE_BUFFERS
        {
            self.0.clear();
            spares.push(std::mem::take(&mut self.0));
        }
    }
}

pub struct Reader<R> {
    stream: R,
    ahead: Vec<u8>,
    /// How much of `ahead` was consumed.
    used: usize,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, ahead: Vec::with_capacity(SMALL), used: 0 }
    }

    /// The bytes that were read ahead.
    pub fn ahead(&self) -> &[u8] {
        &self.ahead[self.used..]
    }

    pub fn consume(&mut self, count: usize) {
        self.used += count;
    }

    /// Reads further ahead. `false` is the end of the stream.
    pub fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        self.ahead.drain(..std::mem::take(&mut self.used));
        pin!(self.stream.read_buf(&mut self.ahead)).poll(cx).map_ok(|count| count > 0)
    }

    /// Reads until `frame` holds `len` bytes.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        frame: &mut Vec<u8>,
        len: usize,
    ) -> Poll<io::Result<()>> {
        if frame.capacity() == 0 && len >= RECYCLED {
            *frame = SPARES.try_lock().and_then(|mut spares| spares.pop()).unwrap_or_default();
        }
        frame.reserve(len - frame.len());
        loop {
            let ready = self.ahead().len().min(len - frame.len());
            frame.extend_from_slice(&self.ahead()[..ready]);
            self.consume(ready);
            let more = match len - frame.len() {
                0 => return Poll::Ready(Ok(())),
                1..SMALL => ready!(self.poll_more(cx))?,
                missing => {
                    ready!(pin!(self.stream.read_buf(&mut frame.limit(missing))).poll(cx))? > 0
                }
            };
            if !more {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }

    /// Hands on a frame that is complete.
    pub fn finish(&self, frame: Vec<u8>) -> Bytes {
        if frame.len() < RECYCLED { frame.into() } else { Bytes::from_owner(Recycled(frame)) }
    }
}

/// XORs `bytes` with the repeated `mask`.
pub fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

/// A frame on its way out.
pub struct Outgoing {
    pub header: [u8; 14],
    pub header_len: usize,
    pub body: Bytes,
    pub mask: Option<[u8; 4]>,
}

/// Writes the start of a large body, and gives how many bytes that was.
pub type WriteBody<W> = fn(&mut W, &mut Context<'_>, &Bytes) -> Poll<io::Result<usize>>;

pub struct Writer<W> {
    stream: W,
    write_body: WriteBody<W>,
    queue: VecDeque<Outgoing>,
    staged: Vec<u8>,
    /// How much of `staged` was written.
    written: usize,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    #[cfg(all(feature = "websocket", not(target_family = "wasm")))]
    pub fn new(stream: W) -> Self {
        Self::with_body_writer(stream, |stream, cx, body| Pin::new(stream).poll_write(cx, body))
    }

    pub fn with_body_writer(stream: W, write_body: WriteBody<W>) -> Self {
        Self { stream, write_body, queue: VecDeque::new(), staged: Vec::new(), written: 0 }
    }

    pub fn push(&mut self, frame: Outgoing) {
        self.queue.push_back(frame);
    }

    /// Gathers headers and small or masked bodies, up to a body that can go as it is.
    fn stage(&mut self) {
        self.staged.clear();
        self.written = 0;
        while let Some(frame) = self.queue.front_mut().filter(|_| self.staged.len() < STAGE) {
            self.staged.extend_from_slice(&frame.header[..std::mem::take(&mut frame.header_len)]);
            if frame.mask.is_none() && frame.body.len() >= SMALL {
                return;
            }
            // STAGE is a multiple of four, so every piece starts at the mask's first byte.
            let (start, len) = (self.staged.len(), frame.body.len().min(STAGE));
            self.staged.extend_from_slice(&frame.body[..len]);
            frame.body.advance(len);
            if let Some(mask) = frame.mask {
                apply_mask(&mut self.staged[start..], mask);
            }
            if frame.body.is_empty() {
                self.queue.pop_front();
            }
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if self.written == self.staged.len() {
                self.stage();
            }
            let stream = Pin::new(&mut self.stream);
            let count = if self.written < self.staged.len() {
                let count = ready!(stream.poll_write(cx, &self.staged[self.written..]))?;
                self.written += count;
                count
            } else if let Some(frame) = self.queue.front_mut() {
                let count = ready!((self.write_body)(stream.get_mut(), cx, &frame.body))?;
                frame.body.advance(count);
                count
            } else {
                return stream.poll_flush(cx);
            };
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
    }

    pub fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
