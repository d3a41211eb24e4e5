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
pub mod platform;
mod server_hint;
mod tensor;
pub mod text;
mod transfer;
mod upload;
mod weight;

pub use channel::{RunnerChannel, Traffic};
pub use client::{Recorded, RunnerClient, WeakClient};
#[cfg(feature = "local")]
pub use local::LocalChannel;
pub use marks::Marks;
pub use pending::{Collect, Pending, wait};
pub use server_hint::server_hint;
pub use tensor::RouterTensor;
pub use transfer::Pinned;
pub use upload::Upload;
pub use weight::WeightData;
