//! TLS on the operator's HTTP port.

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::TlsCertificate;

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n\
    This port speaks TLS: write https:// in place of http://, or start the server with --no-tls.\n";

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// `socket`, under TLS if there is a `certificate`. A request in the clear is then only told so.
pub async fn accept(
    mut socket: TcpStream,
    certificate: Option<TlsCertificate>,
) -> Option<Box<dyn Stream>> {
    let Some(TlsCertificate { certificate }) = certificate else { return Some(Box::new(socket)) };
    let mut first = [0];
    socket.peek(&mut first).await.ok()?;
    if first == [TLS_HANDSHAKE] {
        return Some(Box::new(certificate.accept(socket).await.ok()?));
    }
    socket.write_all(USE_HTTPS).await.ok()?;
    socket.shutdown().await.ok()?;
    // Closing with the request unread would reset the connection, and lose the answer.
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    None
}
