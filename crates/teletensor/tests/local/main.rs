//! The library in one process.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod attention_tiles;
mod autodiff;
mod channels_last;
mod composite_values;
mod composites;
mod decompositions;
mod derive;
mod devices;
mod fusion;
mod gpu;
mod gpu_bits;
mod gpu_caches;
mod gpu_routines;
mod gpu_sequences;
mod indexing;
mod layers;
mod long_rows;
mod long_sums;
mod losses;
mod misuse;
mod optimizers;
mod pending_reads;
mod precision;
mod quantized;
mod random_calls;
mod reference;
mod resize;
mod sampling;
mod sequences;
mod state_dict;
mod tensors;
mod training;
mod vision;
mod weights;

use teletensor::{CpuOptions, Device, ErrorKind, GpuOptions};

/// A device that no other test shares, so that its counters and its `sync` are this test's alone.
fn cpu() -> Device {
    Device::cpu_with(&CpuOptions::default().threads(2))
}

/// The same, listing only the core ops.
fn core_only() -> Device {
    Device::from_backend("core", CpuOptions::default().threads(2).build().core_only())
}

/// The same for the first GPU; none if the test has to be skipped.
fn gpu(options: GpuOptions) -> Option<Device> {
    tensor_testkit::has_gpu().then(|| Device::wgpu_with(0, &options).unwrap())
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: teletensor::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
