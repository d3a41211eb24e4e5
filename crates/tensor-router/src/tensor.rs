//! A handle to a tensor that a runner holds.

use std::{cell::RefCell, fmt, sync::Arc};

use tensor_ir::{Meta, TensorId, TensorIr, TensorStatus};

use crate::RunnerClient;

/// An id, a shape, a dtype and a client, shared by reference count. Dropping the last handle
/// frees the tensor.
#[derive(Clone)]
pub struct RouterTensor(Option<Arc<Handle>>);

struct Handle {
    id: TensorId,
    meta: Meta,
    /// None in a spare handle.
    client: Option<RunnerClient>,
    /// An instruction has taken the tensor as `ReadWrite`, so there is nothing left to free.
    consumed: bool,
}

/// The most handles that a thread keeps for its next tensors.
const SPARES: usize = 256;

thread_local! {
    /// With these, an op allocates nothing.
    static SPARE: RefCell<Vec<Arc<Handle>>> = const { RefCell::new(Vec::new()) };
}

impl RouterTensor {
    #[inline]
    pub(crate) fn new(id: TensorId, meta: Meta, client: RunnerClient) -> Self {
        let handle = Handle { id, meta, client: Some(client), consumed: false };
        let mut spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        match spare.as_mut().and_then(Arc::get_mut) {
            Some(room) => *room = handle,
            None => spare = Some(Arc::new(handle)),
        }
        Self(spare)
    }

    #[inline]
    fn handle(&self) -> &Handle {
        self.0.as_ref().expect("only the drop takes the handle")
    }

    /// The tensor's shape and dtype.
    #[inline]
    pub fn meta(&self) -> &Meta {
        &self.handle().meta
    }

    /// The session that holds it.
    #[inline]
    pub fn client(&self) -> &RunnerClient {
        self.handle().client.as_ref().expect("a tensor's handle is no spare")
    }

    #[inline]
    pub(crate) fn id(&self) -> TensorId {
        self.handle().id
    }

    /// Whether no other handle has the tensor. While this one is borrowed, none can come.
    #[inline]
    pub(crate) fn is_last(&mut self) -> bool {
        self.0.as_mut().and_then(Arc::get_mut).is_some()
    }

    /// A use after which the tensor lives on.
    #[inline]
    pub(crate) fn to_ir(&self) -> TensorIr {
        TensorIr { id: self.handle().id, status: TensorStatus::ReadOnly }
    }

    /// The use that gives this handle up: `ReadWrite` if it is the last one.
    ///
    /// The handle comes back too. Were it dropped before its instruction is queued, another
    /// thread's clone could become the last and free the tensor ahead of this reader.
    #[inline]
    pub(crate) fn into_ir(mut self) -> (TensorIr, Self) {
        let mut ir = self.to_ir();
        if let Some(last) = self.0.as_mut().and_then(Arc::get_mut) {
            last.consumed = true;
            ir.status = TensorStatus::ReadWrite;
        }
        (ir, self)
    }
}

impl Handle {
    #[inline]
    fn release(&mut self) {
        if let Some(client) = self.client.take().filter(|_| !self.consumed) {
            client.release(self.id);
        }
    }
}

impl Drop for RouterTensor {
    #[inline]
    fn drop(&mut self) {
        let Some(mut handle) = self.0.take().filter(|it| Arc::strong_count(it) == 1) else {
            return;
        };
        Arc::get_mut(&mut handle).into_iter().for_each(Handle::release);
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < SPARES {
                spare.push(handle);
            }
        });
    }
}

/// For two last handles that are dropped at once, of which neither sees that it is the last.
impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for RouterTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.meta(), self.client())
    }
}
