//! Tensor handles, and the client that batches their ops for a runner near or far.
//!
//! A [`RunnerClient`] is one session. It checks each op, gives its outputs ids and queues it. A
//! [`RunnerChannel`] carries the queue to the runner.

mod batch;
mod channel;
mod client;
#[cfg(feature = "local")]
mod local;
mod marks;
mod pending;
mod tensor;
mod transfer;
mod upload;

pub use channel::{RunnerChannel, Traffic};
pub use client::{Decompose, Recorded, RunnerClient, WeakClient};
#[cfg(feature = "local")]
pub use local::LocalChannel;
pub use marks::Marks;
pub use pending::{Collect, Pending, wait};
pub use tensor::RouterTensor;
pub use upload::Upload;
