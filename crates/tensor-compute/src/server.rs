//! What a backend implements.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tensor_ir::{CheckedOp, Error, Meta, Result};

use crate::{Counters, StopFlag};

/// A tensor's data in a form that sessions of one device can pass to each other.
pub type SharedData = dyn Any + Send + Sync;

/// What [`ComputeServer::start_read`] gives.
pub enum StartedRead<S> {
    /// The bytes.
    Ready(Bytes),
    /// What will give them. They count against the session's memory on the host from here on.
    Pending(Box<dyn PendingRead<S>>),
}

/// A read that a server `S` has started. It is dropped unfinished if its session stops, or if there
/// is no memory for its bytes.
pub trait PendingRead<S> {
    /// The bytes, if they arrive within `timeout`, which may be zero. It is called until it gives
    /// them or fails, and only once all earlier reads of the session have ended.
    fn wait(&mut self, server: &mut S, timeout: Duration) -> Result<Option<Bytes>>;
}

/// One session's kernels and buffers on a device.
///
/// An error or a panic in any method poisons the tensors that it was to make, and nothing else.
/// Tensor bytes are packed, row-major and little-endian.
pub trait ComputeServer: 'static {
    /// A counted handle to a tensor's data. Cloning it must not copy the data.
    type Tensor: Clone;

    /// Gives the server its session's flag, before any other call. A kernel that can run for long
    /// should [`check`](StopFlag::check) it as it goes, or it outlasts its session.
    fn set_stop_flag(&mut self, _stop: StopFlag) {}

    /// Makes a tensor of zeros.
    fn empty(&mut self, meta: &Meta) -> Result<Self::Tensor>;

    /// Puts `data` at byte `offset` of a tensor that [`empty`](Self::empty) has just made. The
    /// range holds whole elements and lies inside the tensor. Any non-zero byte is a true `bool`.
    fn write(&mut self, tensor: &mut Self::Tensor, offset: u64, data: &[u8]) -> Result<()>;

    /// The tensor's bytes. They must not change afterwards, whatever becomes of the tensor.
    /// [`has_async_reads`](Self::has_async_reads) says who counts their memory.
    fn read(&mut self, tensor: &Self::Tensor) -> Result<Bytes>;

    /// Starts a [`read`](Self::read), so that a device with a queue of its own need not drain: the
    /// session runs later batches while the read is pending. Those may overwrite or free the tensor,
    /// and the read must give its bytes as they are now. The default reads at once.
    #[inline]
    fn start_read(&mut self, tensor: &Self::Tensor) -> Result<StartedRead<Self>>
    where
        Self: Sized,
    {
        self.read(tensor).map(StartedRead::Ready)
    }

    /// Whether [`start_read`](Self::start_read) gives pending reads. If so, every read's memory on
    /// the host is counted before the call of `start_read` or [`read`](Self::read), which must not
    /// count it again, and a read that finds none is never started. Otherwise only a pending read is
    /// counted, once it has started.
    #[inline]
    fn has_async_reads(&self) -> bool {
        false
    }

    /// Runs an op that the device's capabilities list, and pushes its outputs.
    ///
    /// An input in its last use is moved into `inputs`, and any other is cloned. So a buffer
    /// that nothing else counts may be overwritten.
    fn execute(
        &mut self,
        op: &CheckedOp,
        inputs: &mut Vec<Self::Tensor>,
        outputs: &mut Vec<Self::Tensor>,
    ) -> Result<()>;

    /// Lets other sessions [`adopt`](Self::adopt) a weight that has just been written. `tensor`
    /// must keep the result alive, and from now on its data must never change. With none, each
    /// session has a copy of its own.
    fn share(&mut self, _tensor: &mut Self::Tensor) -> Option<Arc<SharedData>> {
        None
    }

    /// A tensor of what another session of this device has shared. To count it for each session
    /// that holds it, see [`Reservation::share`](crate::Reservation::share).
    fn adopt(&mut self, _shared: Arc<SharedData>, _meta: &Meta) -> Option<Self::Tensor> {
        None
    }

    /// Says that a batch has ended, so commands that wait for more to join them should start.
    fn flush(&mut self) {}

    /// Runs the ops that were put off, so that the memory and the counters are up to date.
    fn settle(&mut self) {}

    /// The first failure of an op that was put off, which [`sync`](Self::sync) then no longer gives.
    /// It is asked for when a later op fails, so that the two are reported in order.
    fn take_failure(&mut self) -> Option<Error> {
        None
    }

    /// Waits for the work that was started.
    fn sync(&mut self) -> Result<()> {
        Ok(())
    }

    /// Adds the backend's own counts.
    fn counters(&self, _counters: &mut Counters) {}
}
