//! A tensor of PyTorch: sizes, strides and an offset in a storage.
//!
//! The device's own view of it lasts for one op, so that no write has to copy the storage.

use std::cmp::Reverse;
use std::sync::Arc;

use teletensor::{DType, Device, Error, Result, Scalar, Tensor};
use tensor_ir::{Dims, Layout, Shape};

use crate::error::{DECLINED, Failure, Outcome, require};
use crate::session::Session;
use crate::storage::{Content, Storage};

#[derive(Clone)]
pub struct View {
    pub storage: Arc<Storage>,
    pub dtype: DType,
    pub layout: Layout,
}

/// Gapless strides for `dims`, which lie in memory in `order`, the outermost first.
pub fn dense(dims: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Layout {
    let mut strides = Dims::from_elem(0, dims.len());
    let mut stride = 1usize;
    for dim in order.rev() {
        strides[dim] = stride;
        stride = stride.saturating_mul(dims[dim].max(1));
    }
    Layout::of(0, dims.iter().copied().zip(strides))
}

#[inline]
pub fn row_major(dims: &[usize]) -> Layout {
    dense(dims, 0..dims.len())
}

/// How many elements of its storage a layout needs.
pub fn extent(layout: &Layout) -> Option<usize> {
    if layout.dims().contains(&0) {
        return Some(0);
    }
    let reach = |end: usize, (size, stride): (usize, usize)| {
        end.checked_add((size - 1).checked_mul(stride)?)
    };
    layout.axes().try_fold(layout.offset.checked_add(1)?, reach)
}

impl View {
    #[inline]
    pub fn empty(session: &Arc<Session>, dtype: DType, layout: Layout) -> Outcome<Self> {
        let nbytes = extent(&layout).and_then(|len| len.checked_mul(dtype.size()));
        let storage = Storage::new(session, nbytes.unwrap_or(usize::MAX))?;
        Ok(Self { storage, dtype, layout })
    }

    /// A new tensor of a gapless `layout`, whose storage is `value` in row-major order.
    #[inline]
    pub fn holding(session: &Arc<Session>, value: Tensor, layout: Layout) -> Outcome<Self> {
        let view = Self::empty(session, value.dtype(), layout)?;
        view.storage.set(Content::Value(value));
        Ok(view)
    }

    /// A new contiguous tensor on the same device.
    #[inline]
    pub fn result(&self, value: Tensor) -> Outcome<Self> {
        let layout = row_major(value.shape());
        Self::holding(self.session(), value, layout)
    }

    /// As [`result`](Self::result), with a value that is computed only if it is used.
    pub fn deferred(
        &self,
        dims: &[usize],
        dtype: DType,
        compute: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
    ) -> Outcome<Self> {
        let view = Self::empty(self.session(), dtype, row_major(dims))?;
        view.storage.set(Content::Deferred(Arc::new(move || compute()?.to_dtype(dtype))));
        Ok(view)
    }

    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.storage.session
    }

    #[inline]
    pub fn device(&self) -> &Device {
        &self.session().device
    }

    #[inline]
    pub fn dims(&self) -> &[usize] {
        self.layout.dims()
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.dims().len()
    }

    #[inline]
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    /// The dimensions from the largest stride to the smallest.
    pub fn memory_order(&self) -> Dims {
        let mut order: Dims = (0..self.rank()).collect();
        if !self.layout.is_contiguous() {
            order.sort_by_key(|dim| Reverse(self.layout.strides()[*dim]));
        }
        order
    }

    /// Whether it has neither gaps nor overlaps.
    pub fn is_dense(&self) -> bool {
        self.layout.is_contiguous() || self.layout.permute(self.memory_order()).is_contiguous()
    }

    /// Whether it has each element of its storage once.
    pub fn is_whole(&self) -> bool {
        self.layout.offset == 0
            && self.numel() * self.dtype.size() == self.storage.nbytes()
            && self.is_dense()
    }

    pub fn known(&self) -> Option<Scalar> {
        self.storage.known(self.dtype).filter(|_| self.numel() == 1)
    }

    #[inline]
    pub fn tensor(&self) -> Result<Tensor> {
        self.tensor_at(&self.layout)
    }

    /// Its elements in another shape, as one view where strides allow.
    pub fn reshaped(&self, dims: &[usize]) -> Result<Tensor> {
        let fits = self.numel() > 0 && Shape::new(dims)?.numel() == self.numel();
        match fits.then(|| self.layout.reshape(dims)).flatten() {
            Some(layout) => self.tensor_at(&layout),
            None => self.tensor()?.reshape(dims),
        }
    }

    /// The elements that `layout` names in its storage.
    #[inline]
    pub fn tensor_at(&self, layout: &Layout) -> Result<Tensor> {
        let numel = layout.numel();
        if numel == 0 {
            return Tensor::zeros(layout.dims(), self.dtype, self.device());
        }
        let value = self.storage.value(self.dtype)?;
        if layout.offset == 0 && numel == value.numel() && layout.is_contiguous() {
            let is_same = value.shape() == layout.dims();
            return if is_same { Ok(value) } else { value.reshape(layout.dims()) };
        }
        value.as_strided(layout.dims(), layout.strides(), layout.offset)
    }

    /// Sets every element to `value`, which its dtype holds.
    pub fn fill(&self, value: Scalar) -> Outcome<()> {
        if let Some(exact) = remembered(value, self.dtype)
            && self.numel() == 1
            && self.is_whole()
        {
            self.storage.set(Content::Known(exact, self.dtype));
            return Ok(());
        }
        let once =
            |(size, stride): (usize, usize)| (if stride == 0 { size.min(1) } else { size }, stride);
        let layout = Layout::of(self.layout.offset, self.layout.axes().map(once));
        let target = Self { layout, ..self.clone() };
        let layout = layout.permute(target.memory_order());
        target.write_at(&layout, Tensor::full(layout.dims(), value, self.dtype, self.device())?)
    }

    /// Sets its elements to those of `value`, which has its shape and dtype, and is no view.
    pub fn write(&self, value: Tensor) -> Outcome<()> {
        if self.layout.is_contiguous() || !self.is_whole() {
            return self.write_at(&self.layout, value);
        }
        let order = self.memory_order();
        let packed = value.permute(&order[..])?.contiguous()?;
        self.write_at(&self.layout.permute(order), packed)
    }

    /// PyTorch's `copy_`.
    pub fn copy_from(&self, source: &Self) -> Outcome<()> {
        require(*Shape::new(source.dims())?.broadcast(self.dims())? == *self.dims())?;
        if self.numel() == 0 {
            return Ok(());
        }
        if !Arc::ptr_eq(self.session(), source.session()) {
            let order = source.memory_order();
            let moved = source.tensor_at(&source.layout.permute(order.iter().copied()))?;
            let layout = dense(source.dims(), order.into_iter());
            let moved = Self::holding(self.session(), moved.to_device(self.device())?, layout)?;
            return self.copy_from(&moved);
        }
        let order = self.memory_order();
        let target = self.layout.permute(order.iter().copied());
        let layout = source.layout.expand(self.dims()).permute(order);
        let is_whole = self.is_whole();
        if is_whole && source.dtype == self.dtype && layout.is_contiguous() && source.is_whole() {
            self.storage.set(source.storage.share()?);
            return Ok(());
        }
        let value = source.tensor_at(&layout)?;
        // A view would keep its whole storage alive, or make a write to that one copy it.
        let is_packed = is_whole || Arc::ptr_eq(&self.storage, &source.storage);
        let value = match value.dtype() == self.dtype {
            true if is_packed => value.contiguous()?,
            _ => value.to_dtype(self.dtype)?,
        };
        self.write_at(&target, value)
    }

    fn write_at(&self, layout: &Layout, value: Tensor) -> Outcome<()> {
        require(value.shape() == layout.dims() && value.dtype() == self.dtype)?;
        if value.numel() == 0 {
            return Ok(());
        }
        let nbytes = value.numel() * self.dtype.size();
        if layout.offset == 0 && nbytes == self.storage.nbytes() && layout.is_contiguous() {
            self.storage.set(Content::Value(value));
            return Ok(());
        }
        if layout.axes().any(|(size, stride)| size > 1 && stride == 0) {
            return Err(Failure::Failed(Error::invalid(
                "unsupported operation: more than one element of the written-to tensor refers to a \
                 single memory location. Please clone() the tensor first",
            )));
        }
        let len = extent(layout).ok_or(DECLINED)?;
        let (strides, offset) = (layout.strides(), layout.offset);
        // As `bool`, the rest of a storage of another dtype would be left with only ones and zeros.
        let is_foreign = self.dtype == DType::Bool && !self.storage.is_bool();
        let value = if is_foreign { value.to_dtype(DType::U8)? } else { value };
        Ok(self.storage.update(value.dtype(), |flat| {
            // Strides that interleave need an index for each element.
            flat.as_strided_assign_(strides, offset, &value).or_else(|_| {
                let places = Tensor::arange(0, len, 1, DType::I64, self.device())?;
                let places = places.as_strided(layout.dims(), strides, offset)?.reshape(-1)?;
                flat.scatter_(0, &places, &value.reshape(-1)?)
            })
        })?)
    }
}

/// `value` as an element of `dtype`, for the dtypes whose single elements a storage remembers.
pub fn remembered(value: Scalar, dtype: DType) -> Option<Scalar> {
    match dtype {
        DType::F64 => Some(value.to_f64().into()),
        DType::F32 => Some((value.to_f64() as f32).into()),
        DType::F16 | DType::BF16 => None,
        _ => value.fits(dtype).then(|| value.to_i64().into()),
    }
}
