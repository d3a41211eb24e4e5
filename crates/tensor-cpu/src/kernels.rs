//! The kernels. Their inputs have passed `infer`, and their output is never empty.

pub mod attention;
pub mod conv;
pub mod copy;
pub mod create;
pub mod elementwise;
mod functions;
pub mod index;
pub mod matmul;
pub mod pool;
pub mod quantized;
pub mod reduce;
pub mod rowwise;
pub mod sort;

use tensor_ir::{Error, ErrorKind};

/// The error for a member of an op family that has no kernel here.
fn no_kernel(op: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the CPU backend has no kernel for {op:?}"))
}
