//! Reads, which a backend may finish after later requests have run.
//!
//! Replies keep the order of their requests: pending reads end oldest first, and all of them end
//! before anything else is answered.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tensor_ir::{Result, TensorId};

use super::{Runner, guarded};
use crate::{Answer, ComputeServer, PendingRead, Reply, Reservation, StartedRead, Work};

/// How many reads of a session may be pending. One more waits for the oldest.
const MAX_PENDING: usize = 16;

/// The longest wait for a read before the session looks for new requests, or for its end.
const WAIT: Duration = Duration::from_micros(500);

/// A read that has been started, and who awaits it.
pub(super) struct InFlightRead<S> {
    read: Box<dyn PendingRead<S>>,
    reply: Box<dyn Reply>,
    counted: Reservation,
}

/// A [`StartedRead`], with the host's memory for it if it is pending.
enum Started<S> {
    Ready(Bytes),
    Pending(Box<dyn PendingRead<S>>, Reservation),
}

fn send(mut reply: Box<dyn Reply>, bytes: Result<Bytes>) {
    let answer = bytes.map(|bytes| reply.data(bytes));
    reply.finish(answer.map(|()| Answer::Done));
}

impl<S: ComputeServer> Runner<S> {
    /// Starts a read. If the session stops meanwhile `reply` is dropped, which says so.
    pub(super) fn read(&mut self, id: TensorId, reply: Box<dyn Reply>, stopped: &AtomicBool) {
        if !self.finish_reads_but(MAX_PENDING - 1, stopped) {
            return;
        }
        let bytes = match self.start_read(id, stopped) {
            Ok(Started::Pending(read, counted)) => {
                return self.reads.push_back(InFlightRead { read, reply, counted });
            }
            Ok(Started::Ready(bytes)) => Ok(bytes),
            Err(cause) => Err(cause),
        };
        if self.finish_reads(stopped) {
            send(reply, bytes);
        }
    }

    fn start_read(&mut self, id: TensorId, stopped: &AtomicBool) -> Result<Started<S>> {
        // A profile gives each piece of work a time of its own.
        let is_profiled = self.recording.is_some();
        let mut counted = None;
        if self.server.has_async_reads() {
            let len = self.table.get_mut(id).map(|live| live.meta.bytes());
            let reserved = len.and_then(|len| self.count_read(len, stopped));
            // A profile pairs each of the client's reads with a span, even one that fails.
            counted = Some(reserved.inspect_err(|_| self.record(Work::Read(id), Instant::now()))?);
        }
        let start = Instant::now();
        let mut len = 0;
        let started = self.table.get_mut(id).and_then(|live| {
            live.writable = false;
            len = live.meta.bytes();
            guarded(|| match is_profiled {
                true => self.server.read(&live.tensor).map(StartedRead::Ready),
                false => self.server.start_read(&live.tensor),
            })
        });
        self.busy += start.elapsed();
        self.record(Work::Read(id), start);
        Ok(match (started?, counted) {
            (StartedRead::Ready(bytes), None) => Started::Ready(bytes),
            (StartedRead::Ready(bytes), Some(counted)) => {
                Started::Ready(counted_bytes(bytes, counted))
            }
            (StartedRead::Pending(read), Some(counted)) => Started::Pending(read, counted),
            (StartedRead::Pending(read), None) => {
                Started::Pending(read, self.count_read(len, stopped)?)
            }
        })
    }

    /// Takes the host's memory for a read, once earlier ones have given up theirs if it is short.
    fn count_read(&mut self, bytes: u64, stopped: &AtomicBool) -> Result<Reservation> {
        self.backend.budget().reserve_on_host(bytes).or_else(|_| {
            self.finish_reads(stopped);
            self.backend.budget().reserve_on_host(bytes).map_err(|cause| cause.context("read"))
        })
    }

    #[inline]
    pub fn has_pending_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    /// Answers the reads that are complete, and waits for none.
    #[inline]
    pub fn poll_reads(&mut self) {
        while self.has_pending_reads() && self.finish_oldest(Duration::ZERO) {}
    }

    /// Answers the oldest read if it is complete within a moment.
    pub fn wait_for_read(&mut self) {
        self.finish_oldest(WAIT);
    }

    /// Answers every pending read. False if the session stopped first.
    #[inline]
    pub fn finish_reads(&mut self, stopped: &AtomicBool) -> bool {
        self.finish_reads_but(0, stopped)
    }

    #[inline]
    fn finish_reads_but(&mut self, kept: usize, stopped: &AtomicBool) -> bool {
        while self.reads.len() > kept {
            if stopped.load(Ordering::Relaxed) {
                return false;
            }
            self.wait_for_read();
        }
        true
    }

    /// Whether the oldest read was complete within `timeout`, and has been answered.
    fn finish_oldest(&mut self, timeout: Duration) -> bool {
        let Some(mut oldest) = self.reads.pop_front() else { return false };
        let start = Instant::now();
        let outcome = guarded(|| oldest.read.wait(&mut self.server, timeout));
        self.busy += start.elapsed();
        let Some(bytes) = outcome.transpose() else {
            self.reads.push_front(oldest);
            return false;
        };
        send(oldest.reply, bytes.map(|bytes| counted_bytes(bytes, oldest.counted)));
        true
    }
}

/// `bytes`, which count against the budget until they have left.
pub(super) fn counted_bytes(bytes: Bytes, reservation: Reservation) -> Bytes {
    struct Counted {
        bytes: Bytes,
        _reservation: Reservation,
    }
    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Counted { bytes, _reservation: reservation })
}
