//! Setting a server up, and starting it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{BoxFuture, OptionFuture};
use tensor_comm::websocket::WebSocketListener;
use tensor_comm::{Credential, Listener, Peer};
use tensor_compute::{Backend, CustomHandler};
use tensor_ir::{Error, ErrorKind, Result};
use tensor_store::WeightStore;
use tokio::net::TcpListener;

#[cfg(feature = "iroh")]
use crate::IrohTransport;
use crate::registry::{Registry, Settings};
use crate::signal::Signals;
use crate::{
    Authorizer, Limits, PeerPolicy, RunningServer, TlsCertificate, accept, advertise, http,
    is_beyond_loopback, peers,
};

/// A device that a server can host.
pub trait Hosted {
    /// What this machine calls the device, and the backend on which clients' sessions are opened.
    fn hosted(&self) -> Result<(String, Backend)>;
}

impl<H: Hosted> Hosted for &H {
    fn hosted(&self) -> Result<(String, Backend)> {
        (*self).hosted()
    }
}

/// Hosts devices for clients on other machines.
///
/// It runs on the library's own threads, so it can be started from any thread or executor.
///
/// It lets in only its own user, until it is given an [`Authorizer`] or is made
/// [`open_to_anyone`](Self::open_to_anyone). That user's clients on this machine need no set-up;
/// any other client needs [`RunningServer::token`]. Beyond loopback it speaks TLS.
pub struct RemoteServer {
    devices: Result<Vec<(String, Backend)>>,
    pub(crate) settings: Settings,
    websocket: Option<String>,
    http: Option<String>,
    certificate: Option<TlsCertificate>,
    no_tls: bool,
    pub(crate) is_open: bool,
    pub(crate) owner_token: Option<Credential>,
    origins: Vec<String>,
    #[cfg(feature = "iroh")]
    iroh: Option<IrohTransport>,
    listeners: Vec<Box<dyn Listener>>,
    stop_on_signal: bool,
}

/// The transports that a server has opened.
#[derive(Default)]
pub(crate) struct Opened {
    pub listeners: Vec<Box<dyn Listener>>,
    pub local_addr: Option<std::net::SocketAddr>,
    /// What a client's link finds at its other end.
    pub addresses: Vec<Peer>,
    pub device_strings: Vec<String>,
    pub peers: peers::Peers,
    /// What closes them, once the sessions are gone.
    pub closing: Option<BoxFuture<'static, ()>>,
}

impl RemoteServer {
    /// Where a server that is given no transport takes WebSocket links.
    pub const DEFAULT_ADDRESS: &str = "127.0.0.1:3000";

    /// A server for `devices`, which clients name by their index in this list. Each is a `Device`
    /// of this process, or a reference to one.
    pub fn new(devices: impl IntoIterator<Item = impl Hosted>) -> Self {
        Self {
            devices: devices.into_iter().map(|device| device.hosted()).collect(),
            settings: Settings {
                limits: Limits::default(),
                store: None,
                authorizer: None,
                peers: PeerPolicy::any(),
                transfer_lifetime: Duration::from_secs(600),
            },
            websocket: None,
            http: None,
            certificate: None,
            no_tls: false,
            is_open: false,
            owner_token: None,
            origins: Vec::new(),
            #[cfg(feature = "iroh")]
            iroh: None,
            listeners: Vec::new(),
            stop_on_signal: false,
        }
    }

    /// Takes WebSocket links on `address`, a host and a port. Port 0 picks a free one.
    ///
    /// Beyond loopback it speaks `wss://`, by default with a self-signed certificate that is kept in
    /// the user's home folder. Clients need the pin in [`RunningServer::device_strings`] for that.
    pub fn with_websocket(mut self, address: impl ToString) -> Self {
        self.websocket = Some(address.to_string());
        self
    }

    /// Serves `/healthz`, Prometheus's `/metrics` and a live page on `address`: over HTTP on
    /// loopback, and over HTTPS beyond it. The figures need a token that lets a client in.
    pub fn with_http(mut self, address: impl ToString) -> Self {
        self.http = Some(address.to_string());
        self
    }

    /// Uses this certificate for TLS, and speaks `wss://` on loopback too.
    pub fn with_tls(mut self, certificate: TlsCertificate) -> Self {
        self.certificate = Some(certificate);
        self
    }

    /// Speaks plain `ws://` and HTTP beyond loopback too, so that tokens and tensors cross the
    /// network in the clear. It has no effect beside [`with_tls`](Self::with_tls).
    pub fn without_tls(mut self) -> Self {
        self.no_tls = true;
        self
    }

    /// Lets web pages of `origin`, such as `https://example.org`, connect. By default none can.
    pub fn with_allowed_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into());
        self
    }

    /// Takes links over Iroh, on an endpoint of the server's own.
    #[cfg(feature = "iroh")]
    pub fn with_iroh(mut self, transport: IrohTransport) -> Self {
        self.iroh = Some(transport);
        self
    }

    /// Takes links from the application's own Iroh router, with which the result is to be
    /// registered under `IROH_ALPN`.
    #[cfg(feature = "iroh")]
    pub fn iroh_protocol(&mut self) -> tensor_comm::iroh::IrohProtocol {
        let (protocol, listener) = tensor_comm::iroh::IrohProtocol::with_listener();
        self.listeners.push(Box::new(listener));
        protocol
    }

    /// Takes links from a transport of the application's own.
    pub fn with_listener(mut self, listener: impl Listener + 'static) -> Self {
        self.listeners.push(Box::new(listener));
        self
    }

    /// Lets in only those whom `authorizer` does.
    pub fn with_authorizer(mut self, authorizer: impl Authorizer) -> Self {
        self.settings.authorizer = Some(Box::new(authorizer));
        self
    }

    /// Says which other servers this one may fetch its clients' tensors from. The default is any.
    pub fn with_peers(mut self, policy: PeerPolicy) -> Self {
        self.settings.peers = policy;
        self
    }

    /// How long another server may fetch a tensor that is ready to move; ten minutes by default.
    /// A move that begins later goes through its client.
    pub fn with_capability_lifetime(mut self, lifetime: Duration) -> Self {
        self.settings.transfer_lifetime = lifetime;
        self
    }

    /// Lets clients call a `CustomOp` on each of the devices.
    pub fn with_custom_op(mut self, op: impl CustomHandler + 'static) -> Self {
        let op: Arc<dyn CustomHandler> = Arc::new(op);
        self.devices
            .iter_mut()
            .flatten()
            .for_each(|(_, backend)| *backend = backend.clone().with_handler(op.clone()));
        self
    }

    /// Says what clients may take of the server.
    pub fn with_limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// Keeps the weights that clients load in `store`, so that they are sent only once.
    pub fn with_store(mut self, store: WeightStore) -> Self {
        self.settings.store = Some(store);
        self
    }

    /// Makes Ctrl+C stop the server, and SIGTERM or SIGHUP drain it, in place of killing the process.
    /// On Windows, Ctrl+Break drains it.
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
        tensor_platform::block_on(self.start_async(), None, "use start_async")?
    }

    /// As [`start`](Self::start), without blocking.
    pub async fn start_async(self) -> Result<RunningServer> {
        let (started, result) = oneshot::channel();
        tensor_platform::spawn(async move { drop(started.send(self.launch().await)) })?;
        result.await.map_err(|_| Error::new(ErrorKind::Internal, "the server did not start"))?
    }

    async fn launch(mut self) -> Result<RunningServer> {
        if self.devices.as_ref().map_err(Error::clone)?.is_empty() {
            return Err(Error::invalid("a server needs at least one device"));
        }
        self.settings.limits.check()?;
        self.settings.store.iter().try_for_each(WeightStore::serve)?;
        let http = OptionFuture::from(self.http.as_deref().map(listen)).await.transpose()?;
        let (http_addr, http) = http.unzip();
        let https = self.http.as_deref().map_or(Ok(None), |it| self.certificate_for(it))?;
        let http_addr = http_addr.map(|address| (address, https.is_some()));
        let Opened { listeners, local_addr, addresses, device_strings, peers, closing } =
            self.open().await?;
        let ownership = self.admit_owner(&addresses)?;
        let signals = self.stop_on_signal.then(Signals::catch).transpose()?;
        let registry = Arc::new(Registry::new(self.devices?, self.settings, peers)?);

        let ((stop, stop_asked), (stopping, stopped)) =
            (oneshot::channel::<()>(), oneshot::channel::<()>());
        let shared = registry.clone();
        let left_token = ownership.left.clone();
        tensor_platform::spawn(async move {
            let signals = OptionFuture::from(signals.map(|it| it.until_stop(&shared)));
            let http = OptionFuture::from(http.map(|it| http::serve(it, https, &shared)));
            let mut links = Box::pin(accept::links(listeners, &shared));
            tokio::select! {
                () = &mut links => {}
                Some(()) = http => {}
                Some(()) = signals => {}
                () = shared.drained() => {}
                _ = stop_asked => {}
            }
            left_token.withdraw();
            drop(links);
            shared.close().await;
            OptionFuture::from(closing).await;
            drop(stopping);
        })?;
        Ok(RunningServer::new(
            registry,
            local_addr,
            http_addr,
            device_strings,
            ownership,
            stop,
            stopped,
        ))
    }

    async fn open(&mut self) -> Result<Opened> {
        let mut opened =
            Opened { listeners: std::mem::take(&mut self.listeners), ..Opened::default() };
        #[cfg(feature = "iroh")]
        if let Some(transport) = self.iroh.take() {
            transport.open(&mut opened).await?;
        }
        let fallback = (opened.listeners.is_empty() || self.certificate.is_some())
            .then_some(Self::DEFAULT_ADDRESS);
        if let Some(address) = self.websocket.as_deref().or(fallback) {
            let tls = self.certificate_for(address)?.or_else(|| self.certificate.clone());
            let certificate = tls.as_ref().map(|it| it.certificate.clone());
            let listener = WebSocketListener::bind(address, certificate, &self.origins).await;
            let (local_addr, listener) = listener
                .and_then(|it| Ok((it.local_addr()?, it)))
                .map_err(|e| cannot_listen(address, &e))?;
            opened.device_strings.insert(0, advertise::websocket_string(local_addr, tls.as_ref()));
            opened.local_addr = Some(local_addr);
            opened.addresses.push(Peer::Socket(local_addr));
            opened.listeners.push(Box::new(listener));
        }
        Ok(opened)
    }

    /// The certificate that a listener on `address` needs because other machines can reach it.
    fn certificate_for(&self, address: &str) -> Result<Option<TlsCertificate>> {
        match &self.certificate {
            _ if !is_beyond_loopback(address) => Ok(None),
            Some(given) => Ok(Some(given.clone())),
            None if self.no_tls => Ok(None),
            None => TlsCertificate::in_home().map(Some),
        }
    }
}

/// A listener on `address`, a host and a port, with the address that it has got.
pub async fn listen(address: &str) -> Result<(std::net::SocketAddr, TcpListener)> {
    let listener = TcpListener::bind(address).await;
    listener.and_then(|it| Ok((it.local_addr()?, it))).map_err(|e| cannot_listen(address, &e))
}

pub(crate) fn cannot_listen(address: &str, cause: &std::io::Error) -> Error {
    let remedy = match cause.kind() {
        std::io::ErrorKind::AddrInUse => {
            "stop what holds the port, or choose another (0 picks a free one)".into()
        }
        _ => {
            let port = address.rsplit(':').next().and_then(|it| it.parse().ok()).unwrap_or(3000u16);
            format!("give HOST:PORT with an address of this machine, such as 127.0.0.1:{port}")
        }
    };
    Error::new(ErrorKind::Io, format!("cannot listen on {address}: {cause}; {remedy}"))
}

impl fmt::Debug for RemoteServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteServer").field("devices", &self.devices).finish_non_exhaustive()
    }
}
