//! Links over WebSocket: one binary message for each frame.

#[cfg(target_family = "wasm")]
mod browser;
#[cfg(not(target_family = "wasm"))]
mod framing;
#[cfg(not(target_family = "wasm"))]
mod origins;
#[cfg(not(target_family = "wasm"))]
mod socket;
#[cfg(not(target_family = "wasm"))]
mod tls;
#[cfg(not(target_family = "wasm"))]
mod upgrade;
mod url;

pub use url::WebSocketUrl;
#[cfg(not(target_family = "wasm"))]
pub use {
    origins::Origins,
    socket::{WebSocketListener, frames_of},
    tls::Certificate,
};
