//! Threads stand behind spawning, timers and blocking.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{PerProcess, Process, Result};

/// How long a blocked thread yields before it sleeps. Waking a sleeping core costs about as much
/// as a whole round trip on loopback.
const YIELD_FOR: Duration = Duration::from_micros(100);

/// Runs `future` on this thread, for at most `timeout`. It needs no runtime and disturbs none.
///
/// A browser cannot block, and fails with `instead` as the remedy.
pub fn block_on<F: Future>(
    future: F,
    timeout: Option<Duration>,
    _instead: &str,
) -> Result<F::Output> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let (mut future, start) = (pin!(future), Instant::now());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        match (start.elapsed(), timeout) {
            (waited, Some(limit)) if waited >= limit => return Err(crate::timed_out(limit)),
            (waited, _) if waited < YIELD_FOR => thread::yield_now(),
            (waited, Some(limit)) => thread::park_timeout(limit - waited),
            (_, None) => thread::park(),
        }
    }
}

type TimerKey = (Instant, u64);

/// These locks are not `parking_lot`'s. That lists its waiting threads in one table, which would
/// show a forked child the parent's timer thread.
#[derive(Default)]
struct Timers {
    schedule: Mutex<Schedule>,
    earlier: Condvar,
}

#[derive(Default)]
struct Schedule {
    due: BTreeMap<TimerKey, Box<dyn FnOnce() + Send>>,
    made: u64,
    running: bool,
}

static TIMERS: PerProcess<Timers> = PerProcess::new();

fn schedule() -> MutexGuard<'static, Schedule> {
    TIMERS.get().schedule.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A call that is due later. Dropping this cancels it.
#[must_use = "dropping a timer cancels it"]
pub struct Timer(Option<TimerKey>, Process);

/// Calls `action`, which must not block, after `delay`.
pub fn after(delay: Duration, action: impl FnOnce() + Send + 'static) -> Timer {
    const NEVER: Duration = Duration::from_secs(30 * 365 * 86_400);
    let mut timers = schedule();
    timers.made += 1;
    let key = (Instant::now() + delay.min(NEVER), timers.made);
    timers.due.insert(key, Box::new(action));
    if !timers.running {
        timers.running = thread::Builder::new().name("tt-timer".into()).spawn(run_timers).is_ok();
    } else if timers.due.keys().next() == Some(&key) {
        drop(timers);
        TIMERS.get().earlier.notify_one();
    }
    Timer(Some(key), Process::current())
}

fn run_timers() {
    let earlier = &TIMERS.get().earlier;
    loop {
        let mut timers = schedule();
        let next = timers.due.keys().next();
        match next.map(|(at, _)| at.saturating_duration_since(Instant::now())) {
            None => drop(earlier.wait(timers)),
            Some(left) if !left.is_zero() => drop(earlier.wait_timeout(timers, left)),
            Some(_) => {
                if let Some((_, action)) = timers.due.pop_first() {
                    drop(timers);
                    action();
                }
            }
        }
    }
}

impl Timer {
    /// Lets the call happen though nothing holds its timer.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // The action is dropped after the lock, since dropping it may wake a task.
        let _action =
            self.0.filter(|_| self.1.is_current()).and_then(|key| schedule().due.remove(&key));
    }
}

/// Runs `task` to its end on the library's own runtime.
#[cfg(feature = "runtime")]
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    use std::sync::OnceLock;

    use crate::{Error, ErrorKind};

    static RUNTIME: PerProcess<OnceLock<std::io::Result<tokio::runtime::Runtime>>> =
        PerProcess::new();
    let runtime = RUNTIME.get().get_or_init(|| {
        // More would only wake each other, and take cores from the kernels.
        let threads =
            thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4));
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("tt-network").enable_all().build()
    });
    match runtime {
        Ok(runtime) => drop(runtime.spawn(task)),
        Err(e) => {
            return Err(Error::new(
                ErrorKind::Io,
                format!("cannot start the network threads: {e}"),
            ));
        }
    }
    Ok(())
}

/// Runs `work`, which polls the library's sockets, outside the budget of the caller's tokio task.
///
/// Past that budget tokio holds wake-ups back until the task yields, which one that goes on to
/// block never does.
#[cfg(feature = "runtime")]
pub fn unconstrained(mut work: impl FnMut()) {
    let once = std::future::poll_fn(|_| {
        work();
        Poll::Ready(())
    });
    let _ =
        pin!(tokio::task::coop::unconstrained(once)).poll(&mut Context::from_waker(Waker::noop()));
}

/// While the result lives, a process that exits waits for it, for up to a second.
///
/// QUIC runs in this process, so a goodbye that has not left by then never does, and the server
/// would hold the session's memory until the link timed out.
#[cfg(feature = "runtime")]
#[allow(unsafe_code, reason = "the standard library has no hook for the process's exit")]
pub fn delay_exit() -> impl Send {
    use std::sync::OnceLock;

    static HELD: PerProcess<(OnceLock<std::ffi::c_int>, Arc<()>)> = PerProcess::new();
    // SAFETY: this is the signature that C gives `atexit`, which is sound for any such function.
    unsafe extern "C" {
        safe fn atexit(callback: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn wait() {
        let start = Instant::now();
        while Arc::strong_count(&HELD.get().1) > 1 && start.elapsed() < Duration::from_secs(1) {
            thread::sleep(Duration::from_millis(1));
        }
    }
    let (hooked, held) = HELD.get();
    hooked.get_or_init(|| atexit(wait));
    held.clone()
}
