//! Everything that differs between a native program and a browser: spawning, timers, blocking, forks and paging.

#[cfg_attr(not(target_family = "wasm"), path = "platform/native.rs")]
#[cfg_attr(target_family = "wasm", path = "platform/browser.rs")]
mod host;
mod process;

use std::hash::{BuildHasher, RandomState};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_channel::oneshot;
pub use host::{Timer, after, block_on};
#[cfg(feature = "runtime")]
pub use host::{delay_exit, spawn, unconstrained};
pub(crate) use process::forked;
pub use process::{PerProcess, Process};
use tensor_ir::{Error, ErrorKind};
pub use web_time::Instant;

/// A future that any executor can own.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Resolves after a while, on any executor.
pub struct Sleep {
    rung: oneshot::Receiver<()>,
    _timer: Timer,
}

/// A future that resolves after `delay`.
pub fn sleep(delay: Duration) -> Sleep {
    let (ring, rung) = oneshot::channel();
    Sleep { rung, _timer: after(delay, move || drop(ring)) }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.rung).poll(cx).map(drop)
    }
}

/// The output of `future`, or `None` if it takes longer than `limit`.
pub async fn within<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    let (mut future, mut alarm) = (pin!(future), sleep(limit));
    std::future::poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => Pin::new(&mut alarm).poll(cx).map(|()| None),
    })
    .await
}

/// Resolves once this process has run for `time` without being suspended.
pub async fn awake_for(time: Duration) {
    /// A timer that is later than this shows a suspension.
    const STEP: Duration = Duration::from_secs(1);
    let mut left = time;
    while !left.is_zero() {
        let step = left.min(STEP);
        // The monotonic clock stands still while the whole machine sleeps.
        let start = web_time::SystemTime::now();
        sleep(step).await;
        let was_suspended = start.elapsed().is_ok_and(|passed| passed > step + STEP);
        left = if was_suspended { time } else { left - step };
    }
}

pub(crate) fn timed_out(timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("the device did not answer within {timeout:?}"))
}

/// A seed that differs from run to run. It is no secret.
pub(crate) fn random_seed() -> u64 {
    // A browser's `RandomState` is the same in every run, so the time goes in too.
    RandomState::new().hash_one(web_time::SystemTime::now())
}

/// Asks for huge pages behind the room that `values` has left. Filling a large vector otherwise
/// takes longer in page faults than on the wire.
#[cfg_attr(target_os = "linux", allow(unsafe_code, reason = "no safe call gives this advice"))]
pub fn prefer_huge_pages<T>(values: &mut Vec<T>) {
    const HUGE_PAGE: usize = 2 << 20;
    let room = values.spare_capacity_mut();
    let (start, len) = (room.as_mut_ptr().cast::<u8>(), size_of_val(room));
    let skip = start.align_offset(HUGE_PAGE);
    let _whole = len.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    #[cfg(target_os = "linux")]
    if _whole > 0 {
        // SAFETY: these pages lie within the vector, and the advice changes no byte.
        unsafe { libc::madvise(start.add(skip).cast(), _whole, libc::MADV_HUGEPAGE) };
    }
}
