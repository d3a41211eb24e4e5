//! Links over WebSocket: one binary message for each frame.

mod framing;
mod url;

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
pub use url::WebSocketUrl;

use crate::{Connector, Link, LinkError, Listener, Opening, Peer};

/// The most bytes that a server reads of an HTTP upgrade request.
const REQUEST_LIMIT: u64 = 8 << 10;

/// The handshake library's own frame buffers are never used.
fn handshake_config() -> Option<WebSocketConfig> {
    Some(WebSocketConfig::default().read_buffer_size(0))
}

fn unreachable(cause: impl std::fmt::Display) -> LinkError {
    LinkError::Unreachable(cause.to_string())
}

impl Connector for WebSocketUrl {
    fn connect(&self) -> Opening {
        let url = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((url.host(), url.port())).await;
            let addresses: Vec<_> =
                found.map_err(|e| LinkError::NoAddress(e.to_string()))?.collect();
            let socket = TcpStream::connect(&addresses[..]).await.map_err(unreachable)?;
            socket.set_nodelay(true).map_err(unreachable)?;
            let peer = Peer::Socket(socket.peer_addr().map_err(unreachable)?);
            let upgrade = tokio_tungstenite::client_async_with_config(
                url.to_string(),
                socket,
                handshake_config(),
            );
            let (upgraded, _) =
                upgrade.await.map_err(|e| unreachable(format_args!("no WebSocket there: {e}")))?;
            // Our servers say nothing until the client has, so the handshake read nothing ahead.
            let (reader, writer) = upgraded.into_inner().into_split();
            Ok(framing::link(reader, writer, Role::Client, peer))
        })
    }
}

/// Takes WebSocket links on a TCP port.
#[derive(Debug)]
pub struct WebSocketListener(TcpListener);

impl WebSocketListener {
    /// Listens on `address`, a host and a port. Port 0 picks a free one.
    pub async fn bind(address: &str) -> io::Result<Self> {
        TcpListener::bind(address).await.map(Self)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

impl Listener for WebSocketListener {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>> {
        self.0
            .poll_accept(cx)
            .map_ok(|(socket, address)| Box::pin(upgrade(socket, address)) as Opening)
    }
}

async fn upgrade(socket: TcpStream, address: SocketAddr) -> Result<Link, LinkError> {
    socket.set_nodelay(true).map_err(unreachable)?;
    let (reader, writer) = socket.into_split();
    let limited = tokio::io::join(reader.take(REQUEST_LIMIT), writer);
    let upgraded = tokio_tungstenite::accept_async_with_config(limited, handshake_config()).await;
    let (reader, writer) = upgraded.map_err(unreachable)?.into_inner().into_inner();
    Ok(framing::link(reader.into_inner(), writer, Role::Server, Peer::Socket(address)))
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
        let mut listener = WebSocketListener::bind("127.0.0.1:0").await.unwrap();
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
        let mut link = url.connect().await.unwrap();
        for size in SIZES {
            link.send(pattern(size)).await.unwrap();
            assert_eq!(link.receive(1 << 20).await.unwrap(), pattern(size));
        }
    }
}
