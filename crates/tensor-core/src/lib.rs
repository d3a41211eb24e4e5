//! [`Tensor`] and [`Device`]: the ops that programs call, on whichever device they choose.

mod device;
mod dim;
mod display;
mod element;
mod tensor;

#[cfg(feature = "remote")]
pub use device::remote::{DeviceIndex, RemoteHost, RemoteOptions};
pub use device::{Device, DeviceStats, DeviceType, Devices, Memory};
pub use dim::{Dim, DimList};
pub use element::Element;
pub use half::{bf16, f16};
pub use tensor::{AttentionOptions, ConvOptions, Operand, PoolOptions, Tensor};
#[cfg(feature = "cpu")]
pub use tensor_cpu::CpuOptions;
pub use tensor_ir::{DType, DeviceKind, Error, ErrorKind, Result, Scalar};
#[cfg(feature = "remote")]
pub use tensor_remote::{ConnectError, Credential, DeviceStatus, ServerStatus, SessionStatus};
#[cfg(feature = "remote-server")]
pub use tensor_remote::{RemoteServer, RunningServer};
pub use tensor_router::Pending;

/// What a backend of your own is written with. `docs/architecture.md` shows how.
#[cfg(feature = "backend")]
pub mod backend {
    pub use bytes::Bytes;
    pub use tensor_compute::{Backend, ComputeServer, MemoryBudget, Reservation};
    pub use tensor_ir::{
        ArgReduceOp, BinaryOp, Capabilities, CheckedOp, CompareOp, Counters, DTypeSet, DeviceInfo,
        Meta, NormOp, Op, OpSpec, PoolOp, RandomOp, ReduceOp, Shape, SoftmaxOp, UnaryOp, Window,
    };
}

/// What a transport of your own is written with. `docs/architecture.md` shows how.
#[cfg(feature = "remote")]
pub mod transport {
    pub use bytes::Bytes;
    pub use tensor_comm::{
        Connector, FrameSink, FrameSource, Link, LinkError, Listener, Opening, Peer, memory,
    };
}

/// Keeps a public trait closed to other crates, so that it can grow.
mod sealed {
    pub trait Sealed {}
}
