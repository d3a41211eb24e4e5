//! Gives the public interface the library's one error type.

use tensor_core::{Error, ErrorKind};

/// `error` with its causes on one line. Unless a device failed, the fault is in a model's files.
pub fn public(error: anyhow::Error) -> Error {
    let cause = error.chain().find_map(|cause| cause.downcast_ref::<Error>());
    Error::new(cause.map_or(ErrorKind::Io, Error::kind), format_args!("{error:#}"))
}
