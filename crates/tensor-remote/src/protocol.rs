//! What goes on a link, with no I/O and no clock. `docs/protocol.md` describes it.

mod flow;
mod handshake;
mod message;

use bytes::Bytes;
pub use flow::{Flow, WINDOW};
pub use handshake::{HELLO_LIMIT, Hello, Purpose, Refusal, VERDICT_LIMIT, Verdict, Versions};
pub use message::{Frame, HEAD_LIMIT, Head, Message};
use serde::Serialize;
use tensor_ir::{Error, ErrorKind};

/// The error for a peer that does not keep to the protocol. It ends the link.
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::SessionLost, format!("session lost: the peer broke the protocol: {what}"))
}

/// Appends `value` to `start`.
fn encode(start: Vec<u8>, value: &impl Serialize) -> Bytes {
    // Postcard fails only on a full buffer or a sequence of unknown length, and these have neither.
    postcard::to_extend(value, start).unwrap_or_default().into()
}
