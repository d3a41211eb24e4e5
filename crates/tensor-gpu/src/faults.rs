//! Failures that only a kernel can see, such as an index out of range.
//!
//! Nothing is read back between ops. A kernel raises a flag on the device and goes on with a
//! harmless value. Its result, and all that is computed from it, carry a pending error until a
//! read or a sync fetches the flags.

use std::cell::OnceCell;
use std::rc::Rc;

use tensor_ir::{Error, Result};

use crate::gpu::Gpu;
use crate::memory::STORAGE;

/// How many errors may be pending. A session that reaches this without a read waits for its flags.
const OPEN: usize = 1 << 16;
/// A flag is a word that says whether it is raised, and two with the value that was wrong.
const FLAG_WORDS: usize = 3;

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
pub struct Flag {
    pub buffer: wgpu::Buffer,
    pub word: usize,
}

enum Reason {
    /// The next flag, and the error for the value that it holds.
    Flag(Box<dyn FnOnce(i64) -> Error>),
    /// The first of two earlier ones that turns out true.
    Either(PendingError, PendingError),
}

#[derive(Default)]
pub struct Faults {
    buffer: Option<wgpu::Buffer>,
    flags: usize,
    /// In the order in which they arose.
    open: Vec<(PendingError, Reason)>,
    /// The pending error of the op that is running: its inputs', and its own flags.
    current: PendingError,
    pub first_failure: Option<Error>,
}

impl Faults {
    fn open(&mut self, reason: Reason) -> PendingError {
        let pending = PendingError(Some(Rc::default()));
        self.open.push((pending.clone(), reason));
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

    /// A flag for the running op.
    pub fn flag(
        &mut self,
        gpu: &Gpu,
        describe: impl FnOnce(i64) -> Error + 'static,
    ) -> Result<Flag> {
        let buffer = match &self.buffer {
            Some(buffer) => buffer.clone(),
            None => {
                self.buffer.insert(gpu.buffer((4 * FLAG_WORDS * OPEN) as u64, STORAGE)?).clone()
            }
        };
        let pending = self.open(Reason::Flag(Box::new(describe)));
        self.inherit(&pending);
        self.flags += 1;
        Ok(Flag { buffer, word: (self.flags - 1) * FLAG_WORDS })
    }

    /// Whether the next op might not find its flags.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.open.len() + 2 >= OPEN
    }

    /// The buffer of the flags that are in use, with their bytes.
    pub fn in_use(&self) -> Option<(wgpu::Buffer, u64)> {
        self.buffer
            .clone()
            .filter(|_| self.flags > 0)
            .map(|buffer| (buffer, (4 * FLAG_WORDS * self.flags) as u64))
    }

    /// Resolves every pending error, given the bytes of the flags.
    pub fn resolve(&mut self, flags: &[u8]) {
        let mut flags = flags.as_chunks::<{ 4 * FLAG_WORDS }>().0.iter();
        for (pending, reason) in self.open.drain(..) {
            let outcome = match reason {
                Reason::Either(first, second) => first.check().and(second.check()).err(),
                Reason::Flag(describe) => {
                    let raised =
                        flags.next().filter(|flag| flag[0] != 0).and_then(|flag| flag.last_chunk());
                    let cause = raised.map(|value| describe(i64::from_le_bytes(*value)));
                    self.first_failure = self.first_failure.take().or(cause.clone());
                    cause
                }
            };
            pending.0.iter().for_each(|cell| drop(cell.set(outcome.clone())));
        }
        self.flags = 0;
    }
}
