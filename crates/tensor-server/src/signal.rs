//! The system's requests to stop at once, and to drain first.

use std::io;

#[cfg(unix)]
use futures_util::future::OptionFuture;
use tensor_ir::{Error, ErrorKind, Result};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose};

use crate::registry::Registry;

/// Ctrl+C, SIGTERM and SIGHUP.
#[cfg(unix)]
pub struct Signals {
    stop: Signal,
    drain: Signal,
    /// None if it is ignored, as under `nohup`.
    hangup: Option<Signal>,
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
        let stop = signal(SignalKind::interrupt())?;
        let drain = signal(SignalKind::terminate())?;
        let hangup = if is_hangup_ignored() { None } else { Some(signal(SignalKind::hangup())?) };
        Ok(Self { stop, drain, hangup })
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        let (stop, drain) = (windows::ctrl_c()?, windows::ctrl_break()?);
        Ok(Self { stop, drain, close: windows::ctrl_close()? })
    }

    /// Starts a drain at the first request for one. Resolves at the second, or at one to stop.
    ///
    /// SIGHUP is never the second: a closing terminal and its shell each send one, and systemd sends
    /// one right after SIGTERM.
    pub async fn until_stop(mut self, registry: &Registry) {
        #[cfg(unix)]
        let hangup = OptionFuture::from(self.hangup.as_mut().map(Signal::recv));
        #[cfg(windows)]
        let hangup = std::future::ready(None::<()>);
        let twice = async {
            tokio::select! {
                biased;
                _ = self.drain.recv() => {}
                Some(_) = hangup => {}
            }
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

#[cfg(unix)]
#[allow(unsafe_code, reason = "no safe call reads how a signal is handled")]
fn is_hangup_ignored() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills that in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
