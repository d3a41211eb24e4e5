//! The way from a client to its runner.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use tensor_compute::{Pinned, Query, Request, Source};
use tensor_ir::{DeviceInfo, Result, TensorId};
use tensor_platform::BoxFuture;

/// Carries one session's requests, in order, to its runner. It displays as the device's string.
pub trait RunnerChannel: Any + Display + Send + Sync {
    /// What the device is and runs. A channel that connects on first use blocks here to do so.
    fn info(&self) -> Result<&DeviceInfo>;

    /// What every session on this device has in common, and no other.
    fn device_id(&self) -> Result<(u128, usize)> {
        Ok((0, std::ptr::from_ref(self.info()?).addr()))
    }

    /// Queues `request` without waiting. If the session is gone, a query is told why.
    fn submit(&self, request: Request);

    /// Sends what was submitted. A batch and the read behind it can so leave together.
    fn flush(&self) {}

    /// Queues, like a request, the pinning of a tensor's bytes for another session to import.
    fn export(&self, id: TensorId) -> Result<Arc<dyn Source>> {
        let (pinned, reply) = Pinned::new();
        self.submit(Request::Query { query: Query::Read { id }, reply });
        Ok(Arc::new(pinned))
    }

    /// The most tensors that the session may hold.
    fn max_tensors(&self) -> u32 {
        TensorId::LIMIT
    }

    /// Whether there is credit for more work; an error once the session is gone.
    fn has_credit(&self) -> Result<bool>;

    /// Resolves once there is credit for a run of work, of at least 2 MiB.
    fn ready(&self) -> BoxFuture<Result<()>>;

    /// What has crossed the wire, if there is one.
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
}

/// What a session has put on the wire and taken from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Bytes of frames sent.
    pub bytes_sent: u64,
    /// Bytes of frames received.
    pub bytes_received: u64,
    /// Times that the session has gone on over a new link.
    pub reconnects: u64,
    /// Tensors that have arrived, by their [`Route`](tensor_compute::Route)'s tag.
    pub moves: [u64; 3],
}
