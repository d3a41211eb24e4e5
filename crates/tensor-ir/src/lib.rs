//! The vocabulary that clients and backends share: dtypes, shapes, ops, instructions and [`infer`].
//!
//! Nothing here does I/O or starts a thread.

pub mod convert;
mod device_info;
mod dtype;
mod infer;
mod instruction;
mod layout;
mod op;
mod quantization;
mod scalar;
mod shape;
mod wire_enum;

pub use device_info::{Capabilities, DeviceInfo, DeviceKind};
pub use dtype::{DType, DTypeSet};
pub use infer::{CheckedOp, MAX_INPUTS, infer};
pub use instruction::{Instruction, TensorId, TensorIr, TensorStatus};
pub use layout::{Layout, Run};
pub use op::{
    AdamParams, ArgReduceOp, AttentionParams, BinaryOp, CompareOp, ConvParams, CoreOp, CustomCall,
    FieldSource, GridPadding, Interpolation, MathOp, NormOp, Op, OpSpec, PoolOp, Precision,
    RandomOp, RangeSubject, ReduceOp, ResizeAxis, ResizeParams, ScatterOp, SgdParams, SoftmaxOp,
    Taps, UnaryOp, Window,
};
pub use quantization::Quantization;
pub use scalar::Scalar;
pub use shape::{Dims, MAX_RANK, Meta, Shape};
pub use tensor_platform::{Error, ErrorKind, Result, printable};

#[doc(hidden)]
pub use serde as __serde;
