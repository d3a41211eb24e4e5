//! What a device says of its memory and its work.

use tensor_compute::{Counters, Route};
use tensor_router::wait;

use crate::{Device, Result};

/// A device's memory, in bytes; or its token's or its session's quota, where less is left of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What the tensors of all its sessions hold. Of a token's share, also what others keep from it.
    pub used: u64,
    /// What they may hold.
    pub limit: u64,
}

impl Memory {
    fn new(counters: Counters) -> Self {
        let count = |name| counters.get(name).unwrap_or(0);
        Self { used: count(Counters::MEMORY_USED), limit: count(Counters::MEMORY_LIMIT) }
    }

    /// What can still be allocated.
    pub fn available(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }
}

/// The counts of one session since it began.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// Tensors that are alive.
    pub tensors: u64,
    /// Ops that the device has run.
    pub ops: u64,
    /// Times that a slice-assign or a scatter had to copy its tensor first, because something
    /// else still held it.
    pub copies: u64,
    /// Ops that a CPU ran inside another op's kernel.
    pub fused_ops: u64,
    /// Kernels that a GPU has launched.
    pub kernel_launches: u64,
    /// Those of them that ran on its tensor cores.
    pub tensor_core_launches: u64,
    /// Kernels that a GPU did not have yet, and has compiled.
    pub kernel_compilations: u64,
    /// Bytes that this process has sent to the device's server.
    pub bytes_sent: u64,
    /// Bytes that it has received from the server.
    pub bytes_received: u64,
    /// Times that the session has gone on over a new link.
    pub reconnects: u64,
    /// Tensors that [`to_device`](crate::Tensor::to_device) has brought to this server's device
    /// from a session on the same server.
    pub moves_in_server: u64,
    /// Those that the server fetched from another server.
    pub moves_direct: u64,
    /// Those that came from this process, or through it.
    pub moves_through_client: u64,
}

impl Device {
    /// The device's memory, once all work queued so far is done.
    pub fn memory(&self) -> Result<Memory> {
        wait(self.0.counters(), "use memory_async").map(Memory::new)
    }

    /// Queues a [`memory`](Self::memory) now, and gives its result later.
    pub fn memory_async(&self) -> impl Future<Output = Result<Memory>> + Send + use<> {
        let counters = self.0.counters();
        async { counters.await.map(Memory::new) }
    }

    /// Fails with both sizes unless `bytes` more can be allocated, and keeps none of them. A server
    /// lists that failure among its errors, so that its operator sees who lacks memory.
    pub fn check_memory(&self, bytes: u64) -> Result<()> {
        wait(self.0.try_reserve(bytes), "use memory_async")
    }

    /// This session's counts, once all work queued so far is done.
    pub fn stats(&self) -> Result<DeviceStats> {
        wait(self.0.counters(), "use stats_async").map(|counters| self.stats_from(counters))
    }

    /// Queues a [`stats`](Self::stats) now, and gives its result later.
    pub fn stats_async(&self) -> impl Future<Output = Result<DeviceStats>> + Send + use<> {
        let (counters, device) = (self.0.counters(), self.clone());
        async move { counters.await.map(|counters| device.stats_from(counters)) }
    }

    fn stats_from(&self, counters: Counters) -> DeviceStats {
        let traffic = self.0.channel().traffic();
        let count = |name| counters.get(name).unwrap_or(0);
        DeviceStats {
            tensors: count(Counters::TENSORS),
            ops: count(Counters::OPS),
            copies: count(Counters::COPIES),
            fused_ops: count(Counters::FUSED_OPS),
            kernel_launches: count(Counters::LAUNCHES),
            tensor_core_launches: count(Counters::TENSOR_CORE_LAUNCHES),
            kernel_compilations: count(Counters::COMPILATIONS),
            bytes_sent: traffic.bytes_sent,
            bytes_received: traffic.bytes_received,
            reconnects: traffic.reconnects,
            moves_in_server: traffic.moves[Route::InServer as usize],
            moves_direct: traffic.moves[Route::Direct as usize],
            moves_through_client: traffic.moves[Route::ThroughClient as usize],
        }
    }
}
