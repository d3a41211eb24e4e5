//! The kernels. Their inputs have passed `infer`, and their output is never empty.

pub mod attention;
pub mod cache;
pub mod conv;
pub mod copy;
pub mod create;
pub mod elementwise;
pub mod experts;
pub mod fft;
mod functions;
pub mod index;
pub mod matmul;
pub mod norm;
pub mod optimizer;
pub mod pool;
pub mod program;
pub mod quantized;
pub mod reduce;
pub mod resample;
pub mod rowwise;
pub mod search;
pub mod sort;
