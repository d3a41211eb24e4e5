//! Sessions over links: the wire protocol, the client's [`RemoteChannel`] and the server.

mod address;
mod catalogue;
mod client;
mod connect_error;
mod connection;
mod credential;
mod exchange;
pub mod files;
#[cfg(not(target_family = "wasm"))]
pub mod home;
#[cfg(all(feature = "iroh", not(target_family = "wasm")))]
mod identity;
pub mod protocol;
#[cfg(all(any(feature = "server", feature = "iroh"), not(target_family = "wasm")))]
mod secret_file;
#[cfg(feature = "server")]
mod server;
mod status;
#[cfg(feature = "server")]
mod store;
#[cfg(not(target_family = "wasm"))]
mod token_drop;
mod token_file;

pub use address::{Address, Transport};
pub use client::{
    Admin, ConnectionState, ConnectionWatch, Published, RemoteChannel, RemoteStore, SessionOptions,
    Target, TokenInfo,
};
pub use connect_error::ConnectError;
pub use credential::Credential;
#[cfg(all(feature = "iroh", not(target_family = "wasm")))]
pub use identity::IrohIdentity;
#[cfg(all(feature = "server", feature = "iroh"))]
pub use server::IrohTransport;
#[cfg(feature = "server")]
pub use server::{
    AccessRequest, Authorizer, Grant, Hosted, Limits, PeerPolicy, RemoteServer, RunningServer,
    TlsCertificate, TokenAuthorizer, is_beyond_loopback,
};
pub use status::{DeviceStatus, ErrorStatus, ServerStatus, SessionStatus};
#[cfg(feature = "server")]
pub use store::{Publication, StoreEntry, WeightStore};
pub use token_file::TokenFile;

/// Bytes that nobody can guess.
fn random<const N: usize>() -> tensor_ir::Result<[u8; N]> {
    let mut bytes = [0; N];
    let none = |e| {
        tensor_ir::Error::new(
            tensor_ir::ErrorKind::Io,
            format!("the system gives no random numbers: {e}"),
        )
    };
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(none)
}
