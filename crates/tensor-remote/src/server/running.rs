//! A server that is taking clients, and how they reach it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_channel::oneshot;
use tensor_router::platform;

use super::registry::Registry;
use crate::ServerStatus;

/// A server that is taking clients. Dropping this stops it.
#[must_use = "dropping it stops the server"]
pub struct RunningServer {
    registry: Arc<Registry>,
    local_addr: Option<SocketAddr>,
    http_addr: Option<SocketAddr>,
    device_strings: Vec<String>,
    stop: Option<oneshot::Sender<()>>,
    stopped: oneshot::Receiver<()>,
}

impl RunningServer {
    pub(super) fn new(
        registry: Arc<Registry>,
        [local_addr, http_addr]: [Option<SocketAddr>; 2],
        device_strings: Vec<String>,
        stop: oneshot::Sender<()>,
        stopped: oneshot::Receiver<()>,
    ) -> Self {
        Self { registry, local_addr, http_addr, device_strings, stop: Some(stop), stopped }
    }

    /// The address on which it takes WebSocket links, if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// The address of its page and its metrics, if it serves them.
    pub fn http_addr(&self) -> Option<SocketAddr> {
        self.http_addr
    }

    /// For each transport, the string that a client parses into the server's first device.
    /// WebSocket comes first.
    pub fn device_strings(&self) -> &[String] {
        &self.device_strings
    }

    /// Its sessions, memory and traffic.
    pub fn status(&self) -> ServerStatus {
        self.registry.status(None)
    }

    /// Ends every session, telling its client why, and blocks until they are closed.
    pub fn shutdown(mut self) {
        self.stop = None;
        self.wait();
    }

    /// Refuses new sessions, tells the open ones their deadline, and blocks until they have ended
    /// or [`Limits::drain`](super::Limits::drain) has passed.
    pub fn drain(self) {
        self.registry.drain();
        self.wait();
    }

    /// Blocks until a signal has stopped the server; see
    /// [`stop_on_signal`](super::RemoteServer::stop_on_signal).
    pub fn wait(self) {
        let _ = platform::block_on(self.wait_async(), None, "use wait_async");
    }

    /// As [`wait`](Self::wait), without blocking. Dropping the future stops the server.
    pub async fn wait_async(mut self) {
        let _ = (&mut self.stopped).await;
    }
}

impl fmt::Debug for RunningServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunningServer").field(&self.device_strings).finish()
    }
}
