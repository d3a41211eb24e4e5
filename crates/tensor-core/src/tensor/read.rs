//! Getting a tensor's values into this process.

use std::collections::VecDeque;
use std::io::Write;
use std::time::Duration;

use bytes::Bytes;
use tensor_compute::{Answer, Request};
use tensor_router::{Collect, wait};

use crate::{Element, Error, ErrorKind, Pending, Result, Tensor};

/// Gathers a read's chunks straight into the vector that the caller gets.
struct Values<T> {
    values: Vec<T>,
    count: usize,
}

impl<T: Element> Collect for Values<T> {
    type Output = Vec<T>;

    fn data(&mut self, bytes: Bytes) -> Result<()> {
        let missing = self.count - self.values.len();
        if bytes.len() / size_of::<T>() > missing || !bytes.len().is_multiple_of(size_of::<T>()) {
            return Err(wrong_length());
        }
        self.values.try_reserve_exact(missing).map_err(|_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("this process has no memory for {} values", self.count),
            )
        })?;
        if self.values.is_empty() {
            tensor_platform::prefer_huge_pages(&mut self.values);
        }
        T::extend_from_bytes(&mut self.values, &bytes);
        Ok(())
    }

    fn finish(self, _: Answer) -> Result<Vec<T>> {
        if self.values.len() == self.count { Ok(self.values) } else { Err(wrong_length()) }
    }
}

/// Keeps a read's chunks as they come, up to the bytes that are `missing`.
struct Chunks {
    chunks: Vec<Bytes>,
    missing: u64,
}

impl Tensor {
    /// Queues a read of the tensor's bytes.
    #[doc(hidden)]
    pub fn read_chunks(&self) -> Pending<Vec<Bytes>> {
        self.0.client().read(&self.0, Chunks { chunks: Vec::new(), missing: self.0.meta().bytes() })
    }
}

impl Collect for Chunks {
    type Output = Vec<Bytes>;

    fn data(&mut self, bytes: Bytes) -> Result<()> {
        self.missing = self.missing.checked_sub(bytes.len() as u64).ok_or_else(wrong_length)?;
        self.chunks.push(bytes);
        Ok(())
    }

    fn finish(self, _: Answer) -> Result<Vec<Bytes>> {
        if self.missing == 0 { Ok(self.chunks) } else { Err(wrong_length()) }
    }
}

fn wrong_length() -> Error {
    Error::new(ErrorKind::Internal, "the device sent the wrong number of bytes")
}

impl Tensor {
    /// The values, in row-major order. `T` must be the tensor's own element type.
    ///
    /// This blocks until they are computed, which is safe on any thread.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        wait(self.to_vec_async(), "use to_vec_async")
    }

    /// As [`to_vec`](Self::to_vec), but fails after `timeout`. The session goes on.
    pub fn to_vec_timeout<T: Element>(&self, timeout: Duration) -> Result<Vec<T>> {
        wait(self.to_vec_async().timeout(timeout), "use to_vec_async")
    }

    /// Queues a read now, and gives the values later.
    ///
    /// Queue more work before waiting, and the round trip to a server costs nothing.
    pub fn to_vec_async<T: Element>(&self) -> Pending<Vec<T>> {
        if T::DTYPE != self.dtype() {
            let why =
                format_args!("cannot read it as {}; convert it with to_dtype first", T::DTYPE);
            return Pending::failed(self.misuse("to_vec", why));
        }
        self.0.client().read(&self.0, Values { values: Vec::new(), count: self.numel() })
    }

    /// The value of a tensor that has exactly one.
    pub fn item<T: Element>(&self) -> Result<T> {
        match self.numel() {
            1 => self.to_vec()?.pop().ok_or_else(wrong_length),
            count => Err(self.misuse("item", format_args!("it has {count} elements, not one"))),
        }
    }

    /// Writes the bytes, row-major and little-endian, holding only a few MiB of them at once.
    pub fn to_writer(&self, mut writer: impl Write) -> Result<()> {
        const IN_FLIGHT: usize = 4;
        let (flat, step) = (self.detach().reshape(-1)?, 4 * Request::CHUNK / self.dtype().size());
        let mut starts = (0..flat.numel().max(1)).step_by(step);
        let mut reads = VecDeque::new();
        loop {
            for start in starts.by_ref().take(IN_FLIGHT - reads.len()) {
                reads.push_back(
                    flat.narrow(0, start, step.min(flat.numel() - start))?.read_chunks(),
                );
            }
            let Some(read) = reads.pop_front() else { return Ok(()) };
            let failed = |e| Error::new(ErrorKind::Io, format!("cannot write a tensor: {e}"));
            wait(read, "use to_vec_async")?
                .iter()
                .try_for_each(|chunk| writer.write_all(chunk))
                .map_err(failed)?;
        }
    }
}
