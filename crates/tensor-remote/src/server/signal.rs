//! Ctrl+C, and the system's request to stop.

use tensor_ir::{Error, ErrorKind, Result};
#[cfg(unix)]
use tokio::signal::unix::{Signal as Interrupt, Signal as Terminate, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC as Interrupt, CtrlClose as Terminate, ctrl_c, ctrl_close};

use super::registry::Registry;

pub struct Signals(Interrupt, Terminate);

impl Signals {
    /// Catches the signals from now on.
    pub fn catch() -> Result<Self> {
        #[cfg(unix)]
        let both = (signal(SignalKind::interrupt()), signal(SignalKind::terminate()));
        #[cfg(windows)]
        let both = (ctrl_c(), ctrl_close());
        let failed = |e| Error::new(ErrorKind::Io, format!("cannot catch signals: {e}"));
        Ok(Self(both.0.map_err(failed)?, both.1.map_err(failed)?))
    }

    /// Starts a drain at the first request to stop. Resolves at the second, or at Ctrl+C.
    pub async fn until_stop(self, registry: &Registry) {
        let Self(mut interrupt, mut terminate) = self;
        let twice = async {
            terminate.recv().await;
            registry.drain();
            terminate.recv().await;
        };
        tokio::select! {
            _ = interrupt.recv() => {}
            () = twice => {}
        }
    }
}
