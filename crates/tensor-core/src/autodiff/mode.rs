//! Whether ops are recorded. A scope is a call or one poll, so it cannot outlast an `await`.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

thread_local! {
    static RECORDING: Cell<bool> = const { Cell::new(true) };
}

#[inline]
pub fn is_recording() -> bool {
    RECORDING.get()
}

pub fn with_recording<T>(on: bool, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            RECORDING.set(self.0);
        }
    }
    let _restore = Restore(RECORDING.replace(on));
    work()
}

/// Runs `work` on this thread without recording its ops for a backward pass.
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    with_recording(false, work)
}

/// As [`no_grad`], for a future. Other tasks that run while it waits are recorded as ever.
pub async fn no_grad_async<F: Future>(work: F) -> F::Output {
    let mut work = pin!(work);
    poll_fn(|cx| no_grad(|| work.as_mut().poll(cx))).await
}
