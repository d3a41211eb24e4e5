//! Failures that only a kernel can see, such as an index out of range.
//!
//! Nothing is read back between ops. A kernel raises a flag on the device and goes on with a
//! harmless value. Its result, and all that is computed from it, carry a pending error until a
//! read or a sync fetches the flags.

use std::cell::OnceCell;
use std::rc::Rc;

use cubecl::server::Handle;
use tensor_ir::{Error, ErrorKind, Result};

/// How many errors may be pending. A session that reaches this without a read waits for its flags.
const OPEN: usize = 1 << 14;
/// A flag is a word that says whether it is raised, and two with the value that was wrong.
const FLAG_WORDS: usize = 3;
pub const BUFFER_BYTES: usize = 4 * FLAG_WORDS * OPEN;

/// Whether a tensor is poisoned, once that is known. The default is not.
#[derive(Clone, Default)]
pub struct PendingError(Option<Rc<OnceCell<Option<Error>>>>);

impl PendingError {
    pub fn check(&self) -> Result<()> {
        self.0.as_ref().and_then(|outcome| outcome.get()?.clone()).map_or(Ok(()), Err)
    }

    fn is_clear(&self) -> bool {
        self.0.as_ref().is_none_or(|outcome| outcome.get() == Some(&None))
    }
}

/// Where a kernel says that it has met a fault.
#[derive(Clone)]
pub struct Flag {
    pub buffer: Handle,
    pub word: usize,
}

enum Reason {
    /// The next flag, and the error for the value that it holds.
    Flag(Box<dyn FnOnce(i64) -> Error>),
    /// The first of two earlier ones that turns out true.
    Either(PendingError, PendingError),
}

/// The pending errors that arose between two reads.
#[derive(Default)]
pub struct Epoch {
    buffer: Option<Handle>,
    flags: usize,
    /// In the order in which they arose.
    open: Vec<(PendingError, Reason)>,
}

impl Epoch {
    /// The part of its buffer that is in use.
    pub fn flags(&self) -> Option<Handle> {
        let unused = 4 * FLAG_WORDS * (OPEN - self.flags);
        self.buffer.clone().map(|buffer| buffer.offset_end(unused as u64))
    }
}

#[derive(Default)]
pub struct Faults {
    epoch: Epoch,
    /// Buffers of earlier epochs in which no flag was raised.
    spare: Vec<Handle>,
    /// The pending error of the op that is running: its inputs', and its own flags.
    current: PendingError,
    pub first_failure: Option<Error>,
}

impl Faults {
    fn open(&mut self, reason: Reason) -> PendingError {
        let pending = PendingError(Some(Rc::default()));
        self.epoch.open.push((pending.clone(), reason));
        pending
    }

    /// Makes the running op's results depend on `pending` too.
    #[inline]
    pub fn inherit(&mut self, pending: &PendingError) {
        match (&self.current.0, &pending.0) {
            _ if pending.is_clear() => {}
            (None, _) => self.current = pending.clone(),
            (Some(a), Some(b)) if Rc::ptr_eq(a, b) => {}
            _ => self.current = self.open(Reason::Either(self.current.clone(), pending.clone())),
        }
    }

    /// Ends an op, and gives the pending error of its results.
    pub fn take(&mut self) -> PendingError {
        std::mem::take(&mut self.current)
    }

    /// Whether the next flag has a buffer.
    pub fn has_buffer(&self) -> bool {
        self.epoch.buffer.is_some() || !self.spare.is_empty()
    }

    /// Takes [`BUFFER_BYTES`] of zeros.
    pub fn add_buffer(&mut self, buffer: Handle) {
        self.spare.push(buffer);
    }

    /// A flag for the running op.
    pub fn flag(&mut self, describe: impl FnOnce(i64) -> Error + 'static) -> Result<Flag> {
        let buffer = self.epoch.buffer.take().or_else(|| self.spare.pop());
        let buffer =
            buffer.ok_or_else(|| Error::new(ErrorKind::Internal, "a flag has no buffer"))?;
        self.epoch.buffer = Some(buffer.clone());
        let pending = self.open(Reason::Flag(Box::new(describe)));
        self.inherit(&pending);
        self.epoch.flags += 1;
        Ok(Flag { buffer, word: (self.epoch.flags - 1) * FLAG_WORDS })
    }

    /// Whether the next op might not find its flags.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.epoch.open.len() + 8 >= OPEN
    }

    /// The epoch so far. Later ops get flags in another buffer, so they need not wait for a read.
    pub fn end_epoch(&mut self) -> Epoch {
        std::mem::take(&mut self.epoch)
    }

    /// Resolves the errors of the oldest epoch, given the bytes of its flags or why they did not come.
    pub fn resolve(&mut self, epoch: Epoch, bytes: Result<&[u8], &Error>) {
        let mut flags = bytes.unwrap_or_default().as_chunks::<{ 4 * FLAG_WORDS }>().0.iter();
        let mut is_clear = true;
        for (pending, reason) in epoch.open {
            let outcome = match reason {
                Reason::Either(first, second) => first.check().and(second.check()).err(),
                Reason::Flag(describe) => {
                    let raised =
                        flags.next().filter(|flag| flag[0] != 0).and_then(|flag| flag.last_chunk());
                    let cause = raised.map(|value| describe(i64::from_le_bytes(*value)));
                    let cause = cause.or(bytes.err().cloned());
                    is_clear &= cause.is_none();
                    self.first_failure = self.first_failure.take().or(cause.clone());
                    cause
                }
            };
            pending.0.iter().for_each(|cell| drop(cell.set(outcome.clone())));
        }
        self.spare.extend(epoch.buffer.filter(|_| is_clear));
    }
}
