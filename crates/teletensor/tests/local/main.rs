//! The library in one process.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod devices;
mod misuse;
mod tensors;
mod weights;

use teletensor::{CpuOptions, Device};

/// A device that no other test shares, so that its counters and its `sync` are this test's alone.
fn cpu() -> Device {
    Device::cpu_with(&CpuOptions::default().threads(2))
}
