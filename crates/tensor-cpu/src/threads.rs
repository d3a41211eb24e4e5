//! The kernel threads that a device's sessions share.
#![allow(unsafe_code, reason = "lends a closure on the caller's stack to long-lived threads")]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensor_ir::{Error, Result};

/// How long a helper looks for the next kernel before it sleeps. It spans the small ops that
/// stand between two large ones.
const STAY_AWAKE: Duration = Duration::from_micros(300);

/// How many sessions' kernels the helpers work on at once. Any further session works alone.
const SLOTS: usize = 16;

/// How many sessions' long kernels get threads of their own at once. Any further one works alone.
const LONG_JOBS: usize = 4;

/// Does the task with an index.
pub type Task<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

/// Runs a kernel's tasks on the calling thread and on helpers, which take turns between sessions.
pub struct ThreadPool {
    threads: usize,
    shared: Arc<Shared>,
    /// Started by the first kernel.
    helpers: OnceLock<Vec<Thread>>,
    long_jobs: [Mutex<()>; LONG_JOBS],
}

#[derive(Default)]
struct Shared {
    slots: [Slot; SLOTS],
    /// Counts the jobs posted.
    posted: AtomicUsize,
    /// How many slots are taken.
    running: AtomicUsize,
    closed: AtomicBool,
}

#[derive(Default)]
struct Slot {
    taken: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    /// Helpers that may be looking at `job`.
    inside: AtomicUsize,
}

struct Job<'a> {
    task: Task<'a>,
    count: usize,
    next: AtomicUsize,
    failure: OnceLock<Error>,
    panic: Mutex<Option<Box<dyn std::any::Any + Send>>>,
}

impl<'a> Job<'a> {
    fn new(count: usize, task: Task<'a>) -> Self {
        let next = AtomicUsize::new(0);
        Self { task, count, next, failure: OnceLock::new(), panic: Mutex::new(None) }
    }

    /// Takes a task, and more while `go_on`. A thread that is late or descheduled just takes fewer.
    /// Returns whether any may be left.
    fn work(&self, go_on: impl Fn() -> bool) -> bool {
        let some = || loop {
            let index = self.next.fetch_add(1, Relaxed);
            if index >= self.count {
                return false;
            }
            if let Err(error) = (self.task)(index) {
                self.failure.get_or_init(|| error);
                self.next.store(self.count, Relaxed);
            }
            if !go_on() {
                return true;
            }
        };
        catch_unwind(AssertUnwindSafe(some)).unwrap_or_else(|panic| {
            *self.panic.lock() = Some(panic);
            false
        })
    }

    fn finish(self) -> Result<()> {
        if let Some(panic) = self.panic.into_inner() {
            resume_unwind(panic);
        }
        self.failure.into_inner().map_or(Ok(()), Err)
    }
}

impl ThreadPool {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            shared: Arc::default(),
            helpers: OnceLock::new(),
            long_jobs: Default::default(),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `task` once with each index below `count`, and returns when all are done or one has
    /// failed. No session waits for another.
    pub fn run(&self, count: usize, task: Task) -> Result<()> {
        let Shared { slots, posted, running, .. } = &*self.shared;
        let take = || slots.iter().find(|slot| !slot.taken.swap(true, SeqCst));
        let Some(slot) = (count > 1 && self.threads > 1).then(take).flatten() else {
            return (0..count).try_for_each(task);
        };
        let helpers = self
            .helpers
            .get_or_init(|| (1..self.threads).map_while(|_| self.spawn_helper()).collect());
        let job = Job::new(count, task);
        slot.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        running.fetch_add(1, Relaxed);
        posted.fetch_add(1, SeqCst);
        helpers.iter().take(count - 1).for_each(Thread::unpark);
        job.work(|| true);
        slot.job.store(std::ptr::null_mut(), SeqCst);
        let mut spins = 0;
        while slot.inside.load(SeqCst) != 0 {
            relax(&mut spins);
        }
        running.fetch_sub(1, Relaxed);
        slot.taken.store(false, SeqCst);
        job.finish()
    }

    /// As [`run`](Self::run), for tasks so long that a helper would be lost to the other sessions.
    /// They get threads of their own, and the operating system shares out the cores.
    pub fn run_long(&self, count: usize, task: Task) -> Result<()> {
        let permit = self.long_jobs.iter().find_map(Mutex::try_lock);
        let threads = if permit.is_some() { self.threads.min(count) } else { 1 };
        let job = Job::new(count, task);
        thread::scope(|scope| {
            for _ in 1..threads {
                let builder = thread::Builder::new().name("tt-long-kernel".into());
                if builder.spawn_scoped(scope, || job.work(|| true)).is_err() {
                    break;
                }
            }
            job.work(|| true);
        });
        job.finish()
    }

    fn spawn_helper(&self) -> Option<Thread> {
        let shared = self.shared.clone();
        let spawned = thread::Builder::new().name("tt-kernel".into()).spawn(move || help(&shared));
        spawned.ok().map(|handle| handle.thread().clone())
    }
}

impl Slot {
    /// Does a task of this slot's job, or all of them while it is the only job. Returns whether
    /// any may be left.
    fn help(&self, running: &AtomicUsize) -> bool {
        if self.job.load(SeqCst).is_null() {
            return false;
        }
        self.inside.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for `inside` to reach zero before
        // the job leaves its stack. We raised `inside` first, so a job that we see is alive.
        let job = unsafe { self.job.load(SeqCst).as_ref() };
        let left = job.is_some_and(|job| job.work(|| running.load(Relaxed) == 1));
        self.inside.fetch_sub(1, SeqCst);
        left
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
            while shared.slots.iter().filter(|slot| slot.help(&shared.running)).count() > 0 {}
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
        self.helpers.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn run(pool: &ThreadPool, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let task = |index| {
            task(index);
            Ok(())
        };
        pool.run(count, &task).unwrap();
    }

    #[test]
    fn callers_that_share_the_pool_each_get_every_task_run_once() {
        let pool = ThreadPool::new(3);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for count in 0..300 {
                        let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        run(&pool, count, &|i| _ = runs[i].fetch_add(1, Relaxed));
                        assert!(runs.iter().all(|n| n.load(Relaxed) == 1));
                    }
                });
            }
        });
    }

    #[test]
    fn a_second_session_gets_help_while_the_first_has_tasks_left() {
        let (pool, first_runs, helped) =
            (ThreadPool::new(2), AtomicBool::new(false), AtomicBool::new(false));
        let unfinished = AtomicUsize::new(0);
        let pause = || {
            if !helped.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                run(&pool, 20_000, &|_| {
                    first_runs.store(true, SeqCst);
                    unfinished.fetch_add(usize::from(helped.load(SeqCst)), SeqCst);
                    pause();
                })
            });
            while !first_runs.load(SeqCst) {
                thread::yield_now();
            }
            run(&pool, 20_000, &|_| {
                helped.fetch_or(thread::current().name() == Some("tt-kernel"), SeqCst);
                pause();
            });
        });
        assert!(unfinished.into_inner() > 2);
    }

    #[test]
    fn long_tasks_run_side_by_side_and_leave_the_helpers_to_other_sessions() {
        let pool = ThreadPool::new(2);
        let (long_tasks, short_tasks) = (Barrier::new(3), Barrier::new(2));
        let long_task = |_| {
            long_tasks.wait();
            long_tasks.wait();
            Ok(())
        };
        thread::scope(|scope| {
            scope.spawn(|| pool.run_long(2, &long_task).unwrap());
            long_tasks.wait();
            // Neither of these ends unless a helper takes the other.
            run(&pool, 2, &|_| _ = short_tasks.wait());
            long_tasks.wait();
        });
    }

    #[test]
    fn a_failure_drops_the_tasks_that_are_left() {
        let pool = ThreadPool::new(2);
        let fail = |_| Err(Error::invalid("no"));
        assert_eq!(pool.run(1 << 60, &fail), Err(Error::invalid("no")));
        assert_eq!(pool.run_long(1 << 60, &fail), Err(Error::invalid("no")));
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller_and_the_pool_goes_on() {
        let pool = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| run(&pool, 64, &|i| assert_ne!(i, 40)))).is_err());
        let total = AtomicUsize::new(0);
        run(&pool, 64, &|i| _ = total.fetch_add(i, Relaxed));
        assert_eq!(total.into_inner(), 2016);
    }
}
