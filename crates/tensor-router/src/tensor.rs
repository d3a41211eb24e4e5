//! A handle to a tensor that a runner holds.

use std::{fmt, sync::Arc};

use tensor_ir::{Meta, TensorId, TensorIr, TensorStatus};

use crate::RunnerClient;

/// An id, a shape, a dtype and a client, shared by reference count. Dropping the last handle
/// frees the tensor.
#[derive(Clone)]
pub struct RouterTensor(Arc<Handle>);

struct Handle {
    id: TensorId,
    meta: Meta,
    client: RunnerClient,
    /// An instruction has taken the tensor as `ReadWrite`, so there is nothing left to free.
    consumed: bool,
}

impl RouterTensor {
    #[inline]
    pub(crate) fn new(id: TensorId, meta: Meta, client: RunnerClient) -> Self {
        Self(Arc::new(Handle { id, meta, client, consumed: false }))
    }

    /// The tensor's shape and dtype.
    #[inline]
    pub fn meta(&self) -> &Meta {
        &self.0.meta
    }

    /// The session that holds it.
    #[inline]
    pub fn client(&self) -> &RunnerClient {
        &self.0.client
    }

    #[inline]
    pub(crate) fn id(&self) -> TensorId {
        self.0.id
    }

    /// Whether no other handle has the tensor. While this one is borrowed, none can come.
    #[inline]
    pub(crate) fn is_last(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some()
    }

    /// A use after which the tensor lives on.
    #[inline]
    pub(crate) fn to_ir(&self) -> TensorIr {
        TensorIr { id: self.0.id, status: TensorStatus::ReadOnly }
    }

    /// The use that gives this handle up: `ReadWrite` if it is the last one.
    ///
    /// The handle comes back too. Were it dropped before its instruction is queued, another
    /// thread's clone could become the last and free the tensor ahead of this reader.
    #[inline]
    pub(crate) fn into_ir(mut self) -> (TensorIr, Self) {
        let mut ir = self.to_ir();
        if let Some(last) = Arc::get_mut(&mut self.0) {
            last.consumed = true;
            ir.status = TensorStatus::ReadWrite;
        }
        (ir, self)
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        if !self.consumed {
            self.client.release(self.id);
        }
    }
}

impl fmt::Debug for RouterTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.0.meta, self.0.client)
    }
}
