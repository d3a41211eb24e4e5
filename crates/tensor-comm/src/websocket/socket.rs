//! WebSocket on a TCP socket of our own: dialling and listening.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use tokio::io::split;
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::protocol::Role;

use super::origins::Origins;
use super::upgrade::{self, Refusal};
use super::{Certificate, WebSocketUrl, framing, tls};
use crate::link::unreachable;
use crate::tcp::{self, Duplex, Stream};
use crate::{Connector, DialRule, Link, LinkError, LinkPath, Listener, Opening};

/// The first byte that a TLS client sends. No HTTP request starts with it.
const TLS_HANDSHAKE: u8 = 22;

/// The frames in `bytes` that a client has sent on an upgraded stream, for a fuzzer.
#[doc(hidden)]
pub fn frames_of(bytes: Vec<u8>) -> Box<dyn crate::FrameSource> {
    let nowhere = LinkPath::Direct(SocketAddr::from(([0; 4], 0)));
    framing::link(io::Cursor::new(bytes), tokio::io::sink(), Role::Server, nowhere).source
}

impl Connector for WebSocketUrl {
    fn connect(&self, rule: DialRule) -> Opening {
        let url = self.clone();
        Box::pin(async move {
            match tcp::open(&url.host, url.port, url.secure, rule).await? {
                Stream::Direct(socket) => {
                    let path = LinkPath::Direct(socket.peer_addr().map_err(unreachable)?);
                    if url.secure {
                        ask_over_tls(socket, &url, path).await
                    } else {
                        upgrade::ask(socket.into_split(), &url, path).await
                    }
                }
                Stream::Proxied { tunnel, proxy } => {
                    let path = LinkPath::Proxied(proxy.clone());
                    let link = if url.secure {
                        ask_over_tls(tunnel, &url, path).await
                    } else {
                        upgrade::ask(split(tunnel), &url, path).await
                    };
                    link.map_err(|error| behind(&proxy, error))
                }
            }
        })
    }
}

async fn ask_over_tls(
    stream: impl Duplex,
    url: &WebSocketUrl,
    path: LinkPath,
) -> Result<Link, LinkError> {
    upgrade::ask(split(tls::connect(stream, url).await?), url, path).await
}

/// Names the proxy in an error, since one that inspects its tunnels answers in the server's place.
fn behind(proxy: &str, error: LinkError) -> LinkError {
    let cause = format!("{error} (through the proxy {proxy}, which NO_PROXY would avoid)");
    match error {
        LinkError::Tls(_) => LinkError::Tls(cause),
        _ => LinkError::Unreachable(cause),
    }
}

/// Takes WebSocket links on a TCP port.
#[derive(Debug)]
pub struct WebSocketListener {
    socket: TcpListener,
    certificate: Option<Certificate>,
    origins: Origins,
}

impl WebSocketListener {
    /// Listens on `address`, a host and a port; port 0 picks a free one. With a `certificate` it
    /// speaks TLS. Of web pages, it takes only those from `origins`.
    pub async fn bind(
        address: &str,
        certificate: Option<Certificate>,
        origins: &[String],
    ) -> io::Result<Self> {
        Ok(Self {
            socket: TcpListener::bind(address).await?,
            certificate,
            origins: Origins::new(origins),
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

impl Listener for WebSocketListener {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>> {
        self.socket.poll_accept(cx).map_ok(|(socket, address)| {
            let certificate = self.certificate.clone();
            Box::pin(accept(socket, address, certificate, self.origins.clone())) as Opening
        })
    }
}

async fn accept(
    socket: TcpStream,
    address: SocketAddr,
    certificate: Option<Certificate>,
    origins: Origins,
) -> Result<Link, LinkError> {
    socket.set_nodelay(true).map_err(unreachable)?;
    let Some(certificate) = certificate else {
        return upgrade::grant(socket.into_split(), origins, address).await;
    };
    let mut first = [0];
    socket.peek(&mut first).await.map_err(unreachable)?;
    if first != [TLS_HANDSHAKE] {
        return Err(Refusal::needs_tls().send(socket).await);
    }
    upgrade::grant(split(certificate.accept(socket).await?), origins, address).await
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use bytes::Bytes;
    use futures_util::{SinkExt, StreamExt};
    use tokio_tungstenite::tungstenite::Message;
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

    use super::*;

    fn pattern(len: usize) -> Bytes {
        (0..len).map(|i| (i % 251) as u8).collect()
    }

    const SIZES: [usize; 8] = [0, 1, 125, 126, 8191, 65_536, 300_001, 1 << 20];

    /// A server that echoes frames of up to 1 MiB, and gives what ended its link.
    async fn echo_server() -> (SocketAddr, tokio::task::JoinHandle<io::Error>) {
        let mut listener = WebSocketListener::bind("127.0.0.1:0", None, &[]).await.unwrap();
        let address = listener.local_addr().unwrap();
        let serve = async move {
            let mut link = poll_fn(|cx| listener.poll_accept(cx)).await.unwrap().await.unwrap();
            loop {
                match link.receive(1 << 20).await {
                    Ok(frame) => link.send(frame).await.unwrap(),
                    Err(error) => return error,
                }
            }
        };
        (address, tokio::spawn(serve))
    }

    #[tokio::test]
    async fn another_implementation_talks_to_our_server() {
        let (address, server) = echo_server().await;
        let socket = TcpStream::connect(address).await.unwrap();
        let (mut client, _) =
            tokio_tungstenite::client_async(format!("ws://{address}"), socket).await.unwrap();
        for size in SIZES {
            client.send(Message::Binary(pattern(size))).await.unwrap();
            assert_eq!(client.next().await.unwrap().unwrap(), Message::Binary(pattern(size)));
        }

        // Browsers cut large messages up, and a ping may come between the pieces.
        let whole = pattern(1001);
        let piece =
            |bytes, kind, last| Message::Frame(Frame::message(bytes, OpCode::Data(kind), last));
        client.send(piece(whole.slice(..501), Data::Binary, false)).await.unwrap();
        client.send(Message::Ping(pattern(5))).await.unwrap();
        client.send(piece(whole.slice(501..), Data::Continue, true)).await.unwrap();
        let replies =
            [client.next().await.unwrap().unwrap(), client.next().await.unwrap().unwrap()];
        assert!(
            replies.contains(&Message::Binary(whole))
                && replies.contains(&Message::Pong(pattern(5)))
        );

        let _ = client.send(Message::Binary(pattern((1 << 20) + 1))).await;
        assert!(server.await.unwrap().to_string().contains("past the limit"));
    }

    #[tokio::test]
    async fn our_client_talks_to_another_implementation() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url: WebSocketUrl = listener.local_addr().unwrap().to_string().parse().unwrap();
        tokio::spawn(async move {
            let mut server =
                tokio_tungstenite::accept_async(listener.accept().await.unwrap().0).await.unwrap();
            while let Some(Ok(message @ Message::Binary(_))) = server.next().await {
                server.send(message).await.unwrap();
            }
        });
        let mut link = url.connect(DialRule::Any).await.unwrap();
        for size in SIZES {
            link.send(pattern(size)).await.unwrap();
            assert_eq!(link.receive(1 << 20).await.unwrap(), pattern(size));
        }
    }
}
