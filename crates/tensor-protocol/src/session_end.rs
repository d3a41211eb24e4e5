//! The causes with which a session ends.

use tensor_ir::{Error, ErrorKind};

/// The error of a session that is gone.
pub fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::SessionLost, format!("session lost: {cause}"))
}

/// The error for a peer that does not keep to the protocol. It ends the session.
pub fn violation(what: impl std::fmt::Display) -> Error {
    lost(format_args!("the peer broke the protocol: {what}"))
}

/// The cause with which a client ends a session that it is done with.
pub fn goodbye() -> Error {
    Error::new(ErrorKind::SessionLost, "the client closed the session")
}
