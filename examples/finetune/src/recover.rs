//! Starts again from the last checkpoint when a session is lost, or memory runs out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use language_model::program::{connect, log};
use teletensor::{ConnectError, Device, ErrorKind};

use crate::folder::Folder;
use crate::shortage::Shortage;
use crate::{Arguments, signals};

/// How many sessions may be lost with no new checkpoint between them.
const LOSSES: usize = 10;
const PAUSE: Duration = Duration::from_millis(500);

/// A run has saved a checkpoint and stopped, because a server is shutting down.
#[derive(Debug)]
pub struct ServerLeaves;

impl std::fmt::Display for ServerLeaves {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a server is shutting down")
    }
}

impl std::error::Error for ServerLeaves {}

/// Whether a new session may get further. One that an admin has ended is not opened again.
fn is_lost(error: &anyhow::Error) -> bool {
    // A server that an operator shuts down says this too, with another kind.
    let lost = |error: &teletensor::Error| {
        error.kind() == ErrorKind::SessionLost
            || (error.kind() == ErrorKind::EndedByOperator
                && error.to_string().contains("session lost"))
    };
    error.chain().any(|cause| cause.is::<ServerLeaves>() || cause.downcast_ref().is_some_and(lost))
}

/// Calls `train` with the devices, and again once they have memory or a new session.
pub fn persist(
    arguments: &Arguments,
    out: &Folder,
    mut train: impl FnMut(&[Device], &mut Shortage) -> Result<()>,
) -> Result<()> {
    let open = || connect(&arguments.devices, arguments.token_file.as_deref());
    let mut connected = open()?;
    let mut shortage = Shortage::new(arguments.patience);
    let mut losses = 0;
    loop {
        let saves = out.saves();
        let Err(mut error) = train(&connected.1, &mut shortage) else { return Ok(()) };
        if signals::is_caught() {
            return Err(error);
        } else if out.saves() > saves {
            losses = 0;
            shortage.note_progress();
        }
        if !is_lost(&error) {
            match shortage.wait_out(error, &connected.1) {
                Ok(()) => continue,
                Err(failure) => error = failure,
            }
        }
        losses += 1;
        if !is_lost(&error) || losses == LOSSES || arguments.patience.is_zero() {
            return Err(error);
        }
        drop(connected);
        log(format!("{error:#}; connecting again").replace(char::is_control, " "));
        let start = Instant::now();
        connected = loop {
            match open() {
                Err(failure) if may_pass(&failure) && start.elapsed() < arguments.patience => {
                    std::thread::sleep(PAUSE)
                }
                opened => break opened.with_context(|| format!("{error:#}"))?,
            }
        };
    }
}

fn may_pass(error: &anyhow::Error) -> bool {
    use ConnectError::{NoAddress, ServerFull, TimedOut, Unreachable};
    matches!(
        error.downcast_ref(),
        Some(NoAddress { .. } | Unreachable { .. } | TimedOut { .. } | ServerFull { .. })
    )
}
