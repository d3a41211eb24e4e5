//! The GPU backend: kernels and buffers behind one `ComputeServer`.
//!
//! Kernels are WGSL, put together for the dtypes and ranks of their operands and run through wgpu.
//! Matmuls of half-precision matrices go to cubek, on GPUs that have cooperative matrices.

mod adapter;
mod context;
mod cooperative;
mod dispatch;
mod faults;
mod fusion;
mod gpu;
mod kernel;
mod kernels;
mod memory;
mod options;
mod pipelines;
mod server;
mod shader;
mod stream;
mod transfer;
mod view;

pub use adapter::GpuAdapter;
pub use options::GpuOptions;
