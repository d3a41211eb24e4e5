//! The library and the command, against real server processes.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod command;
mod connecting;
mod sessions;
mod unchecked_peer;

use teletensor::{DType, Device, Tensor};

/// Shows that `device` computes.
fn assert_works(device: &Device) {
    let x = Tensor::arange(1, 5, 1, DType::F32, device).unwrap();
    assert_eq!(x.square().unwrap().sum().unwrap().item::<f32>().unwrap(), 30.0);
}

/// Runs a future on an executor that is not tokio.
fn block_on<F: Future>(future: F) -> F::Output {
    tensor_router::platform::block_on(future, None, "").unwrap()
}
