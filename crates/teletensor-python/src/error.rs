//! Why a kernel gave no result, and our errors as Python's.

use pyo3::exceptions::{
    PyConnectionError, PyIndexError, PyMemoryError, PyOSError, PyRuntimeError, PyTimeoutError,
    PyTypeError,
};
use pyo3::prelude::*;
use teletensor::{Error, ErrorKind};

use crate::torch::Torch;

/// Why a kernel gave no result.
#[derive(Debug)]
pub enum Failure {
    /// It has changed nothing, and PyTorch's own kernel is to compute the result or name the fault.
    Declined(Option<Error>),
    /// No other kernel would do better.
    Failed(Error),
}

pub type Outcome<T> = Result<T, Failure>;

pub const DECLINED: Failure = Failure::Declined(None);

/// Declines unless `condition` holds.
#[inline]
pub fn require(condition: bool) -> Outcome<()> {
    if condition { Ok(()) } else { Err(DECLINED) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidUse | ErrorKind::Unsupported => Self::Declined(Some(error)),
            _ => Self::Failed(error),
        }
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Declined(Some(error)) | Failure::Failed(error) => exception(error),
            Failure::Declined(None) => {
                PyTypeError::new_err("the device takes no tensor of this kind here")
            }
        }
    }
}

/// The exception of the fitting kind.
pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::OutOfMemory => Python::attach(|py| match Torch::get() {
            Ok(torch) => PyErr::from_type(torch.out_of_memory.bind(py).clone(), message),
            Err(_) => PyMemoryError::new_err(message),
        }),
        ErrorKind::InvalidUse if message.contains("out of range") => PyIndexError::new_err(message),
        ErrorKind::TimedOut => PyTimeoutError::new_err(message),
        ErrorKind::SessionLost | ErrorKind::EndedByOperator | ErrorKind::Connect => {
            PyConnectionError::new_err(message)
        }
        ErrorKind::Io => PyOSError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}
