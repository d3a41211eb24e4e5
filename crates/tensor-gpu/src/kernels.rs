//! Each op's kernel, beside the code that plans its launch.

pub mod attention;
pub mod conv;
pub mod copy;
pub mod elementwise;
pub mod heartbeat;
pub mod index;
pub mod matmul;
pub mod order;
pub mod pool;
pub mod probe;
pub mod quantized;
pub mod reduce;
pub mod rowwise;
pub mod slots;
pub mod token_writes;
