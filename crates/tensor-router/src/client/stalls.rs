//! Tells a program, once, that it spends its time on round trips.

use std::io::Write;
use std::sync::Once;
use std::time::Duration;

use tensor_platform::Instant;

use super::RunnerClient;

/// A round trip below this is not worth a word.
const LONG_TRIP: Duration = Duration::from_millis(2);
/// The waits that are judged together: at least so many, and so long in all.
const WAITS: u32 = 50;
const WAITED: Duration = Duration::from_secs(1);

static TOLD: Once = Once::new();

/// Blocking waits that had no other query behind them.
#[derive(Default)]
pub(super) struct Stalls {
    since: Option<Instant>,
    count: u32,
    waited: Duration,
}

impl RunnerClient {
    /// Counts a blocking wait that began at `start`, and has just ended.
    pub(crate) fn waited_since(&self, start: Instant) {
        let waited = start.elapsed();
        if waited < LONG_TRIP || TOLD.is_completed() || self.channel().traffic().bytes_sent == 0 {
            return;
        }
        let mut stalls = self.0.stalls.lock();
        let since = *stalls.since.get_or_insert(start);
        (stalls.count, stalls.waited) = (stalls.count + 1, stalls.waited + waited);
        if stalls.count < WAITS || stalls.waited < WAITED {
            return;
        }
        let Stalls { count, waited, .. } = std::mem::take(&mut *stalls);
        drop(stalls);

        // A wait may have been for the link or for the work. A query with no work tells which.
        let (all, mut trip) = (since.elapsed(), Duration::MAX);
        for _ in 0..3 {
            let start = Instant::now();
            let answered = self.counters().timeout(2 * waited / count).wait_quietly("");
            trip = trip.min(start.elapsed());
            if answered.is_err() || trip < LONG_TRIP || trip * count < all / 2 {
                return;
            }
        }
        TOLD.call_once(|| {
            // A closed pipe must not end the program in the middle of its work.
            let _ = writeln!(
                std::io::stderr(),
                "teletensor: {count} blocking calls to {self} in {all:.1?} have each waited for a \
                 round trip of {trip:.0?}. Queue reads with to_vec_async and syncs with \
                 sync_async, and wait for them later."
            );
        });
    }

    /// Whether at most one query is unanswered.
    pub(crate) fn asks_one_thing(&self) -> bool {
        std::sync::Arc::strong_count(&self.0.waiting) <= 2
    }
}
