//! What a device says of its memory and its work.

use tensor_ir::{Counters, Route};

use crate::{Device, Result};

/// A device's memory, in bytes; or its token's or its session's quota, where less is left of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What the tensors of all its sessions hold.
    pub used: u64,
    /// What they may hold.
    pub limit: u64,
}

impl Memory {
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
    /// Kernels that a GPU has launched.
    pub kernel_launches: u64,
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
        let counters = self.0.counters().wait()?;
        let count = |name| counters.get(name).unwrap_or(0);
        Ok(Memory { used: count(Counters::MEMORY_USED), limit: count(Counters::MEMORY_LIMIT) })
    }

    /// This session's counts, once all work queued so far is done.
    pub fn stats(&self) -> Result<DeviceStats> {
        let (counters, traffic) = (self.0.counters().wait()?, self.0.channel().traffic());
        let count = |name| counters.get(name).unwrap_or(0);
        Ok(DeviceStats {
            tensors: count(Counters::TENSORS),
            ops: count(Counters::OPS),
            copies: count(Counters::COPIES),
            kernel_launches: count(Counters::LAUNCHES),
            kernel_compilations: count(Counters::COMPILATIONS),
            bytes_sent: traffic.bytes_sent,
            bytes_received: traffic.bytes_received,
            reconnects: traffic.reconnects,
            moves_in_server: traffic.moves[Route::InServer as usize],
            moves_direct: traffic.moves[Route::Direct as usize],
            moves_through_client: traffic.moves[Route::ThroughClient as usize],
        })
    }
}
