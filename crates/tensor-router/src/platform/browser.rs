//! The page's event loop stands behind spawning and timers, and nothing may block.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tensor_ir::{Error, ErrorKind, Result};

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

type Action = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

/// A call that is due later. Dropping this cancels it.
#[must_use = "dropping a timer cancels it"]
pub struct Timer(Option<Action>);

/// Calls `action` after `delay`.
pub fn after(delay: Duration, action: impl FnOnce() + Send + 'static) -> Timer {
    let action: Action = Arc::new(Mutex::new(Some(Box::new(action))));
    let due = action.clone();
    let millis = delay.as_millis().min(i32::MAX as u128) as u32;
    gloo_timers::callback::Timeout::new(millis, move || {
        let action = due.lock().take();
        if let Some(action) = action {
            action();
        }
    })
    .forget();
    Timer(Some(action))
}

impl Timer {
    /// Lets the call happen though nothing holds its timer.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let _action = self.0.as_ref().and_then(|action| action.lock().take());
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
