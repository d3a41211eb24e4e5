//! The native module of the Python package: PyTorch's `teletensor` device, the PyTorch backend,
//! and the command.
//!
//! `python/teletensor/_native.pyi` is its interface. Nothing here is linked to libtorch.

mod aliasing;
mod argument;
mod backend;
mod dispatch;
mod dlpack;
mod error;
mod graph;
mod guard;
mod kernels;
mod operators;
mod optimizer;
mod promotion;
mod session;
mod storage;
mod torch;
mod transfer;
mod view;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| teletensor_cli::run(arguments, &[backend::family()]))
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        dispatch::{Kernel, kernel_names},
        dlpack::{allocate, grow},
        graph::Graph,
        guard::GuardType,
        operators::shorten_operators,
        optimizer::{adam_step, sgd_step},
        run_command,
        session::{
            allocated, connect, device_count, device_name, has_f64, memory, reset_peak, rng_state,
            round_trip, set_matmul_precision, set_rng_state, stats, synchronize,
        },
        torch::bind,
        transfer::{Read, flush_weights, set_wait_listener, upload},
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python names it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
