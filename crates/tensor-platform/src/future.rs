//! Sleeps and timeouts that run on any executor.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_channel::oneshot;

use crate::{Error, ErrorKind, Timer, after};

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

/// The error of a wait that has passed its `timeout`.
pub fn timed_out(timeout: Duration) -> Error {
    Error::new(ErrorKind::TimedOut, format!("the device did not answer within {timeout:?}"))
}
