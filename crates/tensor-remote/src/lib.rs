//! Sessions over links: the wire protocol, the client's [`RemoteChannel`] and the server.

mod client;
mod connect_error;
mod connection;
mod credential;
pub mod protocol;
#[cfg(feature = "server")]
mod server;
mod status;

pub use client::{Address, RemoteChannel, Target};
pub use connect_error::ConnectError;
pub use credential::Credential;
#[cfg(feature = "server")]
pub use server::{Hosted, RemoteServer, RunningServer};
pub use status::{DeviceStatus, ServerStatus, SessionStatus};
