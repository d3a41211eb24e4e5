//! The vocabulary that clients and backends share: dtypes, shapes, ops, instructions and [`infer`].
//!
//! Nothing here does I/O or starts a thread.

pub mod convert;
mod device_info;
mod dtype;
mod error;
mod infer;
mod instruction;
mod layout;
mod op;
mod op_table;
mod quantization;
mod request;
mod scalar;
mod shape;
mod span;
mod transfer;
mod wire_enum;

pub use device_info::{Capabilities, DeviceInfo, DeviceKind};
pub use dtype::{DType, DTypeSet};
pub use error::{Error, ErrorKind, Result, printable};
pub use infer::{CheckedOp, MAX_INPUTS, infer};
pub use instruction::{Instruction, TensorId, TensorIr, TensorStatus};
pub use layout::{Layout, Run};
pub use op::{
    ArgReduceOp, BinaryOp, CompareOp, CustomCall, NormOp, Op, PoolOp, RandomOp, ReduceOp,
    SoftmaxOp, UnaryOp, Window,
};
pub use op_table::OpSpec;
pub use quantization::Quantization;
pub use request::{Answer, Counters, Query, Reply, Request};
pub use scalar::Scalar;
pub use shape::{Dims, MAX_RANK, Meta, Shape};
pub use span::{Span, Work};
pub use transfer::{Capability, Fetch, Route, Routes, Source, Ticket};

#[doc(hidden)]
pub use serde as __serde;
