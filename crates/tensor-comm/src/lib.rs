//! Links that carry frames of bytes, in order, between two programs. It knows no tensors.
//!
//! A transport implements [`Connector`] and [`Listener`], which both yield a [`Link`]. Those that
//! use sockets have to be polled inside a tokio runtime, or on a page's event loop.

#[cfg(any(feature = "iroh", all(feature = "websocket", not(target_family = "wasm"))))]
mod byte_stream;
mod dial_rule;
#[cfg(feature = "iroh")]
pub mod iroh;
mod link;
pub mod memory;
#[cfg(all(any(feature = "iroh", feature = "websocket"), not(target_family = "wasm")))]
mod tcp;
#[cfg(feature = "websocket")]
pub mod websocket;

pub use dial_rule::DialRule;
pub use link::{
    Connector, FrameSink, FrameSource, Link, LinkError, LinkPath, Listener, Opening, Peer,
};
