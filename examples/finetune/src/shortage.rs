//! Tells a passing lack of memory from a run that can never fit, and waits out the first.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use humantime::format_duration;
use indicatif::HumanBytes;
use teletensor::nn::WeightFiles;
use teletensor::{Device, ErrorKind, Memory};
use tensor_program::log;

use crate::Arguments;

/// How often a run may fail with the devices to itself. Once may be a burst that is already over.
const FAILURES_ALONE: usize = 3;
const POLL: Duration = Duration::from_millis(250);
/// The longest time between tries while the free memory does not grow.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Less than one part in this many of a device's memory makes no difference.
const NOISE: u64 = 50;
const REMEDY: &str = "try a smaller --batch or --length, --lora, or more devices with --split";

pub struct Shortage {
    patience: Duration,
    /// The bytes that the run needs at the least, on all its devices together.
    least: u64,
    has_occurred: bool,
    /// These two count since the last checkpoint.
    waited: Duration,
    failures_alone: usize,
}

fn is_out_of_memory(error: &Error) -> bool {
    let is = |error: &teletensor::Error| error.kind() == ErrorKind::OutOfMemory;
    error.chain().any(|cause| cause.downcast_ref().is_some_and(is))
}

fn measure(devices: &[Device]) -> Result<Vec<Memory>> {
    Ok(devices.iter().map(Device::memory).collect::<Result<_, _>>()?)
}

impl Shortage {
    pub fn new(patience: Duration) -> Self {
        Self { patience, least: 0, has_occurred: false, waited: Duration::ZERO, failures_alone: 0 }
    }

    /// Works out a lower bound from the matrices, and the number of `logits` of one sequence.
    pub fn estimate(
        &mut self,
        arguments: &Arguments,
        weights: &WeightFiles,
        logits: usize,
        devices: &[Device],
    ) {
        // A stored head may be a copy of the token embedding.
        let elements: usize = weights
            .iter()
            .filter(|(name, stored)| stored.shape().len() == 2 && !name.contains("lm_head"))
            .map(|(_, stored)| stored.shape().iter().product::<usize>())
            .sum();
        // A frozen weight may be f16. A trained one is f32, with a gradient and AdamW's two moments.
        let bytes_each = if arguments.lora.is_some() { 2 } else { 16 };
        let replicas = if arguments.split.is_empty() { devices.len() } else { 1 };
        let model = elements as u64 * bytes_each * replicas as u64;
        self.least = model.max(4 * logits as u64 * u64::from(arguments.batch));
    }

    pub fn has_occurred(&self) -> bool {
        self.has_occurred
    }

    pub fn note_progress(&mut self) {
        self.waited = Duration::ZERO;
        self.failures_alone = 0;
    }

    /// Returns once it is worth trying again after `error`. The run has dropped its tensors.
    pub fn wait_for_memory(&mut self, error: Error, devices: &[Device]) -> Result<()> {
        if !is_out_of_memory(&error) {
            return Err(error);
        }
        self.has_occurred = true;
        for device in devices {
            // Otherwise the next try would be told of this one's failure.
            let _ = device.sync();
        }
        let before = measure(devices)?;
        let total = |part: fn(&Memory) -> u64| before.iter().map(part).fold(0, u64::saturating_add);
        let limit = total(|memory| memory.limit);
        let is_alone = before.iter().all(|memory| memory.used <= memory.limit / NOISE);
        self.failures_alone += usize::from(is_alone);
        if self.least > limit || self.failures_alone == FAILURES_ALONE {
            return Err(anyhow!(
                "{error:#}; the run cannot fit in {}: {REMEDY}",
                HumanBytes(limit)
            ));
        }
        let held = HumanBytes(total(|memory| memory.used));
        if self.waited >= self.patience {
            let patience = format_duration(self.patience);
            return Err(anyhow!(
                "{error:#}; others hold {held}, and --patience {patience} is over: run again later, or {REMEDY}"
            ));
        } else if is_alone {
            std::thread::sleep(POLL);
            return Ok(());
        } else if self.waited.is_zero() {
            log(format_args!("{error:#}; waiting for memory, of which others hold {held}"));
        }

        let start = Instant::now();
        let wait = self.waited.clamp(2 * POLL, LONGEST_WAIT).min(self.patience - self.waited);
        let has_grown = |(now, before): (&Memory, &Memory)| {
            now.available().saturating_sub(before.available()) > now.limit / NOISE
        };
        while start.elapsed() < wait && !measure(devices)?.iter().zip(&before).any(has_grown) {
            std::thread::sleep(POLL);
        }
        self.waited += start.elapsed();
        Ok(())
    }
}
