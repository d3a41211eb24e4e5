//! The kernel threads that a device's sessions share.
#![allow(unsafe_code, reason = "lends a closure on the caller's stack to long-lived threads")]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a helper looks for the next kernel before it sleeps. It spans the small ops that
/// stand between two large ones.
const STAY_AWAKE: Duration = Duration::from_micros(300);

/// Runs the tasks of one kernel at a time on the calling thread and its helpers.
pub struct ThreadPool {
    threads: usize,
    shared: Arc<Shared>,
    /// Locked by the session whose kernel is running. Empty until the first one.
    helpers: Mutex<Vec<Thread>>,
}

#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    /// Counts the jobs posted.
    posted: AtomicUsize,
    /// Helpers that may be looking at `job`.
    inside: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

impl Job<'_> {
    /// Takes tasks until none is left. A thread that is late or descheduled just takes fewer.
    fn work(&self) {
        let tasks = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed));
        let all = || tasks.take_while(|&index| index < self.count).for_each(self.task);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(all)) {
            *self.panic.lock() = Some(panic);
        }
    }
}

impl ThreadPool {
    pub fn new(threads: usize) -> Self {
        Self { threads, shared: Arc::default(), helpers: Mutex::default() }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` once with each index below `count`, and returns when all are done.
    ///
    /// While another session has the helpers, the caller works alone: none waits for another.
    pub fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let free = (count > 1 && self.threads > 1).then(|| self.helpers.try_lock()).flatten();
        let Some(mut helpers) = free else { return (0..count).for_each(task) };
        if helpers.is_empty() {
            helpers.extend((1..self.threads).map_while(|_| self.spawn_helper()));
        }
        let job = Job { task, count, next: AtomicUsize::new(0), panic: Mutex::new(None) };
        self.shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.shared.posted.fetch_add(1, SeqCst);
        helpers.iter().take(count - 1).for_each(Thread::unpark);
        job.work();
        self.shared.job.store(std::ptr::null_mut(), SeqCst);
        let mut spins = 0;
        while self.shared.inside.load(SeqCst) != 0 {
            relax(&mut spins);
        }
        if let Some(panic) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }

    fn spawn_helper(&self) -> Option<Thread> {
        let shared = self.shared.clone();
        let spawned = thread::Builder::new().name("tt-kernel".into()).spawn(move || help(&shared));
        spawned.ok().map(|handle| handle.thread().clone())
    }
}

/// Spins, and now and then lets a thread that shares this core run.
fn relax(spins: &mut u32) {
    *spins = spins.wrapping_add(1);
    if spins.is_multiple_of(64) { thread::yield_now() } else { std::hint::spin_loop() }
}

fn help(shared: &Shared) {
    let (mut seen, mut spins, mut busy_at) = (0, 0, Instant::now());
    while !shared.closed.load(Relaxed) {
        let posted = shared.posted.load(SeqCst);
        if posted != seen {
            seen = posted;
            shared.inside.fetch_add(1, SeqCst);
            // SAFETY: `run` clears the pointer and then waits for `inside` to reach zero before
            // the job leaves its stack. We raised `inside` first, so a job that we see is alive.
            if let Some(job) = unsafe { shared.job.load(SeqCst).as_ref() } {
                job.work();
            }
            shared.inside.fetch_sub(1, SeqCst);
            busy_at = Instant::now();
        } else if spins % 64 == 0 && busy_at.elapsed() > STAY_AWAKE {
            thread::park();
        } else {
            relax(&mut spins);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.helpers.get_mut().iter().for_each(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_that_share_the_pool_each_get_every_task_run_once() {
        let pool = ThreadPool::new(3);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for count in 0..300 {
                        let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        pool.run(count, &|i| _ = runs[i].fetch_add(1, Relaxed));
                        assert!(runs.iter().all(|n| n.load(Relaxed) == 1));
                    }
                });
            }
        });
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller_and_the_pool_goes_on() {
        let pool = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(64, &|i| assert_ne!(i, 40)))).is_err());
        let total = AtomicUsize::new(0);
        pool.run(64, &|i| _ = total.fetch_add(i, Relaxed));
        assert_eq!(total.into_inner(), 2016);
    }
}
