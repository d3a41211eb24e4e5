//! The kernels, by family. Each module launches the WGSL bodies in the folder beside it.

pub mod attention;
pub mod copy;
pub mod elementwise;
pub mod index;
pub mod matmul;
pub mod order;
pub mod quantized;
pub mod reduce;
pub mod rowwise;
pub mod window;
