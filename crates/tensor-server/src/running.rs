//! A server that is taking clients, and how they reach it.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use futures_channel::oneshot;
use tensor_comm::Credential;
use tensor_platform::Process;
use tensor_protocol::ServerStatus;

use crate::advertise;
use crate::owner::Ownership;
use crate::registry::Registry;

/// A server that is taking clients. Dropping this stops it. In a forked child it is a server that
/// has stopped, and the parent's goes on.
#[must_use = "dropping it stops the server"]
pub struct RunningServer {
    registry: Arc<Registry>,
    local_addr: Option<SocketAddr>,
    /// With whether it speaks TLS.
    http: Option<(SocketAddr, bool)>,
    device_strings: Vec<String>,
    ownership: Ownership,
    stop: Option<oneshot::Sender<()>>,
    stopped: oneshot::Receiver<()>,
    process: Process,
}

impl RunningServer {
    pub(crate) fn new(
        registry: Arc<Registry>,
        local_addr: Option<SocketAddr>,
        http: Option<(SocketAddr, bool)>,
        device_strings: Vec<String>,
        ownership: Ownership,
        stop: oneshot::Sender<()>,
        stopped: oneshot::Receiver<()>,
    ) -> Self {
        let process = Process::current();
        Self {
            registry,
            local_addr,
            http,
            device_strings,
            ownership,
            stop: Some(stop),
            stopped,
            process,
        }
    }

    /// The address on which it takes WebSocket links, if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// The address of its page and its metrics, if it serves them.
    pub fn http_addr(&self) -> Option<SocketAddr> {
        self.http.map(|(address, _)| address)
    }

    /// The URL of its page, if it serves one.
    pub fn http_url(&self) -> Option<String> {
        let (address, has_tls) = self.http?;
        let scheme = if has_tls { "https" } else { "http" };
        Some(format!("{scheme}://{}", advertise::reachable(address)))
    }

    /// The token that it has made for this run, if it has no authorizer and is not open. Whoever
    /// holds it is the server's owner, and an admin.
    ///
    /// Its user's clients on this machine find it by themselves. Give it to a browser, or to a client
    /// on another machine, behind a tunnel or on a transport of the application's own.
    pub fn token(&self) -> Option<&Credential> {
        self.ownership.run_token.as_ref()
    }

    /// A file in which it has left a token for its user's clients.
    #[doc(hidden)]
    pub fn token_file(&self) -> Option<PathBuf> {
        self.ownership.left.path()
    }

    /// For each transport, the string that a client parses into the server's first device.
    /// WebSocket comes first.
    pub fn device_strings(&self) -> &[String] {
        &self.device_strings
    }

    /// Its sessions, memory and traffic.
    pub fn status(&self) -> ServerStatus {
        if self.process.is_current() { self.registry.status(None) } else { ServerStatus::default() }
    }

    /// Ends every session, telling its client why, and blocks until they are closed.
    pub fn shutdown(mut self) {
        if self.process.is_current() {
            self.stop = None;
            self.wait();
        }
    }

    /// Refuses new sessions, tells the open ones their deadline, and blocks until they have ended
    /// or [`Limits::drain`](super::Limits::drain) has passed.
    pub fn drain(self) {
        if self.process.is_current() {
            self.registry.drain();
            self.wait();
        }
    }

    /// Blocks until a signal has stopped the server; see
    /// [`stop_on_signal`](super::RemoteServer::stop_on_signal).
    pub fn wait(self) {
        let _ = tensor_platform::block_on(self.wait_async(), None, "use wait_async");
    }

    /// As [`wait`](Self::wait), without blocking. Dropping the future stops the server.
    pub async fn wait_async(mut self) {
        if self.process.is_current() {
            let _ = (&mut self.stopped).await;
        }
    }
}

impl Drop for RunningServer {
    fn drop(&mut self) {
        if self.process.is_current() {
            // The process may end before the server's task does.
            self.ownership.left.withdraw();
        } else {
            // Dropping it would resumed a task of the parent's runtime.
            std::mem::forget(self.stop.take());
        }
    }
}

impl fmt::Debug for RunningServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunningServer").field(&self.device_strings).finish()
    }
}
