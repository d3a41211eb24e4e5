//! The CPU backend: kernels and buffers behind one `ComputeServer`.
//!
//! Kernels work in one of three compute types (`f32`, `f64`, `i64`) and convert as they load and
//! store, so each is written once. Vector instructions are chosen when the backend is made.

mod buffer;
mod cgroup;
mod compute_type;
mod context;
mod dispatch;
mod fusion;
mod kernels;
mod mapping;
mod math;
mod options;
mod server;
mod simd;
mod tensor;
mod threads;

pub use options::CpuOptions;
