//! The page's event loop stands behind spawning and timers, and nothing may block.

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use gloo_timers::callback::Timeout;

use crate::{Error, ErrorKind, Result};

/// The output of `future` if it is there already; or else an error with `instead` as the remedy.
pub fn block_on<F: Future>(
    future: F,
    _timeout: Option<Duration>,
    instead: &str,
) -> Result<F::Output> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Ok(output),
        Poll::Pending => {
            Err(Error::new(ErrorKind::Unsupported, format!("a browser cannot block; {instead}")))
        }
    }
}

thread_local! {
    /// The timers that are set, by their numbers. Removing one clears it, and frees its closure.
    static SET: RefCell<HashMap<u64, Timeout>> = RefCell::default();
}

/// A call that is due later. Dropping this cancels it.
#[must_use = "dropping a timer cancels it"]
pub struct Timer(u64);

/// Calls `action` after `delay`.
pub fn after(delay: Duration, action: impl FnOnce() + Send + 'static) -> Timer {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let timeout = Timeout::new(delay.as_millis().min(i32::MAX as u128) as u32, move || {
        let _spent = Timer(number);
        action();
    });
    SET.with_borrow_mut(|set| set.insert(number, timeout));
    Timer(number)
}

impl Timer {
    /// Lets the call happen though nothing holds its timer.
    pub fn detach(self) {
        std::mem::forget(self);
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // The action may hold other timers, so it is dropped only after the borrow.
        drop(SET.with_borrow_mut(|set| set.remove(&self.0)));
    }
}

/// Runs `task` to its end on the page's event loop.
#[cfg(feature = "runtime")]
pub fn spawn(task: impl Future<Output = ()> + 'static) -> Result<()> {
    wasm_bindgen_futures::spawn_local(task);
    Ok(())
}

/// Runs `work`. A browser's tasks have no budget to leave.
#[cfg(feature = "runtime")]
pub fn unconstrained(mut work: impl FnMut()) {
    work();
}

/// A page does not wait for its links when it closes.
#[cfg(feature = "runtime")]
pub fn delay_exit() -> impl Send {}
