//! WebSocket on a TCP socket of our own: dialling, listening and the upgrade.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, join, split};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::origins::Origins;
use super::{Certificate, WebSocketUrl, framing, tls};
use crate::link::unreachable;
use crate::{Connector, DialRule, Link, LinkError, Listener, Opening};

/// The most bytes that a server reads of an HTTP upgrade request.
const REQUEST_LIMIT: u64 = 8 << 10;

trait Reads: AsyncRead + Unpin + Send + 'static {}
impl<T: AsyncRead + Unpin + Send + 'static> Reads for T {}
trait Writes: AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncWrite + Unpin + Send + 'static> Writes for T {}

/// The handshake library's own frame buffers are never used.
fn handshake_config() -> Option<WebSocketConfig> {
    Some(WebSocketConfig::default().read_buffer_size(0))
}

/// The frames in `bytes` that a client has sent on an upgraded stream, for a fuzzer.
#[doc(hidden)]
pub fn frames_of(bytes: Vec<u8>) -> Box<dyn crate::FrameSource> {
    let nowhere = SocketAddr::from(([0; 4], 0));
    framing::link(io::Cursor::new(bytes), tokio::io::sink(), Role::Server, nowhere).source
}

impl Connector for WebSocketUrl {
    fn connect(&self, rule: DialRule) -> Opening {
        let url = self.clone();
        Box::pin(async move {
            let socket = TcpStream::connect(&rule.resolve(&url.host, url.port).await?[..])
                .await
                .map_err(unreachable)?;
            let address =
                socket.set_nodelay(true).and_then(|()| socket.peer_addr()).map_err(unreachable)?;
            match url.secure {
                true => ask_upgrade(split(tls::connect(socket, &url).await?), &url, address).await,
                false => ask_upgrade(socket.into_split(), &url, address).await,
            }
        })
    }
}

async fn ask_upgrade(
    (reader, writer): (impl Reads, impl Writes),
    url: &WebSocketUrl,
    address: SocketAddr,
) -> Result<Link, LinkError> {
    let upgrade = tokio_tungstenite::client_async_with_config(
        url.without_pin(),
        join(reader, writer),
        handshake_config(),
    );
    let hint = if url.secure { "" } else { " (if it uses TLS, write wss://)" };
    let (upgraded, _) =
        upgrade.await.map_err(|e| unreachable(format_args!("no WebSocket there{hint}: {e}")))?;
    // Our servers say nothing until the client has, so the handshake read nothing ahead.
    let (reader, writer) = upgraded.into_inner().into_inner();
    Ok(framing::link(reader, writer, Role::Client, address))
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
            let (certificate, origins) = (self.certificate.clone(), self.origins.clone());
            Box::pin(async move {
                socket.set_nodelay(true).map_err(unreachable)?;
                match certificate {
                    Some(certificate) => {
                        grant_upgrade(split(certificate.accept(socket).await?), origins, address)
                            .await
                    }
                    None => grant_upgrade(socket.into_split(), origins, address).await,
                }
            }) as Opening
        })
    }
}

async fn grant_upgrade(
    (reader, writer): (impl Reads, impl Writes),
    origins: Origins,
    address: SocketAddr,
) -> Result<Link, LinkError> {
    let (limited, mut refused) = (join(reader.take(REQUEST_LIMIT), writer), None);
    let check = origins.check(&mut refused);
    let upgraded =
        tokio_tungstenite::accept_hdr_async_with_config(limited, check, handshake_config()).await;
    let upgraded = upgraded.map_err(|e| refused.map_or_else(|| unreachable(e), LinkError::Origin));
    let (reader, writer) = upgraded?.into_inner().into_inner();
    Ok(framing::link(reader.into_inner(), writer, Role::Server, address))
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
