//! Asks a proxy for a tunnel, by HTTP's `CONNECT` or by SOCKS5.

use std::io;
use std::time::Duration;

use http::StatusCode;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::SocksV5;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tower_service::Service;

use super::{Duplex, Proxy, connect, tls};
use crate::{DialRule, LinkError};

/// How long a proxy has to take the connection, so that a silent one is named before the connect
/// times out.
const ACCEPT_TIME: Duration = Duration::from_secs(5);
const HEAD_LIMIT: usize = 16 << 10;

/// A stream to `target`, a `host:port` that the proxy resolves. Every error is `Blocked`.
pub(super) async fn open(proxy: &Proxy, target: &str) -> Result<Box<dyn Duplex>, LinkError> {
    if proxy.scheme().starts_with("socks") {
        return by_socks(proxy, target).await;
    }
    let check = || format!("check {}", proxy.variable);
    let mut stream = reach(proxy).await?;
    // hyper-util's own tunnel does not say with which status it was refused.
    let status = ask_connect(&mut stream, proxy, target)
        .await
        .map_err(|e| proxy.failed(format_args!("gave no HTTP answer ({e})"), check()))?;
    let has_password = proxy.settings.basic_auth().is_some();
    let (what, remedy) = match status {
        _ if status.is_success() => return Ok(stream),
        StatusCode::PROXY_AUTHENTICATION_REQUIRED if has_password => {
            ("did not accept the user and password", check())
        }
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => (
            "asks for a user and a password",
            format!("set {} to {}://USER:PASSWORD@HOST:PORT", proxy.variable, proxy.scheme()),
        ),
        _ if status.is_server_error() => {
            ("could not connect", "check the address, and that the server runs there".into())
        }
        _ => (
            "refused the link",
            "check that the server runs, or have the proxy allow its host and port (many allow only 443)".into(),
        ),
    };
    Err(proxy.failed(format_args!("{what} ({status})"), remedy))
}

/// A stream to the proxy itself.
async fn reach(proxy: &Proxy) -> Result<Box<dyn Duplex>, LinkError> {
    let dial = async {
        let addresses = DialRule::Any.resolve(proxy.host(), proxy.port()).await;
        connect(addresses.map_err(io::Error::other)?).await
    };
    let socket = tokio::time::timeout(ACCEPT_TIME, dial)
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|e| {
            proxy.failed(format_args!("does not answer ({e})"), format!("check {}", proxy.variable))
        })?;
    if proxy.scheme() == "http" {
        return Ok(Box::new(socket));
    }
    let secured = async { tls::start(socket, proxy.host(), tls::trusting_the_system()?).await };
    match secured.await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) => {
            let remedy = match tls::cause_of(&error) {
                Some(rustls::Error::InvalidCertificate(_)) => tls::ADD_ITS_ROOT,
                _ => "a proxy without TLS of its own is written http://HOST:PORT",
            };
            Err(proxy.failed(format_args!("failed in TLS ({error})"), remedy))
        }
    }
}

async fn ask_connect(
    stream: &mut Box<dyn Duplex>,
    proxy: &Proxy,
    target: &str,
) -> io::Result<StatusCode> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
    if let Some(password) = proxy.settings.basic_auth() {
        request.extend([b"Proxy-Authorization: ", password.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    stream.write_all(&request).await?;
    stream.flush().await?;

    let head = read_head(stream).await?;
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).map_err(io::Error::other)?;
    StatusCode::from_u16(response.code.unwrap_or_default()).map_err(io::Error::other)
}

/// Reads the head of an HTTP message, and not a byte of what follows it.
pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() == HEAD_LIMIT {
            return Err(io::Error::other("its headers are too long"));
        }
        head.push(stream.read_u8().await?);
    }
    Ok(head)
}

async fn by_socks(proxy: &Proxy, target: &str) -> Result<Box<dyn Duplex>, LinkError> {
    let failed = |cause: &dyn std::fmt::Display| {
        let remedy = format!("check {}, and that the server runs", proxy.variable);
        proxy.failed(format_args!("opened no link ({cause})"), remedy)
    };
    let uri = |authority: &str| format!("http://{authority}").parse().map_err(|e| failed(&e));
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(ACCEPT_TIME));
    let mut socks = SocksV5::new(uri(&proxy.authority())?, connector);
    if let Some((user, password)) = proxy.settings.raw_auth() {
        socks = socks.with_auth(user.into(), password.into());
    }
    let opening = socks.call(uri(target)?);
    Ok(Box::new(opening.await.map_err(|e| failed(&e))?.into_inner()))
}
