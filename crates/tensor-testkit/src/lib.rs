//! What Teletensor's tests and benchmarks share: the conformance suite, and server processes.

pub mod conformance;
mod process;
mod proxy;
mod server;

pub use process::{built, clean_command, error_line, eventually, status_field};
pub use proxy::DelayProxy;
pub use server::{Server, Transport};
