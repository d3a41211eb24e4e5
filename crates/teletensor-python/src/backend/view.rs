//! Buffers, and views of them. A view reaches PyTorch only when a kernel takes it.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use teletensor::backend::{MemoryBudget, Meta, Reservation};
use teletensor::{DType, Result};
use tensor_compute::SharedReservation;
use tensor_ir::Layout;

use super::Host;
use super::interpreter::Object;

/// A tensor of PyTorch that has every element of its storage once, and shares that with no other.
struct Buffer {
    tensor: Object,
    layout: Layout,
    dtype: DType,
    count: Count,
}

enum Count {
    Own(Reservation),
    Shared { _weight: Arc<SharedWeight>, _held: Arc<Reservation> },
}

/// A weight that any session of the device may read.
pub struct SharedWeight {
    tensor: Object,
    reservation: SharedReservation,
}

#[derive(Clone)]
pub struct View(Rc<Strided>);

pub struct Strided {
    tensor: OnceCell<Object>,
    buffer: Rc<Buffer>,
    pub layout: Layout,
    pub dtype: DType,
}

impl std::ops::Deref for View {
    type Target = Strided;

    #[inline]
    fn deref(&self) -> &Strided {
        &self.0
    }
}

impl View {
    #[inline]
    fn whole(tensor: Object, layout: Layout, dtype: DType, count: Count) -> Self {
        let buffer = Rc::new(Buffer { tensor, layout, dtype, count });
        Self(Rc::new(Strided { tensor: OnceCell::new(), buffer, layout, dtype }))
    }

    /// A kernel's new `tensor`, which may be in the wider type that it was computed in.
    pub fn of_result(
        host: &Host,
        mut tensor: Bound<'_, PyAny>,
        meta: &Meta,
        reservation: Reservation,
    ) -> PyResult<Self> {
        let py = tensor.py();
        let dtype = host.dtype(meta.dtype);
        if !tensor.getattr(intern!(py, "dtype"))?.is(dtype) {
            tensor = tensor.call_method1(intern!(py, "to"), (dtype,))?;
        }
        let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
        if !shape.iter().map(|it| it.extract::<usize>().ok()).eq(meta
            .shape
            .iter()
            .copied()
            .map(Some))
        {
            return Err(PyRuntimeError::new_err(format!("it gave {shape} in place of {meta}")));
        }
        let layout = if tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            Layout::packed(&meta.shape)
        } else {
            let strides: Vec<usize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
            Layout::of(0, meta.shape.iter().copied().zip(strides))
        };
        Ok(Self::whole(tensor.into(), layout, meta.dtype, Count::Own(reservation)))
    }

    #[inline]
    pub fn dims(&self) -> &[usize] {
        self.layout.dims()
    }

    #[inline]
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    pub fn meta(&self) -> Result<Meta> {
        Meta::new(self.dims(), self.dtype)
    }

    #[inline]
    pub fn with(&self, layout: Layout) -> Self {
        self.retyped(layout, self.dtype)
    }

    /// The elements of `dtype` that `layout` names in the buffer's bytes.
    #[inline]
    pub fn retyped(&self, layout: Layout, dtype: DType) -> Self {
        let buffer = self.buffer.clone();
        Self(Rc::new(Strided { tensor: OnceCell::new(), buffer, layout, dtype }))
    }

    /// With one element of each dimension that it is expanded along.
    pub fn unexpanded(&self) -> Self {
        let once = |(size, stride): (usize, usize)| match stride {
            0 => (size.min(1), 1),
            _ => (size, stride),
        };
        self.with(Layout::of(self.layout.offset, self.layout.axes().map(once)))
    }

    /// Whether it is all of its buffer, in row-major order.
    #[inline]
    pub fn is_packed(&self) -> bool {
        let Buffer { layout, dtype, .. } = &*self.buffer;
        self.numel() * self.dtype.size() == layout.numel() * dtype.size()
            && self.layout.is_contiguous()
    }

    /// Whether it is packed, and may be overwritten because nothing else can see it.
    #[inline]
    pub fn is_exclusive(&self) -> bool {
        Rc::strong_count(&self.0) == 1
            && Rc::strong_count(&self.buffer) == 1
            && matches!(self.buffer.count, Count::Own(_))
            && self.is_packed()
    }

    /// It as a `torch.Tensor`.
    #[inline]
    pub fn tensor<'py>(&self, py: Python<'py>, host: &Host) -> PyResult<Bound<'py, PyAny>> {
        let Buffer { tensor, layout, dtype, .. } = &*self.buffer;
        if let Some(made) = self.tensor.get() {
            return Ok(made.bind(py).clone());
        }
        let mut tensor = tensor.bind(py).clone();
        let as_strided = intern!(py, "as_strided");
        if self.dtype != *dtype {
            let flat = tensor.call_method1(as_strided, ((layout.numel(),), (1,)))?;
            tensor = flat.call_method1(intern!(py, "view"), (host.dtype(self.dtype),))?;
        } else if self.layout.offset == 0 && self.layout.axes().eq(layout.axes()) {
            return Ok(tensor);
        }
        // PyTorch picks a memory format by all strides, those of dimensions of one element too.
        let packed = self.layout.is_contiguous().then(|| Layout::packed(self.dims()));
        let strides = PyTuple::new(py, packed.as_ref().unwrap_or(&self.layout).strides())?;
        let arguments = (PyTuple::new(py, self.dims())?, strides, self.layout.offset);
        let made = tensor.call_method1(as_strided, arguments)?;
        self.tensor.get_or_init(|| made.clone().into());
        Ok(made)
    }

    /// Gives up the right to overwrite a new tensor, so that other sessions can have it too.
    pub fn share(&mut self) -> Option<Arc<SharedWeight>> {
        let buffer = Rc::get_mut(&mut Rc::get_mut(&mut self.0)?.buffer)?;
        let Count::Own(own) = &mut buffer.count else { return None };
        let (reservation, held) = own.split_off(u64::MAX).share();
        let tensor = Python::attach(|py| buffer.tensor.bind(py).clone().into());
        let weight = Arc::new(SharedWeight { tensor, reservation });
        buffer.count = Count::Shared { _weight: weight.clone(), _held: held };
        Some(weight)
    }

    pub fn adopt(weight: Arc<SharedWeight>, meta: &Meta, budget: &MemoryBudget) -> Result<Self> {
        let held = weight.reservation.hold(budget)?;
        let tensor = Python::attach(|py| weight.tensor.bind(py).clone().into());
        let count = Count::Shared { _weight: weight, _held: held };
        Ok(Self::whole(tensor, Layout::packed(&meta.shape), meta.dtype, count))
    }
}
