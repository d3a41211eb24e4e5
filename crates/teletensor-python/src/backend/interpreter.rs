//! Calls into Python from a session's thread.
//!
//! The GIL is held for one call at a time. It is never held while memory is reserved, since that
//! may wait for another session, which needs the GIL to free its tensors.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use pyo3::exceptions::{PyMemoryError, PyNotImplementedError};
use pyo3::ffi;
use pyo3::prelude::*;
use teletensor::{Error, ErrorKind, Result};

/// Runs `work` with the GIL. An exception is dropped before that ends, with the tensors that its
/// traceback holds.
#[inline]
pub fn python<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| work(py).map_err(|exception| failure(py, &exception)))
}

pub fn first_line(py: Python<'_>, exception: &PyErr) -> String {
    exception.value(py).to_string().lines().next().unwrap_or_default().to_owned()
}

#[cold]
fn failure(py: Python<'_>, exception: &PyErr) -> Error {
    let line = first_line(py, exception);
    // Only CUDA's allocator has an exception of its own. Its text lists the GPU's processes.
    let is_short = ["out of memory", "can't allocate memory"].iter().any(|it| line.contains(it));
    if is_short || exception.is_instance_of::<PyMemoryError>(py) {
        let message = "out of memory: PyTorch found no room, though the limit has some; \
                       another program may hold the device's memory";
        Error::new(ErrorKind::OutOfMemory, message)
    } else if exception.is_instance_of::<PyNotImplementedError>(py) {
        Error::new(ErrorKind::Unsupported, format!("PyTorch lacks it on this device: {line}"))
    } else {
        Error::new(ErrorKind::Internal, format!("PyTorch failed: {line}"))
    }
}

/// An object that is released as it is dropped. A bare `Py` would wait for the next call, and its
/// memory would outlast the reservation.
pub struct Object(ManuallyDrop<Py<PyAny>>);

impl From<Bound<'_, PyAny>> for Object {
    #[inline]
    fn from(object: Bound<'_, PyAny>) -> Self {
        Self(ManuallyDrop::new(object.unbind()))
    }
}

impl Deref for Object {
    type Target = Py<PyAny>;

    #[inline]
    fn deref(&self) -> &Py<PyAny> {
        &self.0
    }
}

impl Drop for Object {
    #[inline]
    #[allow(unsafe_code, reason = "the field has to be dropped with the GIL")]
    fn drop(&mut self) {
        // SAFETY: the field is never used again.
        Python::attach(|_| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

/// Keeps this thread known to Python, which would otherwise set it up anew for each call.
pub struct ThreadState(ffi::PyGILState_STATE, *mut ffi::PyThreadState);

#[allow(unsafe_code, reason = "PyO3 has no call for this")]
impl ThreadState {
    pub fn new() -> Self {
        // SAFETY: the interpreter is running, and the GIL is given back at once.
        unsafe { Self(ffi::PyGILState_Ensure(), ffi::PyEval_SaveThread()) }
    }
}

#[allow(unsafe_code, reason = "PyO3 has no call for this")]
impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: this undoes `new` on the same thread, as the type is not `Send`. A session's
        // context is dropped outside any call into Python.
        unsafe {
            ffi::PyEval_RestoreThread(self.1);
            ffi::PyGILState_Release(self.0);
        }
    }
}
