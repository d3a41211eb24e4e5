//! What the library asks of its host, natively and in a browser: spawning, timers, blocking, forks,
//! random bytes and small files. Those can fail, so the [`Error`] of every crate is here too.

mod error;
pub mod files;
mod future;
#[cfg(not(target_family = "wasm"))]
pub mod home;
#[cfg_attr(not(target_family = "wasm"), path = "native.rs")]
#[cfg_attr(target_family = "wasm", path = "browser.rs")]
mod host;
mod pages;
mod process;
mod random;
#[cfg(all(feature = "secrets", not(target_family = "wasm")))]
pub mod secret_file;
pub mod text;

pub use error::{Error, ErrorKind, Result, printable};
pub use future::{BoxFuture, Sleep, awake_for, sleep, timed_out, within};
pub use host::{Timer, after, block_on};
#[cfg(feature = "runtime")]
pub use host::{delay_exit, spawn, unconstrained};
pub use pages::prefer_huge_pages;
pub use process::{PerProcess, Process, forked};
#[cfg(feature = "secrets")]
pub use random::random_bytes;
pub use random::random_seed;
pub use web_time::Instant;
