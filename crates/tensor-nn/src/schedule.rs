//! Learning rate schedules.

use std::f64::consts::PI;

/// A learning rate for each step, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warmup: u64,
    decay: Decay,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    None,
    Linear { steps: u64 },
    Cosine { steps: u64 },
    Step { every: u64, factor: f64 },
}

impl Schedule {
    /// Always `rate`.
    pub fn constant(rate: f64) -> Self {
        Self { peak: rate, warmup: 0, decay: Decay::None }
    }

    /// Linear decay from `rate` to 0 at step `steps`.
    pub fn linear(rate: f64, steps: u64) -> Self {
        Self { decay: Decay::Linear { steps }, ..Self::constant(rate) }
    }

    /// Cosine decay from `rate` to 0 at step `steps`.
    pub fn cosine(rate: f64, steps: u64) -> Self {
        Self { decay: Decay::Cosine { steps }, ..Self::constant(rate) }
    }

    /// Step decay, as PyTorch's `StepLR`: `rate` is multiplied by `factor` once in `every` steps.
    pub fn stairs(rate: f64, every: u64, factor: f64) -> Self {
        Self { decay: Decay::Step { every, factor }, ..Self::constant(rate) }
    }

    /// Warms up linearly to the rate over the first `steps`, and only then decays.
    pub fn with_warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// The rate for `step`.
    pub fn at(&self, step: u64) -> f64 {
        let Some(after) = step.checked_sub(self.warmup) else {
            return self.peak * (step + 1) as f64 / self.warmup as f64;
        };
        let progress =
            |steps: u64| (after as f64 / steps.saturating_sub(self.warmup) as f64).min(1.0);
        self.peak
            * match self.decay {
                Decay::None => 1.0,
                Decay::Linear { steps } => 1.0 - progress(steps),
                Decay::Cosine { steps } => (1.0 + (PI * progress(steps)).cos()) / 2.0,
                Decay::Step { every, factor } => factor.powf((after / every.max(1)) as f64),
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_schedule_passes_through_its_corners() {
        let rates = |schedule: Schedule| {
            [0, 1, 2, 3, 4, 6, 9].map(|step| (schedule.at(step) * 1e3).round() / 1e3)
        };
        assert_eq!(rates(Schedule::constant(8.0).with_warmup(4)), [2., 4., 6., 8., 8., 8., 8.]);
        assert_eq!(rates(Schedule::linear(8.0, 6).with_warmup(2)), [4., 8., 8., 6., 4., 0., 0.]);
        assert_eq!(rates(Schedule::cosine(8.0, 6)), [8., 7.464, 6., 4., 2., 0., 0.]);
        assert_eq!(rates(Schedule::stairs(8.0, 3, 0.5)), [8., 8., 8., 4., 4., 2., 1.]);
        assert_eq!(rates(Schedule::linear(8.0, 0)), [0.; 7]);
    }
}
