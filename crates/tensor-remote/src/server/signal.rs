//! Ctrl+C, and the system's request to stop.

use tensor_ir::{Error, ErrorKind, Result};

/// Catches the signals from now on, and gives a future that resolves with the first.
pub fn watch() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::interrupt())
            .and_then(|first| Ok((first, signal(SignalKind::terminate())?)))
    };
    #[cfg(windows)]
    let signals = {
        use tokio::signal::windows::{ctrl_c, ctrl_close};
        ctrl_c().and_then(|first| Ok((first, ctrl_close()?)))
    };
    let (mut interrupt, mut terminate) =
        signals.map_err(|e| Error::new(ErrorKind::Io, format!("cannot catch signals: {e}")))?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
