//! The system's requests to stop at once, and to drain first.

use std::io;

use tensor_ir::{Error, ErrorKind, Result};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose};

use super::registry::Registry;

/// Ctrl+C, and SIGTERM.
#[cfg(unix)]
pub struct Signals {
    stop: Signal,
    drain: Signal,
}

/// Ctrl+C, Ctrl+Break, and the console's closing, which leaves too little time for a drain.
#[cfg(windows)]
pub struct Signals {
    stop: CtrlC,
    drain: CtrlBreak,
    close: CtrlClose,
}

impl Signals {
    /// Catches the signals from now on.
    pub fn catch() -> Result<Self> {
        Self::new().map_err(|e| Error::new(ErrorKind::Io, format!("cannot catch signals: {e}")))
    }

    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        Ok(Self { stop: signal(SignalKind::interrupt())?, drain: signal(SignalKind::terminate())? })
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        let (stop, drain) = (windows::ctrl_c()?, windows::ctrl_break()?);
        Ok(Self { stop, drain, close: windows::ctrl_close()? })
    }

    /// Starts a drain at the first request for one. Resolves at the second, or at one to stop.
    pub async fn until_stop(mut self, registry: &Registry) {
        let twice = async {
            self.drain.recv().await;
            registry.drain();
            self.drain.recv().await;
        };
        #[cfg(unix)]
        let close = std::future::pending::<()>();
        #[cfg(windows)]
        let close = self.close.recv();
        tokio::select! {
            _ = self.stop.recv() => {}
            _ = close => {}
            () = twice => {}
        }
    }
}
