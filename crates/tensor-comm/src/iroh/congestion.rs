//! Cubic, except that a direction which carries next to nothing does not slow down for a loss.
//!
//! During an upload the way back has only acknowledgements, and some get lost in the crowd. Plain
//! Cubic would end its slow start for that, and then take minutes to fill a long link with a download.

use std::any::Any;
use std::sync::Arc;

use noq_proto::RttEstimator;
use noq_proto::congestion::{Controller, ControllerFactory, ControllerMetrics, CubicConfig};
use web_time::Instant;

pub struct Factory;

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        Box::new(IdleTolerantCubic {
            cubic: Arc::new(CubicConfig::default()).build(now, mtu),
            busy_at: None,
        })
    }
}

#[derive(Debug)]
struct IdleTolerantCubic {
    cubic: Box<dyn Controller>,
    /// When half of its window, or of a new connection's, was last on its way.
    busy_at: Option<Instant>,
}

impl Controller for IdleTolerantCubic {
    fn on_end_acks(&mut self, now: Instant, in_flight: u64, is_limited: bool, last: Option<u64>) {
        if in_flight >= self.cubic.initial_window().min(self.cubic.window()) / 2 {
            self.busy_at = Some(now);
        }
        self.cubic.on_end_acks(now, in_flight, is_limited, last);
    }

    fn on_congestion_event(
        &mut self,
        now: Instant,
        sent: Instant,
        persists: bool,
        is_ecn: bool,
        lost: u64,
        last: u64,
    ) {
        let was_busy = self.busy_at.is_some_and(|busy| busy >= sent)
            || lost >= self.cubic.initial_window() / 2;
        if was_busy || persists || is_ecn {
            self.cubic.on_congestion_event(now, sent, persists, is_ecn, lost, last);
        }
    }

    fn on_ack(
        &mut self,
        now: Instant,
        sent: Instant,
        bytes: u64,
        number: u64,
        is_limited: bool,
        trip: &RttEstimator,
    ) {
        self.cubic.on_ack(now, sent, bytes, number, is_limited, trip);
    }

    fn on_spurious_congestion_event(&mut self) {
        self.cubic.on_spurious_congestion_event();
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window()
    }

    fn metrics(&self) -> ControllerMetrics {
        self.cubic.metrics()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), busy_at: self.busy_at })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_shrinks_the_window_only_of_a_direction_that_is_in_use() {
        let shrinks = |in_flight| {
            let now = Instant::now();
            let mut controller = Arc::new(Factory).build(now, 1200);
            controller.on_end_acks(now, in_flight, true, None);
            controller.on_congestion_event(now, now, false, false, 50, 1);
            controller.window() < controller.initial_window()
        };
        assert_eq!([shrinks(500), shrinks(10_000)], [false, true]);
    }
}
