//! Links over Iroh: QUIC to a public key, straight or through a relay. A link is one connection
//! with one stream.

mod congestion;
mod endpoint;
#[cfg(not(target_family = "wasm"))]
mod forwarder;
mod framing;
mod host;
#[cfg(not(target_family = "wasm"))]
mod identity;
#[cfg(not(target_family = "wasm"))]
mod listener;
#[cfg(not(target_family = "wasm"))]
mod relay_check;
mod relays;
mod shared_endpoint;

pub use ::iroh::{Endpoint, EndpointAddr, EndpointId, RelayUrl, SecretKey};
pub use endpoint::{Sockets, bind};
pub use host::{InvalidTicket, IrohHost};
#[cfg(not(target_family = "wasm"))]
pub use identity::IrohIdentity;
#[cfg(not(target_family = "wasm"))]
pub use listener::IrohProtocol;
#[cfg(not(target_family = "wasm"))]
pub use relay_check::relay_obstacle;
pub use relays::{InvalidRelays, IrohRelays};

/// The protocol name under which a server takes links on an Iroh router.
pub const IROH_ALPN: &[u8] = b"teletensor";

/// An error with its causes, which Iroh's own messages leave out.
fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<_> = std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect();
    causes.dedup();
    causes.join(": ")
}
