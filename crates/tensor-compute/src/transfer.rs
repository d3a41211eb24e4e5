//! A tensor's bytes on their way from one session to another.
//!
//! The source session pins them. The destination pulls them a chunk at a time, so nothing piles
//! up on the way, and the bytes never stand in a queue behind the ops that await them.

use std::fmt;
use std::pin::Pin;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tensor_ir::{Result, wire_enum};

/// A chunk that has been asked for.
pub type Fetch = Pin<Box<dyn Future<Output = Result<Bytes>> + Send>>;

/// Pinned bytes, which stay until this is dropped.
pub trait Source: Send + Sync {
    /// Asks, at once, for `len` bytes from `offset`. A poisoned tensor gives its cause.
    fn fetch(&self, offset: u64, len: u32) -> Fetch;

    /// How another server can fetch the bytes without this process, if a server holds them.
    fn ticket(&self) -> Option<Ticket> {
        None
    }
}

/// A random secret that gives access to one transfer. It never appears in `Debug` output.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TransferToken(pub [u8; 16]);

impl fmt::Debug for TransferToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TransferToken(hidden)")
    }
}

/// Where pinned bytes are, and the right to fetch them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// The server's device string, as the client knows it.
    pub address: String,
    /// The random number by which that server, and no other at the address, knows itself.
    pub server: u128,
    /// What opens this transfer, and no other.
    pub transfer_token: TransferToken,
}

/// Which ways the bytes may take between two servers. Direct is tried first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routes {
    /// From server to server.
    pub direct: bool,
    /// Through the client.
    pub through_client: bool,
}

impl Routes {
    /// Both.
    pub const ANY: Self = Self { direct: true, through_client: true };
}

wire_enum! {
    /// The way that a tensor took.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Route {
        /// It stayed inside one server.
        InServer = 0,
        /// Its destination fetched it from another server.
        Direct = 1,
        /// It passed through the client's process, or began or ended there.
        ThroughClient = 2,
    }
}
