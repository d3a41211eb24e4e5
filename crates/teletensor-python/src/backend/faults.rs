//! Failures that only the device can see, such as an index out of range.
//!
//! Nothing is read back between ops. A check leaves the least and the greatest of its numbers on
//! the device, and its op goes on with harmless ones. The results, and all that is computed from
//! them, carry a pending error until a read or a sync has fetched those two.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use teletensor::{Error, Result};

/// How many checks, and how many errors in all, may be pending before a session waits for them.
const MAX_CHECKS: usize = 1 << 12;
const MAX_OPEN: usize = 1 << 16;

/// Whether a tensor is poisoned, once that is known. The default is not.
#[derive(Clone, Default)]
pub struct PendingError(Option<Rc<OnceCell<Option<Error>>>>);

impl PendingError {
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.0.as_ref().and_then(|outcome| outcome.get()) {
            Some(Some(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

enum Reason {
    /// The next check: the numbers that are allowed, and the error for one that is not.
    Check(Range<i64>, Box<dyn FnOnce(i64) -> Error>),
    /// The first of two earlier ones that turns out true.
    Either(PendingError, PendingError),
    /// It is known, and waits its turn so that a sync reports the earliest failure.
    Known(Error),
}

#[derive(Default)]
pub struct Faults {
    /// In the order in which they arose.
    open: VecDeque<(PendingError, Reason)>,
    checks: usize,
    /// The pending error of the op that is running: its inputs', and its own.
    current: PendingError,
    pub first_failure: Option<Error>,
}

impl Faults {
    fn open(&mut self, reason: Reason) -> PendingError {
        let pending = PendingError(Some(Rc::default()));
        self.open.push_back((pending.clone(), reason));
        pending
    }

    /// Makes the running op's results depend on `pending` too.
    #[inline]
    pub fn inherit(&mut self, pending: &PendingError) {
        let Some(outcome) = pending.0.as_ref().filter(|it| it.get() != Some(&None)) else { return };
        match &self.current.0 {
            None => self.current = pending.clone(),
            Some(current) if Rc::ptr_eq(current, outcome) => {}
            Some(_) => {
                self.current = self.open(Reason::Either(self.current.clone(), pending.clone()));
            }
        }
    }

    /// Notes a check that the running op has started on the device.
    pub fn add_check(&mut self, allowed: Range<i64>, error: impl FnOnce(i64) -> Error + 'static) {
        let pending = self.open(Reason::Check(allowed, Box::new(error)));
        self.inherit(&pending);
        self.checks += 1;
    }

    /// Fails the running op behind the failures that may have come before it. If there can be none,
    /// the error is given back.
    pub fn add_failure(&mut self, error: Error, doing: impl std::fmt::Display) -> Result<()> {
        if self.open.is_empty() && self.first_failure.is_none() {
            return Err(error);
        }
        let pending = self.open(Reason::Known(error.context(doing)));
        self.inherit(&pending);
        Ok(())
    }

    /// Ends an op, and gives the pending error of its results.
    #[inline]
    pub fn take(&mut self) -> PendingError {
        std::mem::take(&mut self.current)
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.checks >= MAX_CHECKS || self.open.len() >= MAX_OPEN
    }

    /// Resolves the oldest errors, given the least and the greatest number of the oldest checks.
    pub fn resolve(&mut self, extremes: Vec<[i64; 2]>) {
        self.checks -= extremes.len();
        let mut extremes = extremes.into_iter();
        while let Some((pending, reason)) = self.open.pop_front() {
            let outcome = match reason {
                Reason::Either(first, second) => first.check().and(second.check()).err(),
                Reason::Known(error) => Some(error),
                Reason::Check(allowed, error) => match extremes.next() {
                    Some(both) => both.into_iter().find(|it| !allowed.contains(it)).map(error),
                    None => return self.open.push_front((pending, Reason::Check(allowed, error))),
                },
            };
            self.first_failure = self.first_failure.take().or(outcome.clone());
            if let Some(cell) = pending.0 {
                cell.get_or_init(|| outcome);
            }
        }
    }
}
