//! The server's side: setting one up, and starting and stopping it.

mod accept;
mod registry;
mod session;
mod signal;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;
use tensor_comm::Listener;
use tensor_comm::websocket::WebSocketListener;
use tensor_compute::Backend;
use tensor_ir::{Error, ErrorKind, Result};
use tensor_router::platform;

use self::registry::Registry;
use crate::ServerStatus;

/// A device that a server can host.
pub trait Hosted {
    /// The backend on which the server opens its clients' sessions.
    fn backend(&self) -> Result<Backend>;
}

impl Hosted for Backend {
    fn backend(&self) -> Result<Backend> {
        Ok(self.clone())
    }
}

impl<H: Hosted> Hosted for &H {
    fn backend(&self) -> Result<Backend> {
        (*self).backend()
    }
}

/// Hosts devices for clients on other machines.
///
/// It runs on the library's own threads, so it can be started from any thread or executor.
pub struct RemoteServer {
    devices: Result<Vec<Backend>>,
    websocket: Option<String>,
    listeners: Vec<Box<dyn Listener>>,
    max_sessions: usize,
    stop_on_signal: bool,
}

impl RemoteServer {
    /// Where a server that is given no transport takes WebSocket links.
    pub const DEFAULT_ADDRESS: &str = "127.0.0.1:3000";
    /// How many sessions a server takes at once, unless it is told another number.
    pub const DEFAULT_MAX_SESSIONS: usize = 1024;

    /// A server for `devices`, which clients name by their place in this list.
    pub fn new(devices: impl IntoIterator<Item = impl Hosted>) -> Self {
        Self {
            devices: devices.into_iter().map(|device| device.backend()).collect(),
            websocket: None,
            listeners: Vec::new(),
            max_sessions: Self::DEFAULT_MAX_SESSIONS,
            stop_on_signal: false,
        }
    }

    /// Takes WebSocket links on `address`, a host and a port. Port 0 picks a free one.
    pub fn with_websocket(mut self, address: impl ToString) -> Self {
        self.websocket = Some(address.to_string());
        self
    }

    /// Takes links from a transport of the application's own.
    pub fn with_listener(mut self, listener: impl Listener + 'static) -> Self {
        self.listeners.push(Box::new(listener));
        self
    }

    /// Refuses a new session while this many are open.
    pub fn with_max_sessions(mut self, sessions: usize) -> Self {
        self.max_sessions = sessions;
        self
    }

    /// Makes Ctrl+C and SIGTERM stop the server, in place of killing the process.
    pub fn stop_on_signal(mut self) -> Self {
        self.stop_on_signal = true;
        self
    }

    /// Serves until Ctrl+C or SIGTERM.
    pub fn serve(self) -> Result<()> {
        self.stop_on_signal().start().map(RunningServer::wait)
    }

    /// Serves until Ctrl+C or SIGTERM, or until the future is dropped.
    pub async fn serve_async(self) -> Result<()> {
        self.stop_on_signal().start_async().await?.wait_async().await;
        Ok(())
    }

    /// Starts to serve in the background. Clients can connect once this returns.
    pub fn start(self) -> Result<RunningServer> {
        platform::block_on(self.start_async(), None, "use start_async")?
    }

    /// As [`start`](Self::start), without blocking.
    pub async fn start_async(self) -> Result<RunningServer> {
        let (started, result) = oneshot::channel();
        platform::spawn(async move { drop(started.send(self.launch().await)) })?;
        result.await.map_err(|_| Error::new(ErrorKind::Internal, "the server did not start"))?
    }

    async fn launch(mut self) -> Result<RunningServer> {
        let devices = self.devices?;
        if devices.is_empty() {
            return Err(Error::invalid("a server needs at least one device"));
        }
        let fallback = self.listeners.is_empty().then_some(Self::DEFAULT_ADDRESS);
        let mut local_addr = None;
        if let Some(address) = self.websocket.as_deref().or(fallback) {
            let listener =
                WebSocketListener::bind(address).await.map_err(|e| cannot_listen(address, &e))?;
            local_addr = listener.local_addr().ok();
            self.listeners.push(Box::new(listener));
        }
        let signal = self.stop_on_signal.then(signal::watch).transpose()?;

        let registry = Arc::new(Registry::new(devices, self.max_sessions));
        let ((stop, stop_asked), (stopping, stopped)) =
            (oneshot::channel::<()>(), oneshot::channel::<()>());
        let (shared, listeners) = (registry.clone(), self.listeners);
        platform::spawn(async move {
            tokio::select! {
                () = accept::links(listeners, &shared) => {}
                Some(()) = futures_util::future::OptionFuture::from(signal) => {}
                _ = stop_asked => {}
            }
            shared.close().await;
            drop(stopping);
        })?;
        Ok(RunningServer { registry, local_addr, stop: Some(stop), stopped: stopped.shared() })
    }
}

fn cannot_listen(address: &str, cause: &std::io::Error) -> Error {
    let remedy = match cause.kind() {
        std::io::ErrorKind::AddrInUse => {
            "stop what holds the port, or choose another (0 picks a free one)"
        }
        _ => "give HOST:PORT with an address of this machine, such as 127.0.0.1:3000",
    };
    Error::new(ErrorKind::Io, format!("cannot listen on {address}: {cause}; {remedy}"))
}

impl fmt::Debug for RemoteServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteServer").field("devices", &self.devices).finish_non_exhaustive()
    }
}

/// A server that is taking clients. Dropping this stops it.
#[must_use = "dropping it stops the server"]
pub struct RunningServer {
    registry: Arc<Registry>,
    local_addr: Option<SocketAddr>,
    stop: Option<oneshot::Sender<()>>,
    stopped: Shared<oneshot::Receiver<()>>,
}

impl RunningServer {
    /// The address on which it takes WebSocket links, if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// For each transport, the string that a client parses into the server's first device.
    pub fn device_strings(&self) -> Vec<String> {
        self.local_addr.iter().map(|address| format!("ws://{address}")).collect()
    }

    /// Its sessions, memory and traffic.
    pub fn status(&self) -> ServerStatus {
        self.registry.status()
    }

    /// Ends every session, telling its client why, and blocks until they are closed.
    pub fn shutdown(mut self) {
        self.stop = None;
        self.wait();
    }

    /// Blocks until a signal has stopped the server; see [`RemoteServer::stop_on_signal`].
    pub fn wait(self) {
        let _ = platform::block_on(self.wait_async(), None, "use wait_async");
    }

    /// As [`wait`](Self::wait), without blocking. Dropping the future stops the server.
    pub async fn wait_async(self) {
        let _ = self.stopped.clone().await;
    }
}

impl fmt::Debug for RunningServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunningServer").field(&self.device_strings()).finish()
    }
}
