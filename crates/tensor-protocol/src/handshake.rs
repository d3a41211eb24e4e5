//! The first frame in each direction.
//!
//! Bytes after the known fields are ignored, so a later release can add fields at the end. Every
//! version starts a `Hello` and codes [`Refusal::Incompatible`] alike, so any two can name each other.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tensor_comm::Credential;
use tensor_compute::{Request, TransferToken};
use tensor_ir::{DeviceInfo, Error, TensorId, wire_enum};

use crate::{HEAD_LIMIT, encode};

const MAGIC: &[u8] = b"TLTN";
/// The most bytes of a [`Hello`].
pub const HELLO_LIMIT: usize = 4 << 10;
/// The most bytes of a [`HandshakeReply`].
pub const REPLY_LIMIT: usize = 4 << 20;

/// The most characters of a session's label. The rest is cut.
pub const LABEL_LEN: usize = 64;

/// The unconsumed cost that a side takes by default. Over a round trip of 50 ms it carries 640 MiB/s.
pub const WINDOW: u64 = 32 << 20;
/// The windows that a side may offer. The smallest holds several of the largest message.
pub const WINDOWS: RangeInclusive<u64> = 4 << 20..=1 << 30;

/// What a server sets for a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionLimits {
    /// The unconsumed cost that the server takes.
    pub window: u64,
    /// The most bytes of a frame, in either direction.
    pub frame_limit: u32,
    /// The most tensors that the session may hold.
    pub max_tensors: u32,
    /// How often each side sends a keep-alive.
    pub keep_alive: Duration,
    /// How long the session outlives its link.
    pub grace: Duration,
}

impl Default for SessionLimits {
    fn default() -> Self {
        Self {
            window: WINDOW,
            frame_limit: Request::CHUNK as u32,
            max_tensors: TensorId::LIMIT,
            keep_alive: Duration::from_secs(5),
            grace: Duration::ZERO,
        }
    }
}

impl SessionLimits {
    /// The limits that a side may set on frames. No head is longer than the least.
    pub const FRAME_LIMITS: RangeInclusive<u64> = HEAD_LIMIT as u64..=Request::CHUNK as u64;
    /// The keep-alive periods that a server may set.
    pub const KEEP_ALIVES: RangeInclusive<Duration> =
        Duration::from_millis(10)..=Duration::from_secs(3600);

    /// Whether a session can run on these.
    pub fn is_valid(&self) -> bool {
        WINDOWS.contains(&self.window)
            && Self::FRAME_LIMITS.contains(&self.frame_limit.into())
            && Self::KEEP_ALIVES.contains(&self.keep_alive)
            && self.max_tensors <= TensorId::LIMIT
    }
}

/// The random secret that resumes a session. It never appears in `Debug` output.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SessionKey(pub [u8; 16]);

/// As numbers, two keys are compared in constant time.
impl PartialEq for SessionKey {
    fn eq(&self, other: &Self) -> bool {
        u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(other.0) == 0
    }
}

impl fmt::Debug for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SessionKey(hidden)")
    }
}

/// The protocol versions that one side speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    /// The oldest.
    pub oldest: u16,
    /// The newest.
    pub newest: u16,
}

impl Versions {
    /// Those of this release.
    pub const OURS: Self = Self { oldest: 2, newest: 2 };

    /// Whether any version is common to both.
    fn overlap(self, other: Self) -> bool {
        self.newest.min(other.newest) >= self.oldest.max(other.oldest)
    }

    pub(crate) fn range(self) -> RangeInclusive<u16> {
        self.oldest..=self.newest
    }

    pub(crate) fn from_range(range: &RangeInclusive<u16>) -> Self {
        Self { oldest: *range.start(), newest: *range.end() }
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            write!(f, "version {}", self.newest)
        } else {
            write!(f, "versions {} to {}", self.oldest, self.newest)
        }
    }
}

/// Why a client's first frame is no [`Hello`]. It displays as a line of the server's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadHello {
    /// It is not of this protocol.
    #[error("the handshake is malformed")]
    Malformed,
    /// The client speaks only these versions.
    #[error("it speaks protocol {0} and this server {ours}; upgrade both ends to the same release", ours = Versions::OURS)]
    Incompatible(Versions),
}

impl From<BadHello> for Refusal {
    fn from(error: BadHello) -> Self {
        match error {
            BadHello::Malformed => Self::Other { reason: error.to_string() },
            BadHello::Incompatible(_) => Self::Incompatible { versions: Versions::OURS },
        }
    }
}

/// What a client says first, after the magic bytes and its [`Versions`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// What lets it in.
    pub credential: Option<Credential>,
    /// What it came for.
    pub purpose: Purpose,
}

wire_enum! {
    /// What a link is for.
    #[derive(Clone, Debug, PartialEq)]
    pub enum Purpose {
        /// A session on `device`, in which the client takes `window` of unconsumed cost. It may ask
        /// for a `grace` period, and `label` is what the status calls it.
        Session { device: u64, window: u64, grace: Option<Duration>, label: String } = 0,
        /// One [`HandshakeReply::Report`] of a [`ServerStatus`](crate::ServerStatus).
        Status = 1,
        /// Fetching for transfers, by another server. It shows the `transfer_token` of one, and says
        /// which `server` it expects here.
        Transfers { server: u128, transfer_token: TransferToken } = 2,
        /// Going on with the session of this `key`, in which the client has `received` so many
        /// messages. Each `attempt` has a higher number, so one that comes late displaces no link.
        Resume { key: SessionKey, attempt: u64, received: u64 } = 3,
        /// One `command` of an admin, and its [`HandshakeReply::Report`].
        Admin { command: Command } = 4,
    }
}

wire_enum! {
    /// What only an admin may do.
    #[derive(Clone, Debug, PartialEq)]
    pub enum Command {
        /// Makes a token, which the report gives.
        AddToken { name: String, admin: bool, devices: Option<Vec<usize>> } = 0,
        /// The report is a list of [`TokenInfo`](crate::TokenInfo).
        ListTokens = 1,
        /// Ends a token, and its sessions; the report is their number.
        RevokeToken { name: String } = 2,
        /// Ends a session.
        Kill { session: u64 } = 3,
    }
}

wire_enum! {
    /// The server's answer to a [`Hello`].
    #[derive(Clone, Debug, PartialEq)]
    pub enum HandshakeReply {
        /// The link ends here.
        Refused { refusal: Refusal } = 0,
        /// The session is open. `server` is a random number by which this run of the server knows
        /// itself, `devices` are what its own machine calls its devices, and `key` is the secret that
        /// resumes the session.
        Welcome { limits: SessionLimits, key: SessionKey, server: u128, devices: Vec<String>, info: DeviceInfo, has_store: bool } = 1,
        /// An answer as JSON, to which fields can be added.
        Report { json: String } = 2,
        /// The link is open for fetches.
        Transfers { limits: SessionLimits } = 3,
        /// The session goes on. The server has `received` so many messages.
        Resumed { received: u64 } = 4,
    }
}

wire_enum! {
    /// Why a server says no.
    #[derive(Clone, Debug, PartialEq)]
    pub enum Refusal {
        /// No version is common to both; these are the server's.
        Incompatible { versions: Versions } = 0,
        /// A reason that has no code of its own.
        Other { reason: String } = 1,
        /// The index is past the server's `count` devices.
        NoSuchDevice { count: u64 } = 2,
        /// The server has as many sessions as it takes.
        Full = 3,
        /// The credential, or the transfer token, is not good for this.
        Unauthorized = 4,
        /// The session is over, or the command has failed.
        Failed { cause: Error } = 5,
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Incompatible { versions } => write!(f, "the server speaks protocol {versions}"),
            Self::NoSuchDevice { count } => write!(f, "its device is none of the {count} here"),
            Self::Unauthorized => f.write_str("its token is missing or wrong"),
            Self::Full => f.write_str("the server is full"),
            Self::Failed { cause } => cause.fmt(f),
            Self::Other { reason } => f.write_str(reason),
        }
    }
}

impl Hello {
    /// The frame that offers `versions`.
    pub fn encode(&self, versions: Versions) -> Bytes {
        encode(MAGIC.to_vec(), &(versions, self))
    }

    /// Reads a client's first frame. Its versions come first, since the rest depends on them.
    pub fn decode(frame: &[u8]) -> Result<Self, BadHello> {
        let body = frame.strip_prefix(MAGIC).ok_or(BadHello::Malformed)?;
        let (versions, rest) =
            postcard::take_from_bytes::<Versions>(body).map_err(|_| BadHello::Malformed)?;
        if !versions.overlap(Versions::OURS) {
            return Err(BadHello::Incompatible(versions));
        }
        postcard::from_bytes(rest).map_err(|_| BadHello::Malformed)
    }
}

impl HandshakeReply {
    /// The frame.
    pub fn encode(&self) -> Bytes {
        encode(MAGIC.to_vec(), self)
    }

    /// The reply, if `frame` is one.
    pub fn decode(frame: &[u8]) -> Option<Self> {
        postcard::from_bytes(frame.strip_prefix(MAGIC)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_client_is_understood_while_a_version_is_common() {
        let hello = Hello { credential: None, purpose: Purpose::Status };
        let longer =
            [&hello.encode(Versions { oldest: 2, newest: 9 })[..], b"a field added later"].concat();
        assert_eq!(Hello::decode(&longer), Ok(hello.clone()));
        let newer = Versions { oldest: 8, newest: 9 };
        assert_eq!(Hello::decode(&hello.encode(newer)), Err(BadHello::Incompatible(newer)));
    }
}
