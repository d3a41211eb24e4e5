//! Works out how many steps have to be queued for the devices never to run dry.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The most steps that are queued ahead, however long the link.
const MAX_AHEAD: usize = 256;
const WINDOW: usize = 8;

/// Steps of these two kinds take very different times.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Decode,
    Prefill,
}

pub struct Pace {
    round_trip: Duration,
    /// When the last result came, if the devices have had work ever since.
    last_arrival: Option<Instant>,
    /// For each kind of step, the latest times from one result to the next.
    gaps: [VecDeque<Duration>; 2],
}

impl Pace {
    pub fn new(round_trip: Duration) -> Self {
        Self { round_trip, last_arrival: None, gaps: Default::default() }
    }

    /// Notes the result of a step, and whether others are still queued.
    pub fn arrived(&mut self, work: Work, is_busy: bool) {
        let gaps = &mut self.gaps[work as usize];
        if let Some(last) = self.last_arrival {
            gaps.truncate(WINDOW - 1);
            gaps.push_front(last.elapsed());
        }
        self.last_arrival = is_busy.then(Instant::now);
    }

    fn step_time(&self, work: Work) -> Duration {
        /// Until a step has been seen. Too low a guess wastes a few after a stop token.
        const FIRST_GUESS: Duration = Duration::from_millis(8);
        let gaps = &self.gaps[work as usize];
        gaps.iter().sum::<Duration>().checked_div(gaps.len() as u32).unwrap_or(FIRST_GUESS)
    }

    /// Whether to queue another step behind `queued`, the oldest first: those behind the one that is
    /// running have to last a round trip. While too few are queued, results come slower than the
    /// devices could make them, and the number still rises.
    pub fn wants_more(&self, queued: impl ExactSizeIterator<Item = Work>) -> bool {
        let count = queued.len();
        let times = [Work::Decode, Work::Prefill].map(|work| self.step_time(work));
        let waiting: Duration = queued.skip(1).map(|work| times[work as usize]).sum();
        count < 2 || (count < MAX_AHEAD && waiting < self.round_trip)
    }
}
