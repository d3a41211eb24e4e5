//! What goes on a link, with no I/O and no clock. `docs/protocol.md` describes it.

mod assembler;
mod flow;
mod handshake;
mod history;
mod message;
mod pacing;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod snapshots;

pub use assembler::Assembler;
use bytes::Bytes;
#[cfg(feature = "server")]
pub(crate) use flow::ACK_BYTES;
pub use flow::{Flow, Frame};
pub use handshake::{
    Command, HELLO_LIMIT, Hello, Purpose, Refusal, Terms, VERDICT_LIMIT, Verdict, Versions, WINDOW,
    WINDOWS,
};
pub use history::Delta;
pub use message::{Block, HEAD_LIMIT, Head, Message};
pub use pacing::LEAST_WINDOW;
use serde::Serialize;
use tensor_ir::{Error, ErrorKind};

/// The error of a session that is gone.
pub(crate) fn lost(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::SessionLost, format!("session lost: {cause}"))
}

/// The error for a peer that does not keep to the protocol. It ends the session.
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    lost(format_args!("the peer broke the protocol: {what}"))
}

/// Appends `value` to `start`.
fn encode(start: Vec<u8>, value: &impl Serialize) -> Bytes {
    // Postcard fails only on a full buffer or a sequence of unknown length, and these have neither.
    postcard::to_extend(value, start).unwrap_or_default().into()
}

/// The cause with which a client ends a session that it is done with.
pub(crate) fn goodbye() -> Error {
    Error::new(ErrorKind::SessionLost, "the client closed the session")
}
