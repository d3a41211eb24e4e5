//! Tells a process from those that it was forked from.
//!
//! A child has its parent's memory and sockets, and none of its other threads. It must not wait for
//! those threads, take a lock that one of them may have held, or touch a socket that the parent uses.
#![allow(unsafe_code, reason = "no safe call hears of a fork, or replaces a static without a lock")]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::{Error, ErrorKind, Result};

/// How many forks lie between the first process that used the library and this one. Unlike the
/// process id, it is read without a system call.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    /// This one.
    pub fn current() -> Self {
        #[cfg(unix)]
        count_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether it is this one, and not one that this was forked from.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    /// Fails unless it is this one.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(forked()) }
    }
}

/// The error of whatever a child has inherited.
#[cold]
pub fn forked() -> Error {
    Error::new(
        ErrorKind::SessionLost,
        "session lost: it belongs to the process that this one was forked from; open the device again",
    )
}

#[cfg(unix)]
fn count_forks() {
    use std::sync::atomic::AtomicBool;

    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // A `Once` could be left half done by a fork. Counting each fork twice does no harm.
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    if !IS_COUNTING.load(Ordering::Acquire) {
        // SAFETY: the handler only adds to an atomic, which is allowed right after a fork.
        let failure = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_COUNTING.store(failure == 0, Ordering::Release);
    }
}

/// A static that starts from its default in each process. A child never drops its parent's.
pub struct PerProcess<T>(AtomicPtr<(Process, T)>, PhantomData<T>);

impl<T: Default + Send + Sync> PerProcess<T> {
    /// One that no process has used yet.
    #[allow(clippy::new_without_default, reason = "it is only of use in a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: a pointer that is stored here is that of a box which is never freed.
            if let Some((process, value)) = unsafe { known.as_ref() }
                && process.is_current()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(known, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread's box was stored first, so nothing else has seen this one.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
