//! Tells a backend that its session has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensor_ir::{Error, ErrorKind, Result};

/// Set when a session ends, so that an op that is running can give up. The default is never set.
#[derive(Clone, Debug, Default)]
pub struct StopFlag(pub(crate) Arc<AtomicBool>);

impl StopFlag {
    /// Fails once the session has ended. It costs one load, so a kernel's loops can call it.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(ended()) } else { Ok(()) }
    }
}

#[cold]
fn ended() -> Error {
    Error::new(ErrorKind::SessionLost, "session lost: it was ended")
}
