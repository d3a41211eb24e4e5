//! Records when a profiled session does what.

use std::time::Instant;

use bytes::Bytes;
use tensor_ir::Result;

use super::read::counted_bytes;
use crate::{MemoryBudget, Reservation, Span, Work};

pub struct Recording {
    zero: Instant,
    spans: Vec<u8>,
    reservation: Reservation,
}

impl Recording {
    const BYTES: usize = Span::LIMIT * Span::BYTES;

    pub fn start(budget: &MemoryBudget) -> Result<Self> {
        let mut reservation = budget.overhead();
        reservation.grow(Self::BYTES as u64).map_err(|cause| cause.context("profile"))?;
        Ok(Self { zero: Instant::now(), spans: Vec::with_capacity(Self::BYTES), reservation })
    }

    /// Adds `work`, which has lasted from `start` until now.
    pub fn add(&mut self, work: Work, start: Instant) {
        if self.spans.len() < Self::BYTES {
            let [start, end] = [start, Instant::now()].map(|at| (at - self.zero).as_nanos() as u64);
            self.spans.extend(Span { work, start, end }.to_bytes());
        }
    }

    /// The spans, which count against the budget until they have left.
    pub fn finish(self) -> Bytes {
        counted_bytes(self.spans.into(), self.reservation)
    }
}
