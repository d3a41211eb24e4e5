//! The server's end of a session: a [`RemoteServer`] hosts devices, and decides who gets in and what
//! each may take.

mod accept;
mod admin;
mod advertise;
mod authorize;
mod builder;
mod certificate;
mod entry;
mod errors;
mod evictable;
mod exports;
mod http;
mod https;
mod import;
#[cfg(feature = "iroh")]
mod iroh_transport;
mod limits;
mod links;
mod owner;
mod peers;
mod pending_connections;
mod queues;
mod registry;
mod reply;
mod running;
mod session;
mod signal;
mod tokens;
mod weights;

pub use advertise::is_beyond_loopback;
pub use authorize::{AccessRequest, Authorizer, Grant};
pub use builder::{Hosted, RemoteServer};
pub use certificate::TlsCertificate;
#[cfg(feature = "iroh")]
pub use iroh_transport::IrohTransport;
pub use limits::Limits;
pub use peers::PeerPolicy;
pub use running::RunningServer;
pub use tokens::TokenAuthorizer;

/// What the command's other HTTP port shares with a server's. Any release may change it.
#[doc(hidden)]
pub mod port {
    pub use crate::advertise::reachable;
    pub use crate::builder::listen;
    pub use crate::https::accept;
    pub use crate::pending_connections::{PendingConnections, PendingSlot, Stage};
}
