//! Lets PyTorch ask its Python device guard for the device's type while an exception is pending.
//!
//! It does so as it unwinds from a backward hook that has raised, in a destructor, where a second
//! exception would abort the process.

use pyo3::prelude::*;

#[pyclass(frozen, module = "teletensor._native")]
pub struct GuardType(Py<PyAny>);

#[pymethods]
impl GuardType {
    #[new]
    fn new(device_type: Py<PyAny>) -> Self {
        Self(device_type)
    }

    fn __get__(&self, py: Python<'_>, _guard: Py<PyAny>, _class: Py<PyAny>) -> BoundGuardType {
        BoundGuardType { device_type: self.0.clone_ref(py), pending: PyErr::take(py) }
    }
}

/// The method for one call. It keeps the exception until PyTorch lets go of it.
#[pyclass(module = "teletensor._native")]
struct BoundGuardType {
    device_type: Py<PyAny>,
    pending: Option<PyErr>,
}

#[pymethods]
impl BoundGuardType {
    fn __call__(&self, py: Python<'_>) -> Py<PyAny> {
        self.device_type.clone_ref(py)
    }
}

impl Drop for BoundGuardType {
    fn drop(&mut self) {
        if let Some(error) = self.pending.take() {
            Python::attach(|py| error.restore(py));
        }
    }
}
