//! Links that carry frames of bytes, in order, between two programs; the addresses that they are
//! dialled by, and the credentials that are shown on them. It knows no tensors.
//!
//! A transport implements [`Connector`] and [`Listener`], which both yield a [`Link`]. Those that
//! use sockets have to be polled inside a tokio runtime, or on a page's event loop.

mod address;
#[cfg(any(feature = "iroh", all(feature = "websocket", not(target_family = "wasm"))))]
mod byte_stream;
#[cfg(feature = "credentials")]
mod credential;
mod dial_rule;
#[cfg(feature = "iroh")]
pub mod iroh;
mod link;
pub mod memory;
mod server_hint;
#[cfg(all(any(feature = "iroh", feature = "websocket"), not(target_family = "wasm")))]
mod tcp;
#[cfg(all(feature = "credentials", not(target_family = "wasm")))]
pub mod token_drop;
#[cfg(feature = "credentials")]
pub mod token_file;
#[cfg(feature = "websocket")]
pub mod websocket;

pub use address::{Address, Transport};
#[cfg(feature = "credentials")]
pub use credential::Credential;
pub use dial_rule::DialRule;
pub use link::{
    COPIED_PER_FRAME, Connector, FrameSink, FrameSource, Link, LinkError, LinkPath, Listener,
    Opening, Peer,
};
pub use server_hint::server_hint;
#[cfg(feature = "credentials")]
pub use token_file::TokenFile;
