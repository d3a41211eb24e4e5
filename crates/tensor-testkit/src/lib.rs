//! What Teletensor's tests and benchmarks share: the conformance suite, and server processes.

pub mod conformance;
mod middlebox;
mod process;
mod proxy;
#[cfg(feature = "relay")]
mod relay;
mod server;
mod skip;

pub use middlebox::{Middlebox, Mischief};
pub use process::{built, clean_command, error_line, eventually, status_field};
pub use proxy::DelayProxy;
#[cfg(feature = "relay")]
pub use relay::relay_url;
pub use server::{Server, Transport};
pub use skip::{has_gpu, has_program, skips};
