//! Bytes on their way between the host and the device.

use std::time::Duration;

use bytes::Bytes;
use cubecl::server::Handle;
use tensor_compute::{PendingRead, StartedRead};
use tensor_ir::{DType, Error, ErrorKind, Layout, Result};

use crate::context::Context;
use crate::faults::PendingError;
use crate::kernels::copy;
use crate::launch::ELEMENT;
use crate::queue::Ticket;
use crate::view::View;

/// A read goes through at most this much of the driver's host memory at once.
const STAGE: u64 = 16 << 20;

/// Bytes of one buffer.
struct Span<'a> {
    buffer: &'a Handle,
    start: u64,
    len: u64,
}

impl Span<'_> {
    /// The whole words that it lies in, since the driver moves nothing less.
    fn words(&self) -> Handle {
        let end = (self.start + self.len).next_multiple_of(4);
        self.buffer
            .clone()
            .offset_start(self.start / 4 * 4)
            .offset_end(self.buffer.size_in_used() - end)
    }

    /// Where it lies in its words.
    fn range(&self) -> std::ops::Range<usize> {
        (self.start % 4) as usize..(self.start % 4 + self.len) as usize
    }
}

/// Where the `len` bytes from `start` of a view's storage lie, in spans of at most [`STAGE`].
fn spans(view: &View, start: u64, len: u64) -> impl Iterator<Item = Span<'_>> {
    let part_bytes = view.storage.part_bytes as u64;
    (0..).zip(&view.storage.parts).flat_map(move |(number, buffer)| {
        let origin = number * part_bytes;
        let end = (start + len).min(origin + part_bytes);
        let span = move |at: u64| Span { buffer, start: at - origin, len: STAGE.min(end - at) };
        (start.max(origin)..end).step_by(STAGE as usize).map(span)
    })
}

/// A read of one span or none, which later batches do not wait for.
struct Read {
    ticket: Ticket,
    range: std::ops::Range<usize>,
    pending: PendingError,
}

impl PendingRead<Context> for Read {
    fn wait(&mut self, cx: &mut Context, timeout: Duration) -> Result<Option<Bytes>> {
        let Some(buffers) = cx.wait_for(&self.ticket, timeout)? else { return Ok(None) };
        self.pending.check()?;
        Ok(Some(buffers.first().map_or_else(Bytes::new, |words| words.slice(self.range.clone()))))
    }
}

impl Context {
    /// Puts `data` at byte `offset` of a packed tensor.
    pub fn upload(&mut self, target: &View, offset: u64, mut data: &[u8]) -> Result<()> {
        self.launch_held()?;
        let size = target.dtype.size();
        let mut place = offset as usize / size;
        for span in spans(target, offset, data.len() as u64) {
            let mut bytes = data.split_off(..span.len as usize).unwrap_or_default().to_vec();
            if target.dtype == DType::Bool {
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            let count = bytes.len() / size;
            // Past the tensor's end, any bytes will do to fill a word.
            let is_last = (place + count) * size == target.storage.bytes;
            if span.start % 4 == 0 && (span.len % 4 == 0 || is_last) {
                self.write_buffer(&span.words(), bytes)?;
            } else {
                let piece = self.allocate(&[count], target.dtype)?;
                self.write_buffer(
                    &Span { buffer: piece.place()?.0, start: 0, ..span }.words(),
                    bytes,
                )?;
                copy::assign(self, &target.with(Layout::of(place, [(count, 1)])), &piece)?;
            }
            place += count;
        }
        Ok(())
    }

    /// Writes `bytes` over `words`, with zeros to fill the last one.
    pub fn write_buffer(&mut self, words: &Handle, mut bytes: Vec<u8>) -> Result<()> {
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let len = bytes.len() as u64;
        self.gpu.runtime.submit(move |client| {
            client.write(words, cubecl::bytes::Bytes::from_bytes_vec(bytes));
            Ok(())
        })?;
        // The driver holds a copy until it has run, so few writes may be on their way.
        let share = self.gpu.features.quantum() / 4 * len / STAGE;
        self.queued(share.max(len / 4 * ELEMENT))
    }

    /// A view's bytes, or its `pending` error. A small read is only started.
    pub fn download(&mut self, view: &View, pending: &PendingError) -> Result<StartedRead<Self>> {
        let packed =
            if view.layout.is_contiguous() { view.clone() } else { copy::pack(self, view)? };
        let size = view.dtype.size() as u64;
        let len = view.numel() as u64 * size;
        let spans = Vec::from_iter(spans(&packed, packed.layout.offset as u64 * size, len));
        if spans.len() <= 1 {
            let ticket = self.fetch(spans.iter().map(Span::words).collect())?;
            let range = spans.first().map_or(0..0, Span::range);
            return Ok(StartedRead::Pending(Box::new(Read {
                ticket,
                range,
                pending: pending.clone(),
            })));
        }

        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len as usize).map_err(|_| {
            let message = format!("out of memory: the host has no {len} bytes for a read");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        for span in spans {
            let ticket = self.fetch(vec![span.words()])?;
            bytes.extend_from_slice(&self.wait(&ticket)?[0][span.range()]);
            pending.check()?;
        }
        Ok(StartedRead::Ready(bytes.into()))
    }
}
