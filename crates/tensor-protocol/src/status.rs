//! What a server says of itself.

use serde::{Deserialize, Serialize};
use tensor_ir::printable;

/// A server's state at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The server's release.
    pub version: String,
    /// How long it has run.
    pub uptime_seconds: f64,
    /// Whether it is shutting down, and takes no new session.
    pub draining: bool,
    /// How many sessions are open.
    pub sessions: u64,
    /// How many links other servers have open to it, for fetching tensors.
    pub server_links: u64,
    /// The bytes that tensors hold on all of its devices.
    pub memory_used_bytes: u64,
    /// Ops received since it started.
    pub ops: u64,
    /// Bytes received in sessions since it started.
    pub bytes_received: u64,
    /// Bytes sent in sessions since it started.
    pub bytes_sent: u64,
    /// The bytes in its weight store.
    pub store_used_bytes: u64,
    /// The bytes that the store may take; 0 without one.
    pub store_limit_bytes: u64,
    /// Its devices, by index.
    pub devices: Vec<DeviceStatus>,
    /// The open sessions: all for an admin, and for anyone else those of the same token.
    pub session_list: Vec<SessionStatus>,
    /// How many reads, syncs and sessions have failed since it started, and links were refused.
    pub errors: u64,
    /// The latest of those, newest first: all for an admin, and for anyone else the token's own.
    pub recent_errors: Vec<ErrorStatus>,
}

/// Something that went wrong on a server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ErrorStatus {
    /// How long ago it last happened.
    pub age_seconds: f64,
    /// The session that it happened in, if any.
    pub session: Option<u64>,
    /// The name of the token that it happened to, if any.
    pub token_name: String,
    /// What that session's client calls it.
    pub label: String,
    /// The cause.
    pub message: String,
    /// How often it happened.
    pub count: u64,
}

/// One of a server's devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceStatus {
    /// The hardware's name.
    pub name: String,
    /// The bytes that tensors hold on it.
    pub memory_used_bytes: u64,
    /// The bytes that they may hold.
    pub memory_limit_bytes: u64,
}

/// One of a server's sessions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SessionStatus {
    /// Its number, counted from the server's start.
    pub id: u64,
    /// The index of its device.
    pub device_index: usize,
    /// Where its client is.
    pub peer: String,
    /// The name of the token that opened it; empty on a server that lets anyone in.
    pub token_name: String,
    /// What its client calls it.
    pub label: String,
    /// Whether its link is up. If not, it is kept for its client to come back.
    pub connected: bool,
    /// The bytes that its tensors hold. A shared weight counts for each session that holds it.
    pub memory_used_bytes: u64,
    /// The bytes that all sessions of its token hold, with a shared weight counted once.
    pub token_memory_used_bytes: u64,
    /// How long its ops have taken on the device.
    pub device_seconds: f64,
    /// How long it has had nothing to do.
    pub idle_seconds: f64,
    /// How long it has been open.
    pub age_seconds: f64,
    /// Ops received in it.
    pub ops: u64,
    /// Bytes received in it.
    pub bytes_received: u64,
    /// Bytes sent in it.
    pub bytes_sent: u64,
}

impl ServerStatus {
    /// Reads a status from a peer, whose text is made safe to print.
    #[doc(hidden)]
    pub fn from_json(json: &str) -> serde_json::Result<Self> {
        let mut status: Self = serde_json::from_str(json)?;
        let names = status.devices.iter_mut().map(|device| &mut device.name);
        let peers = status
            .session_list
            .iter_mut()
            .flat_map(|it| [&mut it.peer, &mut it.token_name, &mut it.label]);
        let errors = status
            .recent_errors
            .iter_mut()
            .flat_map(|it| [&mut it.token_name, &mut it.label, &mut it.message]);
        for text in names.chain(peers).chain(errors).chain([&mut status.version]) {
            *text = printable(text);
        }
        Ok(status)
    }
}
