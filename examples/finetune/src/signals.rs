//! Puts off Ctrl+C, SIGTERM and SIGHUP until a checkpoint is saved.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};
use tensor_program::log;

/// The number of the signal that was put off; 0 for none.
static CAUGHT: AtomicUsize = AtomicUsize::new(0);
/// Whether there is nothing to save, so that a signal ends the process at once.
static IS_IDLE: AtomicBool = AtomicBool::new(true);
/// Whether a further Ctrl+C ends it at once.
static WAS_TOLD: AtomicBool = AtomicBool::new(false);

/// Wrappers such as `timeout` deliver one signal twice within this time.
const ECHO: Duration = Duration::from_millis(500);

/// A run has saved a checkpoint and stopped, because of a signal.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by {}", caught_name())]
pub struct Interrupted;

fn caught_name() -> &'static str {
    low_level::signal_name(CAUGHT.load(SeqCst) as c_int).unwrap_or("a signal")
}

pub fn install() -> Result<()> {
    let register = || {
        flag::register_conditional_default(SIGINT, &WAS_TOLD)?;
        for signal in [SIGINT, SIGTERM].into_iter().chain(platform_signal()) {
            flag::register_conditional_default(signal, &IS_IDLE)?;
            flag::register_usize(signal, &CAUGHT, signal as usize)?;
        }
        // A handler may not print, and the training loop may be waiting for a server.
        std::thread::Builder::new().spawn(|| {
            while !is_caught() {
                std::thread::sleep(ECHO);
            }
            std::thread::sleep(ECHO);
            WAS_TOLD.store(true, SeqCst);
            log("saving a checkpoint; Ctrl+C stops without one");
        })
    };
    register().map(drop).context("cannot catch signals")
}

/// SIGHUP, unless `nohup` has asked that the run outlive its terminal.
#[cfg(unix)]
#[allow(unsafe_code, reason = "only sigaction tells whether a signal is ignored")]
fn platform_signal() -> Option<c_int> {
    // SAFETY: zeros are a valid `sigaction`, and with a null new action the call only fills it in.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action
    };
    (action.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP)
}

/// Ctrl+Break.
#[cfg(windows)]
fn platform_signal() -> Option<c_int> {
    Some(signal_hook::consts::SIGBREAK)
}

/// While it lives, a signal is only noted.
pub struct Deferred(());

pub fn defer() -> Deferred {
    IS_IDLE.store(false, SeqCst);
    Deferred(())
}

impl Drop for Deferred {
    fn drop(&mut self) {
        // After a signal the run is about to end, and has yet to say what it has saved.
        IS_IDLE.store(!is_caught(), SeqCst);
    }
}

pub fn is_caught() -> bool {
    CAUGHT.load(SeqCst) != 0
}

/// Ends the process by the signal that was put off, if any, so that a shell's loop ends too.
pub fn raise_caught() {
    if is_caught() {
        let _ = low_level::emulate_default_handler(CAUGHT.load(SeqCst) as c_int);
    }
}
