//! Bytes on their way between the host and the device.

use std::sync::mpsc::channel;

use bytes::Bytes;
use tensor_compute::Reservation;
use tensor_ir::{DType, Error, ErrorKind, Layout, Result};
use wgpu::BufferUsages;

use crate::context::Context;
use crate::kernels::copy;
use crate::view::View;

/// A read goes through at most this much of the driver's host memory at once.
const STAGE: u64 = 16 << 20;

/// Bytes of one buffer: it, their start and their number.
type Span = (wgpu::Buffer, u64, u64);

struct Downloaded {
    bytes: Bytes,
    _counted: Reservation,
}

impl AsRef<[u8]> for Downloaded {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Where the `len` bytes from `start` of a view's storage lie.
fn spans(view: &View, start: u64, len: u64) -> impl Iterator<Item = Span> {
    let part_bytes = view.storage.part_bytes as u64;
    (0..).zip(&view.storage.parts).filter_map(move |(number, part)| {
        let origin = number * part_bytes;
        let (from, to) = (start.max(origin), (start + len).min(origin + part_bytes));
        (from < to).then(|| (part.raw.clone(), from - origin, to - from))
    })
}

impl Context {
    /// Puts `data` at byte `offset` of a packed tensor.
    pub fn upload(&mut self, target: &View, offset: u64, data: &[u8]) -> Result<()> {
        let truths: Vec<u8> = if target.dtype == DType::Bool {
            data.iter().map(|byte| u8::from(*byte != 0)).collect()
        } else {
            Vec::new()
        };
        let (mut data, size) =
            (if truths.is_empty() { data } else { &truths }, target.dtype.size());
        let mut place = offset as usize / size;
        for (buffer, start, len) in spans(target, offset, data.len() as u64) {
            let (bytes, count);
            ((bytes, data), count) = (data.split_at(len as usize), len as usize / size);
            // The driver writes whole words. Past the tensor's end, any bytes will do.
            if start % 4 == 0 && (len % 4 == 0 || (place + count) * size == target.storage.bytes) {
                self.write_words(&buffer, start, bytes)?;
            } else {
                let piece = self.allocate(&[count], target.dtype)?;
                self.write_words(piece.place()?.0, 0, bytes)?;
                copy::assign(self, &target.with(Layout::of(place, [(count, 1)])), &piece)?;
            }
            place += count;
        }
        Ok(())
    }

    fn write_words(&mut self, buffer: &wgpu::Buffer, start: u64, bytes: &[u8]) -> Result<()> {
        match bytes.len() % 4 {
            0 => self.stream.write(buffer, start, bytes),
            over => self.stream.write(buffer, start, &[bytes, &[0; 4][over..]].concat()),
        }
    }

    /// A view's bytes. The same wait resolves every pending error.
    pub fn download(&mut self, view: &View) -> Result<Bytes> {
        let packed =
            if view.layout.is_contiguous() { view.clone() } else { copy::pack(self, view)? };
        let size = view.dtype.size() as u64;
        let len = view.numel() as u64 * size;
        let counted = self.budget.reserve_on_host(len).map_err(|cause| cause.context("read"))?;
        let bytes =
            self.fetch(spans(&packed, packed.layout.offset as u64 * size, len).collect())?;
        Ok(Bytes::from_owner(Downloaded { bytes, _counted: counted }))
    }

    /// The bytes of `spans`, once the commands so far have run. It resolves every pending error.
    pub fn fetch(&mut self, mut spans: Vec<Span>) -> Result<Bytes> {
        let wanted = spans.iter().map(|(_, _, len)| *len as usize).sum();
        let flags = self.faults.in_use();
        spans.extend(flags.clone().map(|(buffer, len)| (buffer, 0, len)));
        let mut bytes = Vec::new();
        let refused = |_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("out of memory: the host has no {wanted} bytes for a read"),
            )
        };
        bytes
            .try_reserve_exact(wanted + flags.as_ref().map_or(0, |(_, len)| *len as usize))
            .map_err(refused)?;

        let (mut round, mut total) = (Vec::new(), 0);
        for (buffer, start, len) in spans {
            for done in (0..len).step_by(STAGE as usize / 2) {
                let len = (len - done).min(STAGE / 2);
                if total + len + 8 > STAGE {
                    self.stage(
                        &std::mem::take(&mut round),
                        std::mem::take(&mut total),
                        &mut bytes,
                    )?;
                }
                round.push((buffer.clone(), start + done, len));
                total += len + 8;
            }
        }
        self.stage(&round, total, &mut bytes)?;
        if let Some((buffer, _)) = flags.filter(|_| bytes[wanted..].iter().any(|byte| *byte != 0)) {
            self.stream.clear(&buffer);
        }
        self.faults.resolve(&bytes[wanted..]);
        bytes.truncate(wanted);
        Ok(bytes.into())
    }

    /// Appends the bytes of `spans`, which take at most `total` when widened to whole words.
    fn stage(&mut self, spans: &[Span], total: u64, bytes: &mut Vec<u8>) -> Result<()> {
        if spans.is_empty() {
            return self.stream.finish();
        }
        let staging = match self.staging.take().filter(|buffer| buffer.size() >= total) {
            Some(buffer) => buffer,
            None => self.gpu.buffer(
                total.next_power_of_two(),
                BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            )?,
        };
        let (mut ranges, mut end) = (Vec::new(), 0);
        for (buffer, start, len) in spans {
            let words = (start % 4 + len).next_multiple_of(4);
            self.stream.copy((buffer, start / 4 * 4), (&staging, end), words);
            ranges.push((end + start % 4) as usize..(end + start % 4 + len) as usize);
            end += words;
        }
        self.stream.flush()?;
        let (sender, mapped) = channel();
        self.gpu.catching(|_| {
            staging.map_async(wgpu::MapMode::Read, ..end, move |result| drop(sender.send(result)))
        })?;
        self.stream.finish()?;
        // Another session's wait may be the one that calls back.
        let mapped = loop {
            match mapped.recv_timeout(std::time::Duration::from_micros(200)) {
                Err(std::sync::mpsc::RecvTimeoutError::Timeout) => {
                    drop(self.gpu.catching(|device| device.poll(wgpu::PollType::Poll))?)
                }
                result => break result.ok().and_then(Result::ok),
            }
        };
        let view = mapped.and_then(|()| staging.get_mapped_range(..end).ok());
        self.gpu.check_alive()?;
        let view = view.ok_or_else(|| {
            Error::new(ErrorKind::Internal, "the GPU's driver did not give the bytes")
        })?;
        ranges.into_iter().for_each(|range| bytes.extend_from_slice(&view[range]));
        drop(view);
        staging.unmap();
        self.staging = Some(staging);
        Ok(())
    }
}
