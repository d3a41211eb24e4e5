//! Runs a session's requests on a backend: [`ComputeServer`], its channel, the tensor table and
//! the memory budget.
//!
//! A backend implements [`ComputeServer`] and wraps it in a [`Backend`]. Everything that a
//! client could get wrong is checked here, before the backend sees it.

mod backend;
mod budget;
mod channel;
mod custom;
#[doc(hidden)]
pub mod heap;
mod loader;
mod runner;
mod server;
mod stop;
mod table;

pub use backend::Backend;
pub use budget::{Cache, MemoryBudget, Reclaim, Reservation, SharedReservation};
pub use channel::{ComputeChannel, MpscComputeChannel};
pub use custom::CustomHandler;
pub use loader::Loader;
pub use server::{ComputeServer, SharedData};
pub use stop::StopFlag;
