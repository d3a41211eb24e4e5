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
    last_sent: Instant,
    /// When the last result came, if the devices have had work ever since.
    last_arrival: Option<Instant>,
    /// For each kind of step, the latest times from one result to the next.
    gaps: [VecDeque<Duration>; 2],
}

impl Pace {
    pub fn new(round_trip: Duration) -> Self {
        Self { round_trip, last_sent: Instant::now(), last_arrival: None, gaps: Default::default() }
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

    /// Notes that a step has been queued on all of its stages.
    pub fn sent(&mut self) {
        self.last_sent = Instant::now();
    }

    /// How soon to queue another step behind `queued`, the oldest first; or none, before a result.
    ///
    /// Those behind the one that is running have to last a round trip, and half of one for jitter.
    /// While too few are queued, results come slower than the devices could make them, and the number
    /// still rises. They are not sent in a burst, which a request that comes next would wait behind.
    pub fn delay(&self, queued: impl ExactSizeIterator<Item = Work>) -> Option<Duration> {
        let count = queued.len();
        if count < 2 {
            return Some(Duration::ZERO);
        }
        let times = [Work::Decode, Work::Prefill].map(|work| self.step_time(work));
        let waiting: Duration = queued.skip(1).map(|work| times[work as usize]).sum();
        let spacing = times[Work::Decode as usize] / 2;
        (count < MAX_AHEAD && waiting < self.round_trip * 3 / 2)
            .then(|| spacing.saturating_sub(self.last_sent.elapsed()))
    }
}
