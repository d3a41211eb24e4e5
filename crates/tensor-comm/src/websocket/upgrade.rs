//! The HTTP request that turns a stream into a WebSocket, and the answers to any other.

use std::net::SocketAddr;
use std::time::Duration;

use http::StatusCode;
use http::header::UPGRADE;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, join};
use tokio_tungstenite::tungstenite::Error;
use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::origins::Origins;
use super::{WebSocketUrl, framing};
use crate::link::unreachable;
use crate::{Link, LinkError, LinkPath};

/// The most bytes that a server reads of an HTTP upgrade request.
const REQUEST_LIMIT: u64 = 8 << 10;
/// What is read and dropped after a refusal, and for how long. To close a socket with unread bytes
/// resets it, and the peer may then lose the refusal.
const DRAIN_LIMIT: u64 = 64 << 10;
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// How a 426 asks for TLS (RFC 2817).
const TO_TLS: &str = "TLS/1.2, HTTP/1.1";

pub trait Reads: AsyncRead + Unpin + Send + 'static {}
impl<T: AsyncRead + Unpin + Send + 'static> Reads for T {}
pub trait Writes: AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncWrite + Unpin + Send + 'static> Writes for T {}

/// The handshake library's own frame buffers are never used.
fn handshake_config() -> Option<WebSocketConfig> {
    Some(WebSocketConfig::default().read_buffer_size(0))
}

/// The client's side. The request holds no credential.
pub async fn ask(
    (reader, writer): (impl Reads, impl Writes),
    url: &WebSocketUrl,
    path: LinkPath,
) -> Result<Link, LinkError> {
    let upgrade = tokio_tungstenite::client_async_with_config(
        url.without_pin(),
        join(reader, writer),
        handshake_config(),
    );
    let hint = if url.secure { "" } else { " (if it uses TLS, write wss://)" };
    let (upgraded, _) = upgrade.await.map_err(|error| match error {
        Error::Http(refusal) if refusal.headers().get(UPGRADE).is_some_and(|it| it == TO_TLS) => {
            let authority = url.authority();
            LinkError::Tls(format!("the server takes only TLS, so write wss://{authority}?pin=…"))
        }
        other => unreachable(format_args!("no WebSocket there{hint}: {other}")),
    })?;
    // Our servers say nothing until the client has, so the handshake read nothing ahead.
    let (reader, writer) = upgraded.into_inner().into_inner();
    Ok(framing::link(reader, writer, Role::Client, path))
}

/// The server's side.
pub async fn grant(
    (mut reader, mut writer): (impl Reads, impl Writes),
    origins: Origins,
    address: SocketAddr,
) -> Result<Link, LinkError> {
    let mut limited = (&mut reader).take(REQUEST_LIMIT);
    let mut refused = None;
    let upgrade = tokio_tungstenite::accept_hdr_async_with_config(
        join(&mut limited, &mut writer),
        origins.check(&mut refused),
        handshake_config(),
    );
    let Err(error) = upgrade.await.map(drop) else {
        return Ok(framing::link(reader, writer, Role::Server, LinkPath::Direct(address)));
    };
    if let Some(origin) = refused {
        return Err(LinkError::Origin(origin));
    }
    let refusal = Refusal::of(error, limited.limit() == 0);
    Err(refusal.send(join(reader, writer)).await)
}

/// An HTTP error that says why.
pub struct Refusal {
    status: StatusCode,
    /// Lines that the status calls for.
    headers: String,
    why: String,
}

impl Refusal {
    /// For a request in the clear to a listener with TLS. It holds no pin, which anyone on the way
    /// could replace.
    pub fn needs_tls() -> Self {
        Self {
            status: StatusCode::UPGRADE_REQUIRED,
            headers: format!("Upgrade: {TO_TLS}\r\n"),
            why: "it takes only TLS, so use the wss://HOST:PORT?pin=HEX that it printed".into(),
        }
    }

    fn of(error: Error, is_past_limit: bool) -> Self {
        let (status, headers, why) = match error {
            Error::Protocol(ProtocolError::WrongHttpMethod) => {
                (StatusCode::METHOD_NOT_ALLOWED, "Allow: GET\r\n", "the method is not GET".into())
            }
            Error::Protocol(
                ProtocolError::MissingConnectionUpgradeHeader
                | ProtocolError::MissingUpgradeWebSocketHeader,
            ) => (
                StatusCode::UPGRADE_REQUIRED,
                "Upgrade: websocket\r\n",
                "the request is no WebSocket upgrade; a reverse proxy has to pass on the Upgrade and Connection headers".into(),
            ),
            Error::Protocol(ProtocolError::MissingSecWebSocketVersionHeader) => (
                StatusCode::UPGRADE_REQUIRED,
                "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n",
                "Sec-WebSocket-Version is not 13".into(),
            ),
            Error::Protocol(ProtocolError::WrongHttpVersion) => (
                StatusCode::HTTP_VERSION_NOT_SUPPORTED,
                "",
                "a WebSocket upgrade needs HTTP/1.1, from a reverse proxy too".into(),
            ),
            _ if is_past_limit => (
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "",
                format!("the request is longer than {REQUEST_LIMIT} bytes"),
            ),
            other => (StatusCode::BAD_REQUEST, "", format!("the upgrade is malformed ({other})")),
        };
        Self { status, headers: headers.into(), why }
    }

    /// Answers and ends the stream, and gives the error for the server's own log.
    pub async fn send(self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> LinkError {
        let Self { status, headers, why } = self;
        let body = format!("This is a Teletensor server's port for devices: {why}.\n");
        let upgrade = if status == StatusCode::UPGRADE_REQUIRED { ", upgrade" } else { "" };
        let response = format!(
            "HTTP/1.1 {status}\r\n{headers}Connection: close{upgrade}\r\n\
             Content-Type: text/plain; charset=utf-8\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let last_words = async {
            stream.write_all(response.as_bytes()).await?;
            stream.shutdown().await?;
            tokio::io::copy(&mut stream.take(DRAIN_LIMIT), &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(DRAIN_TIME, last_words).await;
        unreachable(why)
    }
}
