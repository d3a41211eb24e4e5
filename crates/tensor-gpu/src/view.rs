//! A view of a tensor's storage, which is several buffers if it is too large for one.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;

use cubecl::server::Handle;
use smallvec::{SmallVec, smallvec};
use tensor_compute::{MemoryBudget, Reservation, SharedReservation};
use tensor_ir::{DType, Error, ErrorKind, Layout, Meta, Result};

use crate::pool::Pool;

/// Elements that are packed as on the wire, and cut into parts between rows. Views may take its
/// bytes as different dtypes.
pub struct Storage {
    pub parts: SmallVec<[Handle; 1]>,
    /// The bytes of each part but the last.
    pub part_bytes: usize,
    pub bytes: usize,
    /// Where its buffers return to, and what counts them; until it is shared.
    pub owner: Cell<Option<(Rc<Pool>, Reservation)>>,
    /// Set if cubecl has marked it with a failure, which would pass to the next tensor in its buffers.
    pub is_spoilt: Cell<bool>,
    /// Set if other sessions may read these buffers, with what counts them for this one.
    pub shared: OnceCell<(Arc<SharedStorage>, Option<Arc<Reservation>>)>,
}

/// A weight's buffers, which no session may change.
pub struct SharedStorage {
    parts: SmallVec<[Handle; 1]>,
    counted: Option<SharedReservation>,
    part_bytes: usize,
}

impl Storage {
    pub fn share(&self) -> Arc<SharedStorage> {
        let share = || {
            let (counted, held) = self.owner.take().map(|(_, counted)| counted.share()).unzip();
            let parts = self.parts.clone();
            (Arc::new(SharedStorage { parts, counted, part_bytes: self.part_bytes }), held)
        };
        self.shared.get_or_init(share).0.clone()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Some((pool, _counted)) = self.owner.take().filter(|_| !self.is_spoilt.get()) {
            self.parts.drain(..).for_each(|part| pool.put(part));
        }
    }
}

impl SharedStorage {
    /// A view for the session that has `budget`, if that has room for it.
    pub fn view(self: Arc<Self>, meta: &Meta, budget: &MemoryBudget) -> Result<View> {
        let held = self.counted.as_ref().map(|counted| counted.hold(budget)).transpose()?;
        let storage = Storage {
            parts: self.parts.clone(),
            part_bytes: self.part_bytes,
            bytes: meta.bytes() as usize,
            owner: Cell::new(None),
            is_spoilt: Cell::new(false),
            shared: (self, held).into(),
        };
        Ok(View {
            storage: Rc::new(storage),
            layout: Layout::packed(&meta.shape),
            dtype: meta.dtype,
        })
    }
}

#[derive(Clone)]
pub struct View {
    pub storage: Rc<Storage>,
    pub layout: Layout,
    pub dtype: DType,
}

pub fn too_large(what: impl std::fmt::Display) -> Error {
    let message = format!(
        "{what} is past this adapter's buffer limit; such a tensor can only be uploaded, read, looked up by rows, or be the weight of a matmul"
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// How far the last element lies behind the first.
fn reach(layout: &Layout) -> usize {
    layout.axes().map(|(size, stride)| size.saturating_sub(1) * stride).sum()
}

impl View {
    pub fn dims(&self) -> &[usize] {
        self.layout.dims()
    }

    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    /// Another view of the same storage.
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }

    /// The same bytes as `dtype`, whose size is the same.
    pub fn retyped(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// The same elements as integers, which a kernel moves with no bit changed. A float that it
    /// loads and stores may lose a NaN's payload, or be flushed to zero.
    pub fn bits(&self) -> Self {
        self.retyped(match self.dtype.size() {
            1 => DType::U8,
            2 => DType::I16,
            4 => DType::U32,
            _ => DType::I64,
        })
    }

    pub fn expand(&self, dims: &[usize]) -> Self {
        self.with(self.layout.expand(dims))
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        self.with(self.layout.slice(dim, start, len, 1))
    }

    pub fn permute(&self, order: impl IntoIterator<Item = usize>) -> Self {
        self.with(self.layout.permute(order))
    }

    /// The view with its last two dimensions swapped.
    pub fn transposed(&self) -> Self {
        self.rows_along(self.dims().len() - 2)
    }

    /// The same elements in the same order, in as few dimensions as they can have.
    pub fn merged(&self) -> Self {
        self.with(self.layout.merged())
    }

    /// The view in which `dim` is the last dimension.
    pub fn rows_along(&self, dim: usize) -> Self {
        self.with(self.layout.move_dim(dim, self.dims().len() - 1))
    }

    /// The inverse of [`rows_along`](Self::rows_along).
    pub fn rows_back_to(&self, dim: usize) -> Self {
        self.with(self.layout.move_dim(self.dims().len() - 1, dim))
    }

    /// Whether this is row-major, and all that its storage holds.
    pub fn is_packed(&self) -> bool {
        self.numel() * self.dtype.size() == self.storage.bytes && self.layout.is_contiguous()
    }

    /// Whether it is packed, and no other view would see it change.
    pub fn is_exclusive(&self) -> bool {
        Rc::strong_count(&self.storage) == 1
            && self.storage.shared.get().is_none()
            && self.is_packed()
    }

    /// The elements of each buffer but the last.
    fn part_len(&self) -> usize {
        self.storage.part_bytes / self.dtype.size()
    }

    /// The one buffer that holds the view, and the first element's place in it.
    pub fn place(&self) -> Result<(&Handle, usize)> {
        let parts = &self.storage.parts;
        let part_len = self.part_len();
        let offset = self.layout.offset;
        match &parts[..] {
            _ if self.numel() == 0 => Ok((&parts[0], 0)),
            [only] => Ok((only, offset)),
            _ if offset % part_len + reach(&self.layout) < part_len => {
                Ok((&parts[offset / part_len], offset % part_len))
            }
            _ => Err(too_large(format_args!("a tensor of {} bytes", self.storage.bytes))),
        }
    }

    /// The view cut along `dim` into pieces that each lie in one buffer, with where each starts.
    pub fn pieces(&self, dim: usize) -> Result<SmallVec<[(usize, Self); 1]>> {
        let Err(whole) = self.place() else { return Ok(smallvec![(0, self.clone())]) };
        let size = self.dims()[dim];
        let stride = self.layout.strides()[dim];
        let part_len = self.part_len();
        let (mut pieces, mut start) = (SmallVec::new(), 0);
        while start < size {
            let first = self.layout.slice(dim, start, 1, 1);
            let room = (part_len - first.offset % part_len).checked_sub(reach(&first) + 1);
            let more =
                room.and_then(|room| room.checked_div(stride)).ok_or_else(|| whole.clone())?;
            let len = (more + 1).min(size - start);
            pieces.push((start, self.narrow(dim, start, len)));
            start += len;
        }
        Ok(pieces)
    }

    /// Whether the elements along `dim` are aligned vectors of four.
    pub fn has_quads_along(&self, dim: usize) -> bool {
        let aligned = |(at, (size, stride)): (usize, (usize, usize))| {
            if at == dim { stride == 1 && size % 4 == 0 } else { size == 1 || stride % 4 == 0 }
        };
        self.dtype.size() <= 4
            && self.place().is_ok_and(|(_, offset)| offset % 4 == 0)
            && self.layout.axes().enumerate().all(aligned)
    }
}
