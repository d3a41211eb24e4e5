//! Takes links from an Iroh router.

use std::io;
use std::task::{Context, Poll, ready};

use iroh::endpoint::Connection;
use iroh::protocol::{AcceptError, ProtocolHandler};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::framing;
use crate::link::unreachable;
use crate::{Listener, Opening};

/// How many connections may wait for their handshake to begin. More are closed.
const BACKLOG: usize = 256;

/// What an Iroh router hands a server's connections to. Register it under
/// [`IROH_ALPN`](super::IROH_ALPN).
#[derive(Clone, Debug)]
pub struct IrohProtocol(Sender<Connection>);

impl IrohProtocol {
    /// A handler, and the listener at which its connections come out.
    #[doc(hidden)]
    pub fn with_listener() -> (Self, impl Listener) {
        let (sender, receiver) = channel(BACKLOG);
        (Self(sender), receiver)
    }
}

impl ProtocolHandler for IrohProtocol {
    async fn accept(&self, connection: Connection) -> Result<(), AcceptError> {
        // A connection that finds no room, or no server, closes as it is dropped.
        let _ = self.0.try_send(connection);
        Ok(())
    }
}

impl Listener for Receiver<Connection> {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>> {
        let Some(connection) = ready!(self.poll_recv(cx)) else { return Poll::Pending };
        Poll::Ready(Ok(Box::pin(async move {
            let streams = connection.accept_bi().await.map_err(unreachable)?;
            Ok(framing::link(connection, streams, None))
        })))
    }
}
