//! What goes on a link: the handshake, the messages, flow control and resumption, with no I/O and no
//! clock. [`dial`] and [`Connection`] run those over a link, for a client and a server alike.
//!
//! `docs/protocol.md` describes it.

mod assembler;
mod codec;
mod connect_error;
mod connection;
pub mod dial;
mod exchange;
mod flow;
mod handshake;
mod history;
mod message;
mod pacing;
mod session_end;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod snapshots;
mod status;
mod token_info;

pub use assembler::Assembler;
use codec::encode;
pub use connect_error::ConnectError;
pub use connection::{Connection, Stop};
pub use exchange::{Exchange, no_such_transfer};
pub use flow::{ACK_BYTES, Flow, Frame};
pub use handshake::{
    BadHello, Command, HELLO_LIMIT, HandshakeReply, Hello, LABEL_LEN, Purpose, REPLY_LIMIT,
    Refusal, SessionKey, SessionLimits, Versions, WINDOW, WINDOWS,
};
pub use history::Delta;
pub use message::{Block, HEAD_LIMIT, Head, Message};
pub use pacing::LEAST_WINDOW;
pub use session_end::{goodbye, lost, violation};
pub use status::{DeviceStatus, ErrorStatus, ServerStatus, SessionStatus};
pub use token_info::TokenInfo;
