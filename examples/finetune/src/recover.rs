//! Starts again from the last checkpoint when a session is lost, or memory runs out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use teletensor::{ConnectError, Device, ErrorKind};
use tensor_program::{connect, log};

use crate::folder::Folder;
use crate::shortage::Shortage;
use crate::{Arguments, signals};

/// How many sessions may be lost with no new checkpoint between them.
const MAX_LOST_SESSIONS: usize = 10;
const PAUSE: Duration = Duration::from_millis(500);

/// A run has saved a checkpoint and stopped, because a server is shutting down.
#[derive(Debug, thiserror::Error)]
#[error("a server is shutting down")]
pub struct ServerDraining;

/// Whether a new session may get further. One that an admin has ended is not opened again.
fn is_lost(error: &anyhow::Error) -> bool {
    // A server that an operator shuts down says this too, with another kind.
    let lost = |error: &teletensor::Error| {
        error.kind() == ErrorKind::SessionLost
            || (error.kind() == ErrorKind::EndedByOperator
                && error.to_string().contains("session lost"))
    };
    error
        .chain()
        .any(|cause| cause.is::<ServerDraining>() || cause.downcast_ref().is_some_and(lost))
}

/// Calls `train` with the devices, and again once they have memory or a new session.
pub fn with_retries(
    arguments: &Arguments,
    out: &Folder,
    mut train: impl FnMut(&[Device], &mut Shortage) -> Result<()>,
) -> Result<()> {
    let open = || connect(&arguments.devices, arguments.token_file.as_deref());
    let mut connected = open()?;
    let mut shortage = Shortage::new(arguments.patience);
    let mut lost_sessions = 0;
    loop {
        let saves = out.saves();
        let Err(mut error) = train(&connected.1, &mut shortage) else { return Ok(()) };
        if signals::is_caught() {
            return Err(error);
        } else if out.saves() > saves {
            lost_sessions = 0;
            shortage.note_progress();
        }
        if !is_lost(&error) {
            match shortage.wait_for_memory(error, &connected.1) {
                Ok(()) => continue,
                Err(failure) => error = failure,
            }
        }
        lost_sessions += 1;
        if !is_lost(&error) || lost_sessions == MAX_LOST_SESSIONS || arguments.patience.is_zero() {
            return Err(error);
        }
        drop(connected);
        log(format!("{error:#}; connecting again").replace(char::is_control, " "));
        let start = Instant::now();
        connected = loop {
            match open() {
                Err(failure) if is_transient(&failure) && start.elapsed() < arguments.patience => {
                    std::thread::sleep(PAUSE)
                }
                opened => break opened.with_context(|| format!("{error:#}"))?,
            }
        };
    }
}

fn is_transient(error: &anyhow::Error) -> bool {
    use ConnectError::{NoAddress, ServerFull, TimedOut, Unreachable};
    matches!(
        error.downcast_ref(),
        Some(NoAddress { .. } | Unreachable { .. } | TimedOut { .. } | ServerFull { .. })
    )
}
