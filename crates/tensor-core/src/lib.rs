//! [`Tensor`] and [`Device`]: the ops that programs call, on whichever device they choose.

mod autodiff;
mod custom;
mod device;
mod dim;
mod display;
mod element;
mod ops;
mod tensor;

pub use autodiff::{no_grad, no_grad_async};
#[cfg(feature = "remote-server")]
pub use custom::CustomOp;
pub use custom::{CustomOpClient, TensorSpec};
#[doc(hidden)]
pub use device::name::DeviceName;
pub use device::{Device, DeviceStats, DeviceType, Devices, Memory, Profile, RngState};
#[cfg(feature = "remote")]
pub use device::{
    host::RemoteHost,
    remote::{DeviceIndex, RemoteOptions},
};
pub use dim::{Dim, DimList};
pub use element::Element;
pub use half::{bf16, f16};
pub use ops::*;
pub use tensor::{Operand, Tensor};
#[cfg(feature = "remote")]
pub use tensor_client::{Admin, ConnectionState, ConnectionWatch, Published};
#[cfg(feature = "remote-iroh")]
pub use tensor_comm::iroh::{
    Endpoint, EndpointAddr, EndpointId, IROH_ALPN, InvalidRelays, InvalidTicket, IrohHost,
    IrohRelays, RelayUrl, SecretKey,
};
#[cfg(all(feature = "remote-iroh", not(target_family = "wasm")))]
pub use tensor_comm::iroh::{IrohIdentity, IrohProtocol};
#[cfg(feature = "remote")]
pub use tensor_comm::{Credential, LinkPath, Peer, TokenFile, Transport};
#[cfg(feature = "cpu")]
pub use tensor_cpu::CpuOptions;
#[cfg(feature = "wgpu")]
pub use tensor_gpu::{GpuAdapter, GpuOptions};
pub use tensor_ir::{DType, DeviceKind, Error, ErrorKind, Precision, Quantization, Result, Scalar};
#[doc(hidden)]
pub use tensor_platform::text;
#[cfg(feature = "remote")]
pub use tensor_protocol::{
    ConnectError, DeviceStatus, ErrorStatus, ServerStatus, SessionStatus, TokenInfo,
};
pub use tensor_router::Pending;
#[cfg(all(feature = "remote-iroh", feature = "remote-server"))]
pub use tensor_server::IrohTransport;
#[cfg(feature = "remote-server")]
pub use tensor_server::{
    AccessRequest, Authorizer, Grant, Limits, PeerPolicy, RemoteServer, RunningServer,
    TlsCertificate, TokenAuthorizer,
};
pub use tensor_store::WeightData;
#[cfg(feature = "remote-server")]
pub use tensor_store::{Publication, StoreEntry, WeightStore};

/// What a backend of your own is written with. `docs/architecture.md` shows how.
#[cfg(feature = "backend")]
pub mod backend {
    pub use bytes::Bytes;
    pub use tensor_compute::{
        Backend, ComputeServer, Counters, MemoryBudget, PendingRead, Reservation, SharedData,
        StartedRead, StopFlag,
    };
    pub use tensor_ir::{
        AdamParams, ArgReduceOp, AttentionParams, BinaryOp, Capabilities, CheckedOp, CompareOp,
        ConvParams, CoreOp, DTypeSet, DeviceInfo, Dims, GridPadding, Interpolation, MathOp, Meta,
        NormOp, Op, OpSpec, PoolOp, RandomOp, RangeSubject, ReduceOp, ResizeAxis, ResizeParams,
        ScatterOp, SgdParams, Shape, SoftmaxOp, Taps, UnaryOp, Window,
    };
}

/// What a transport of your own is written with. `docs/architecture.md` shows how.
#[cfg(feature = "remote")]
pub mod transport {
    pub use bytes::Bytes;
    pub use tensor_comm::{
        Connector, DialRule, FrameSink, FrameSource, Link, LinkError, Listener, Opening, memory,
    };
}

/// Keeps a public trait closed to other crates, so that it can grow.
mod sealed {
    pub trait Sealed {}
}
