//! Why a connect failed.

use std::ops::RangeInclusive;
use std::time::Duration;

use tensor_comm::{Address, LinkError};
use tensor_ir::{Error, ErrorKind, printable};

use crate::{Refusal, Versions};

/// Why a server or one of its devices could not be reached. `host` is the server's device string.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum ConnectError {
    /// The server's name leads to no address.
    #[error("no address is known for {host}: {cause}; check the name")]
    #[non_exhaustive]
    NoAddress { host: String, cause: String },
    /// Nothing answered at the address, or not a Teletensor server, or a proxy is in the way.
    #[error("cannot reach {host}: {cause}; {remedy}")]
    #[non_exhaustive]
    Unreachable {
        host: String,
        cause: String,
        #[doc(hidden)]
        remedy: String,
    },
    /// The connect took too long.
    #[error("{host} did not answer within {after:?}{hint}; check the address and any firewall")]
    #[non_exhaustive]
    TimedOut {
        host: String,
        after: Duration,
        #[doc(hidden)]
        hint: &'static str,
    },
    /// The server's certificate is not trusted, or TLS failed in another way.
    #[error("TLS with {host} failed: {cause}; use the device string that the server printed")]
    #[non_exhaustive]
    Tls { host: String, cause: String },
    /// The credential is missing or wrong, or not good for this device.
    #[error(
        "{host} did not let this client in; put a token for that device, such as the one that the server printed, in TELETENSOR_TOKEN or a token file"
    )]
    #[non_exhaustive]
    Unauthorized { host: String },
    /// The index is past the server's last device.
    #[error("{host} has no device {index}: it has {count}, counted from 0")]
    #[non_exhaustive]
    NoSuchDevice { host: String, index: usize, count: usize },
    /// The two sides have no protocol version in common.
    #[error(
        "{host} speaks protocol {} and this client {}; upgrade both ends to the same release",
        Versions::from_range(.server),
        Versions::from_range(.client)
    )]
    #[non_exhaustive]
    IncompatibleProtocol { host: String, client: RangeInclusive<u16>, server: RangeInclusive<u16> },
    /// The server has as many sessions as it takes, in all or of this token.
    #[error(
        "{host} is full: it has as many sessions as it takes, in all or of this token; close some, or try again later"
    )]
    #[non_exhaustive]
    ServerFull { host: String },
    /// An address or a setting on this side is wrong.
    #[error("{cause}")]
    #[non_exhaustive]
    InvalidConfiguration { cause: String },
}

impl ConnectError {
    /// The error for a wrong address or setting.
    #[doc(hidden)]
    pub fn invalid(cause: impl std::fmt::Display) -> Self {
        Self::InvalidConfiguration { cause: printable(&cause.to_string()) }
    }

    pub(crate) fn unreachable(host: &str, cause: impl std::fmt::Display) -> Self {
        let remedy = "check that `teletensor serve` runs there".into();
        Self::Unreachable { host: host.into(), cause: printable(&cause.to_string()), remedy }
    }

    /// The error for an answer that does not keep to the protocol.
    #[doc(hidden)]
    pub fn not_a_server(address: &Address) -> Self {
        Self::unreachable(&address.to_string(), "what answers is not a Teletensor server")
    }

    pub(crate) fn from_link(host: &str, error: LinkError) -> Self {
        match error {
            LinkError::NoAddress(cause) => Self::NoAddress { host: host.into(), cause },
            LinkError::Tls(cause) => Self::Tls { host: host.into(), cause: printable(&cause) },
            LinkError::Blocked { cause, remedy } => {
                Self::Unreachable { host: host.into(), cause: printable(&cause), remedy }
            }
            other => Self::unreachable(host, other),
        }
    }

    /// The error for a refusal of device `index`.
    #[doc(hidden)]
    pub fn from_refusal(host: &str, index: usize, refusal: Refusal) -> Self {
        let host = host.to_owned();
        match refusal {
            Refusal::Incompatible { versions } => Self::IncompatibleProtocol {
                host,
                client: Versions::OURS.range(),
                server: versions.range(),
            },
            Refusal::NoSuchDevice { count } => {
                Self::NoSuchDevice { host, index, count: count as usize }
            }
            Refusal::Unauthorized => Self::Unauthorized { host },
            Refusal::Full => Self::ServerFull { host },
            Refusal::Failed { cause } => Self::unreachable(&host, cause),
            Refusal::Other { reason } => Self::unreachable(&host, reason),
        }
    }
}

impl From<ConnectError> for Error {
    fn from(error: ConnectError) -> Self {
        let kind = match error {
            ConnectError::TimedOut { .. } => ErrorKind::TimedOut,
            ConnectError::InvalidConfiguration { .. } => ErrorKind::InvalidUse,
            _ => ErrorKind::Connect,
        };
        Self::new(kind, error)
    }
}
