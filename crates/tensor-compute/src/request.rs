//! What a client asks of the runner that owns its tensors.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tensor_ir::{DType, Dims, Error, Instruction, Result, TensorId, wire_enum};

use crate::{Route, Routes, Source};

/// One entry of a session's ordered queue. Tensor bytes are packed, row-major and little-endian.
#[allow(missing_docs, reason = "each variant's doc names its fields")]
pub enum Request {
    /// Runs a batch.
    Execute(Vec<Instruction>),
    /// Makes tensor `id` from all of its bytes.
    Create { id: TensorId, dims: Dims, dtype: DType, data: Bytes },
    /// Makes tensor `id` of zeros, for `Write` to fill.
    Empty { id: TensorId, dims: Dims, dtype: DType },
    /// Puts `data` at byte `offset` of a tensor that `Empty` made.
    Write { id: TensorId, offset: u64, data: Bytes },
    /// Makes tensor `id` from the bytes of `source`, which take one of `routes`, and then tells
    /// `reply`. Later requests wait for it.
    Import {
        id: TensorId,
        dims: Dims,
        dtype: DType,
        source: Arc<dyn Source>,
        routes: Routes,
        reply: Box<dyn Reply>,
    },
    /// Asks `query`, once all that came before is done, and answers through `reply`.
    Query { query: Query, reply: Box<dyn Reply> },
}

impl Request {
    /// The most tensor bytes in one request.
    pub const CHUNK: usize = 1 << 20;

    /// What a request costs besides its instructions and its data.
    pub const BASE_COST: u64 = 256;

    /// What an import costs besides that. It covers the source's address.
    pub const IMPORT_COST: u64 = 4096;

    /// How many chunks an import asks for ahead.
    pub const CHUNKS_AHEAD: usize = 16;

    /// Tells whoever awaits this request that it will never run.
    pub fn fail(self, cause: Error) {
        if let Self::Query { reply, .. } | Self::Import { reply, .. } = self {
            reply.finish(Err(cause));
        }
    }

    /// About the bytes that this takes while it waits in a queue. Queues and credits count in it.
    pub fn cost(&self) -> u64 {
        Self::BASE_COST
            + match self {
                Self::Execute(batch) => batch.iter().map(Instruction::cost).sum(),
                Self::Create { data, .. } | Self::Write { data, .. } => data.len() as u64,
                Self::Import { .. } => Self::IMPORT_COST,
                Self::Empty { .. } | Self::Query { .. } => 0,
            }
    }
}

wire_enum! {
    /// A request that has an answer.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Query {
        /// The bytes of tensor `id`, or the cause that poisoned it.
        Read { id: TensorId } = 0,
        /// The first failure since the last `Sync`.
        Sync = 1,
        /// The session's and the device's counters.
        Counters = 2,
        /// Starts to record the session's work, and forgets an earlier recording.
        StartProfile = 3,
        /// Ends the recording. Its [`Span`](crate::Span)s are the answer's bytes.
        EndProfile = 4,
        /// Takes `bytes` of the session's memory and gives them back, or fails with both sizes.
        Reserve { bytes: u64 } = 5,
    }
}

wire_enum! {
    /// How a [`Query`] ends when it succeeds.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Answer {
        /// There is nothing more to say.
        Done = 0,
        /// The answer to [`Query::Counters`].
        Counters { counters: Counters } = 1,
        /// An import is done.
        Moved { route: Route } = 2,
    }
}

/// Where the answer to a [`Query`] goes. Dropping it unfinished means that the session is gone.
pub trait Reply: Send {
    /// Takes the next bytes of a read.
    fn data(&mut self, bytes: Bytes);

    /// Ends the query.
    fn finish(self: Box<Self>, answer: Result<Answer>);
}

/// Named counts. Names travel as text, so a backend or a later release can add its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters(Vec<(String, u64)>);

impl Counters {
    /// Bytes that all sessions hold on the device.
    #[doc(hidden)]
    pub const MEMORY_USED: &str = "memory_used";
    /// Bytes that the device lets its sessions hold.
    #[doc(hidden)]
    pub const MEMORY_LIMIT: &str = "memory_limit";
    /// Live tensors of this session.
    #[doc(hidden)]
    pub const TENSORS: &str = "tensors";
    /// Instructions that this session has run.
    #[doc(hidden)]
    pub const OPS: &str = "ops";
    /// Times that an update in place had to copy its tensor first, because the buffer was shared.
    pub const COPIES: &str = "copies";
    /// Ops that a CPU ran inside another op's kernel.
    pub const FUSED_OPS: &str = "fused_ops";

    /// Kernels that this session has launched on a GPU.
    pub const LAUNCHES: &str = "launches";
    /// Those of them that ran on tensor cores.
    pub const TENSOR_CORE_LAUNCHES: &str = "tensor_core_launches";
    /// Kernels that had to be compiled for it.
    pub const COMPILATIONS: &str = "compilations";

    /// Adds a count.
    pub fn push(&mut self, name: &str, value: u64) {
        self.0.push((name.to_owned(), value));
    }

    /// The count of that name, if it is kept.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| *value)
    }
}
