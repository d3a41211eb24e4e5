//! Ctrl+C, as the end of a wait.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};

/// A signal's handler can only set a flag, which is looked at this often.
const CHECK_EVERY: Duration = Duration::from_millis(20);

/// Whether Ctrl+C was pressed. The default leaves the signal alone, and never hears of it.
#[derive(Default)]
pub struct Interrupt(Arc<AtomicBool>);

/// The error of a wait that Ctrl+C has ended.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl Interrupt {
    /// From now on, Ctrl+C does not end the process.
    pub fn catch() -> Result<Self> {
        let interrupt = Self::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, interrupt.0.clone())
            .context("cannot catch Ctrl+C")?;
        Ok(interrupt)
    }

    /// Forgets the presses so far.
    pub fn clear(&self) {
        self.0.store(false, Relaxed);
    }

    /// Blocks until `work` is done.
    pub fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        let mut work = pin!(work);
        while !self.0.load(Relaxed) {
            if let Ok(output) = tensor_platform::block_on(work.as_mut(), Some(CHECK_EVERY), "") {
                return Ok(output);
            }
        }
        Err(Interrupted)
    }
}
