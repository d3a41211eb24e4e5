//! Runs a session's [`Request`]s on a backend: `ComputeServer`, its channel, the tensor table and
//! the memory budget. Without the `runner` feature there are only the requests, for a client.
//!
//! A backend implements `ComputeServer` and wraps it in a `Backend`. Everything that a client could
//! get wrong is checked here, before the backend sees it.

#[cfg(feature = "runner")]
mod backend;
#[cfg(feature = "runner")]
mod budget;
#[cfg(feature = "runner")]
mod channel;
#[cfg(feature = "runner")]
mod custom;
#[cfg(feature = "runner")]
#[doc(hidden)]
pub mod fusion;
#[cfg(feature = "runner")]
#[doc(hidden)]
pub mod heap;
#[cfg(feature = "runner")]
mod kernel_table;
#[cfg(feature = "runner")]
mod loader;
mod pinned;
mod request;
#[cfg(feature = "runner")]
mod runner;
#[cfg(feature = "runner")]
mod server;
mod span;
#[cfg(feature = "runner")]
mod stop;
#[cfg(feature = "runner")]
mod table;
mod transfer;

pub use pinned::Pinned;
pub use request::{Answer, Counters, Query, Reply, Request};
pub use span::{Span, Work};
pub use transfer::{Fetch, Route, Routes, Source, Ticket, TransferToken};
#[cfg(feature = "runner")]
pub use {
    backend::Backend,
    budget::{Cache, MemoryBudget, Reclaim, Reservation, SharedReservation},
    channel::{ComputeChannel, MpscComputeChannel},
    custom::CustomHandler,
    kernel_table::{KernelOutputs, unlisted},
    loader::Loader,
    server::{ComputeServer, PendingRead, SharedData, StartedRead},
    stop::StopFlag,
};
