//! The GPU backend: cubecl kernels and cubek's routines behind one `ComputeServer`.
//!
//! `kernels` holds each op's kernel beside the code that plans its launch, and `cube` the functions
//! that they share. Only `driver` knows that cubecl runs on wgpu.

mod context;
mod cube;
mod cubek;
mod dispatch;
mod driver;
mod faults;
mod features;
mod fusion;
mod gpu;
mod kernels;
mod launch;
mod memory;
mod options;
mod pool;
mod queue;
mod runtime;
mod server;
#[cfg(test)]
mod tests;
mod transfer;
mod tune;
mod view;

pub use driver::GpuAdapter;
pub use options::GpuOptions;
