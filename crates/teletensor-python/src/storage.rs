//! The bytes that tensors alias.
//!
//! A storage is one value on its device, whose elements in row-major order are the storage's. The
//! value keeps the shape and dtype that it was last written in, so that most ops take it as it is.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use teletensor::{DType, Error, ErrorKind, Result, Scalar, Tensor};

use crate::dlpack::OFFSET_BITS;
use crate::error::{Failure, Outcome};
use crate::session::Session;

pub type Deferred = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

#[derive(Clone, Default)]
pub enum Content {
    /// Zeros, which take no memory until they are used.
    #[default]
    Unwritten,
    Value(Tensor),
    /// Computed if it is ever used, such as the statistics that a norm must return.
    Deferred(Deferred),
    /// One element that this process knows, so that reading it costs nothing.
    Known(Scalar, DType),
}

pub struct Storage {
    pub session: Arc<Session>,
    /// No two storages ever have the same.
    pub id: u64,
    /// Where it holds a norm's statistics, the `eps` that the backward op needs.
    pub norm_eps: OnceLock<f64>,
    nbytes: AtomicU64,
    content: Mutex<Content>,
}

impl Storage {
    #[inline]
    pub fn new(session: &Arc<Session>, nbytes: usize) -> Outcome<Arc<Self>> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        reserve(session, nbytes as u64, nbytes as u64)?;
        Ok(Arc::new(Self {
            session: session.clone(),
            id: IDS.fetch_add(1, Relaxed),
            norm_eps: OnceLock::new(),
            nbytes: AtomicU64::new(nbytes as u64),
            content: Mutex::default(),
        }))
    }

    #[inline]
    pub fn nbytes(&self) -> usize {
        self.nbytes.load(Relaxed) as usize
    }

    #[inline]
    pub fn set(&self, content: Content) {
        let old = std::mem::replace(&mut *self.content.lock(), content);
        drop(old);
    }

    /// The content, for a copy of the whole. Both then share it until one is written.
    pub fn share(&self) -> Result<Content> {
        let mut content = self.content.lock();
        if let Content::Deferred(compute) = &*content {
            *content = Content::Value(compute()?);
        }
        Ok(content.clone())
    }

    pub fn is_deferred(&self, to: &Deferred) -> bool {
        matches!(&*self.content.lock(), Content::Deferred(own) if Arc::ptr_eq(own, to))
    }

    /// Whether each of its bytes is known to be 0 or 1.
    pub fn is_bool(&self) -> bool {
        match &*self.content.lock() {
            Content::Unwritten => true,
            Content::Value(value) => value.dtype() == DType::Bool,
            Content::Known(_, dtype) => *dtype == DType::Bool,
            Content::Deferred(_) => false,
        }
    }

    pub fn known(&self, dtype: DType) -> Option<Scalar> {
        match *self.content.lock() {
            Content::Known(value, own) if own == dtype => Some(value),
            _ => None,
        }
    }

    /// Remembers the only element, if the content is still the value that it was read from.
    pub fn learn(&self, read: &Tensor, element: Scalar) {
        let mut content = self.content.lock();
        // A tensor's shape lies in its handle, so clones of one tensor have it at one address.
        if matches!(&*content, Content::Value(own) if std::ptr::eq(own.shape(), read.shape())) {
            *content = Content::Known(element, read.dtype());
        }
    }

    /// The value as `dtype`, in any shape. It may be a few bytes longer than the storage.
    #[inline]
    pub fn value(&self, dtype: DType) -> Result<Tensor> {
        let mut content = self.content.lock();
        if let Content::Value(value) = &*content
            && value.dtype() == dtype
        {
            return Ok(value.clone());
        }
        if let Content::Deferred(compute) = &*content {
            *content = Content::Value(compute()?);
        }
        let value = self.compute(&content, dtype)?;
        // Saving reads a storage as bytes once, and a `bool` would lose the bytes' other bits.
        let is_kept = match &*content {
            Content::Unwritten => true,
            Content::Known(..) => false,
            Content::Deferred(_) | Content::Value(_) => !matches!(dtype, DType::U8 | DType::Bool),
        };
        if is_kept {
            *content = Content::Value(value.clone());
        }
        Ok(value)
    }

    /// Changes the value in place, as one dimension of `dtype`.
    pub fn update(
        &self,
        dtype: DType,
        write: impl FnOnce(&mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut content = self.content.lock();
        let value = self.compute(&content, dtype)?;
        let mut flat = value.reshape([value.numel()])?;
        // With no other handle left, the device writes into the same buffer.
        drop(value);
        *content = Content::Unwritten;
        let written = write(&mut flat);
        *content = Content::Value(flat);
        written
    }

    pub fn grow(&self, nbytes: usize) -> Outcome<()> {
        let old = self.nbytes();
        if nbytes <= old {
            return Ok(());
        }
        let mut content = self.content.lock();
        let mut grown = Content::Unwritten;
        if !matches!(*content, Content::Unwritten) {
            let bytes = self.compute(&content, DType::U8)?.reshape(-1)?;
            grown = Content::Value(bytes.pad(&[(0, nbytes.saturating_sub(bytes.numel()))], 0)?);
        }
        reserve(&self.session, nbytes as u64, (nbytes - old) as u64)?;
        self.nbytes.store(nbytes as u64, Relaxed);
        *content = grown;
        Ok(())
    }

    fn compute(&self, content: &Content, dtype: DType) -> Result<Tensor> {
        let device = &self.session.device;
        let value = match content {
            Content::Unwritten => {
                Tensor::zeros([self.nbytes().div_ceil(dtype.size())], dtype, device)
            }
            Content::Value(value) => Ok(value.clone()),
            Content::Deferred(compute) => compute(),
            Content::Known(value, own) => Tensor::full([], *value, *own, device),
        }?;
        if value.dtype() == dtype { Ok(value) } else { same_bytes_as(&value, dtype) }
    }
}

fn same_bytes_as(value: &Tensor, dtype: DType) -> Result<Tensor> {
    let as_number = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let mut flat = value.reshape([value.numel()])?.to_dtype(as_number(value.dtype()))?;
    let nbytes = flat.numel() * flat.dtype().size();
    let missing = nbytes.next_multiple_of(dtype.size()) - nbytes;
    if missing > 0 {
        flat = flat.pad(&[(0, missing / flat.dtype().size())], 0)?;
    }
    flat.bitcast(as_number(dtype))?.to_dtype(dtype)
}

/// Counts `added` bytes of a storage of `nbytes`.
#[inline]
fn reserve(session: &Session, nbytes: u64, added: u64) -> Outcome<()> {
    let limit = session.limit.min((1 << OFFSET_BITS) - 1);
    if nbytes > limit {
        let message = format!(
            "out of memory: a tensor of {nbytes} bytes does not fit the {limit} of {}",
            session.device
        );
        return Err(Failure::Failed(Error::new(ErrorKind::OutOfMemory, message)));
    }
    let total = session.allocated.fetch_add(added, Relaxed) + added;
    if total > session.peak.load(Relaxed) {
        session.peak.store(total, Relaxed);
    }
    Ok(())
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.session.allocated.fetch_sub(*self.nbytes.get_mut(), Relaxed);
    }
}
