//! The proxy that an endpoint is given in place of the environment's.
//!
//! Iroh sends all of an endpoint's HTTP to one proxy, even for a relay on loopback or in `NO_PROXY`,
//! and writes that proxy's password to its debug log. So it gets this one, on loopback, which finds
//! the way to each host as a WebSocket link does.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use http::Uri;
use subtle::ConstantTimeEq;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::DialRule;
use crate::tcp::tunnel::read_head;
use crate::tcp::{self, Duplex};

const MAX_STREAMS: usize = 256;
const REQUEST_TIME: Duration = Duration::from_secs(5);
const OPEN_TIME: Duration = Duration::from_secs(30);

pub struct Forwarder {
    listener: TcpListener,
    /// `user:password`. Without it, this machine's other users could borrow the proxy's password.
    secret: String,
    /// Whether the relays speak TLS, which decides among the variables.
    secure: bool,
}

impl Forwarder {
    pub async fn bind(secure: bool) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        Ok(Self { listener, secret: format!("iroh:{:032x}", rand::random::<u128>()), secure })
    }

    pub fn url(&self) -> io::Result<String> {
        Ok(format!("http://{}@{}", self.secret, self.listener.local_addr()?))
    }

    /// Forwards until it is dropped.
    pub async fn run(self) {
        let password = format!("Basic {}", data_encoding::BASE64.encode(self.secret.as_bytes()));
        let mut streams = JoinSet::new();
        loop {
            let accepted = self.listener.accept().await;
            while streams.try_join_next().is_some() {}
            match accepted {
                Ok((socket, _)) if streams.len() < MAX_STREAMS => {
                    streams.spawn(forward(socket, password.clone(), self.secure));
                }
                // No slot or no file descriptor is left, which passes as streams close.
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

/// Any failure just ends the stream: Iroh tries again, and tells nobody why.
async fn forward(mut near: TcpStream, password: String, secure: bool) -> io::Result<()> {
    near.set_nodelay(true)?;
    let head = timeout(REQUEST_TIME, read_head(&mut near)).await??;
    let request = Request::parse(&head, &password).ok_or(io::ErrorKind::PermissionDenied)?;
    let host = request.target.host().unwrap_or_default();
    let port = request.target.port_u16().unwrap_or(80);
    let opened = timeout(OPEN_TIME, tcp::open(host, port, secure, DialRule::Any)).await?;
    let mut far: Box<dyn Duplex> = opened.map_err(io::Error::other)?.boxed();
    match &request.to_pass_on {
        Some(head) => far.write_all(head).await?,
        None => near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
    }
    far.flush().await?;
    tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, 64 << 10, 64 << 10).await?;
    Ok(())
}

struct Request {
    target: Uri,
    /// A probe of an `http://` relay is a plain request and no `CONNECT`. This is its head.
    to_pass_on: Option<Vec<u8>>,
}

impl Request {
    /// `None` if it is malformed, or lacks the password.
    fn parse(head: &[u8], password: &str) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(head).ok()?;
        let (for_us, for_relay): (Vec<&httparse::Header>, Vec<_>) = request
            .headers
            .iter()
            .partition(|header| header.name.eq_ignore_ascii_case("proxy-authorization"));
        if !bool::from(for_us.first()?.value.ct_eq(password.as_bytes())) {
            return None;
        }
        let method = request.method?;
        let target: Uri = request.path?.parse().ok()?;
        if method == "CONNECT" {
            return Some(Self { target, to_pass_on: None });
        }
        let path = target.path_and_query()?;
        let mut head = format!("{method} {path} HTTP/1.1\r\nConnection: close\r\n").into_bytes();
        for header in for_relay {
            head.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
        }
        head.extend(b"\r\n");
        Some(Self { target, to_pass_on: Some(head) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_needs_the_password_and_the_relay_is_not_shown_it() {
        let parse = |headers: &str| {
            let head = format!("GET http://relay/ping HTTP/1.1\r\nhost: relay\r\n{headers}\r\n");
            Request::parse(head.as_bytes(), "Basic right")
        };
        assert!(parse("").is_none() && parse("proxy-authorization: Basic wrong\r\n").is_none());
        assert_eq!(
            parse("Proxy-Authorization: Basic right\r\n").unwrap().to_pass_on.unwrap(),
            b"GET /ping HTTP/1.1\r\nConnection: close\r\nhost: relay\r\n\r\n"
        );
    }
}
