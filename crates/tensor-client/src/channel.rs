//! The channel to a device of a server, and the sharing of sessions.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Shared;
use parking_lot::Mutex;
use tensor_comm::LinkPath;
use tensor_compute::{Request, Source};
use tensor_ir::{DeviceInfo, Error, ErrorKind, Result, TensorId};
use tensor_platform::{BoxFuture, PerProcess};
use tensor_protocol::dial::detached;
use tensor_protocol::{ConnectError, LABEL_LEN, goodbye};
use tensor_router::{RunnerChannel, RunnerClient, Traffic, WeakClient};

use crate::session::Session;
use crate::{ConnectionWatch, Target};

/// A connect, which gives the labels of the server's devices.
type Connecting = Shared<BoxFuture<Result<Arc<[String]>, ConnectError>>>;

/// How a session is opened.
#[derive(Clone, Debug)]
pub struct SessionOptions {
    /// How long a connect may take.
    pub connect_timeout: Duration,
    /// How long the session should outlive its link, if not as long as the server says.
    pub grace: Option<Duration>,
    /// What the server's status calls it, if not `TELETENSOR_LABEL` or the program's name.
    pub label: Option<String>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self { connect_timeout: Target::CONNECT_TIMEOUT, grace: None, label: None }
    }
}

impl SessionOptions {
    pub(crate) fn label(&self) -> String {
        let program = || match cfg!(target_family = "wasm") {
            true => Some("a web page".into()),
            false => {
                Some(std::env::current_exe().ok()?.file_stem()?.to_string_lossy().into_owned())
            }
        };
        let label =
            self.label.clone().or_else(|| std::env::var("TELETENSOR_LABEL").ok()).or_else(program);
        label.unwrap_or_default().chars().take(LABEL_LEN).collect()
    }
}

/// A session on a device of a server. It connects when asked to, or else on first use.
pub struct RemoteChannel(Arc<Inner>);

struct Inner {
    target: Target,
    index: usize,
    options: SessionOptions,
    session: OnceLock<Arc<Session>>,
    /// Cleared when a connect fails, so that the next use tries again.
    connecting: Mutex<Option<Connecting>>,
}

impl RemoteChannel {
    /// A channel to device `index` of `target`.
    pub fn new(target: Target, index: usize, options: SessionOptions) -> Self {
        Self(Arc::new(Inner {
            target,
            index,
            options,
            session: OnceLock::new(),
            connecting: Mutex::new(None),
        }))
    }

    /// The session that this process has on the same device with the same credential, if that is
    /// still alive; or else this one, which later calls then share.
    pub fn into_shared(self) -> RunnerClient {
        static SESSIONS: PerProcess<Mutex<HashMap<(Target, usize), WeakClient>>> =
            PerProcess::new();

        let key = (self.0.target.clone(), self.0.index);
        let mut sessions = SESSIONS.get().lock();
        sessions.retain(|_, client| {
            client.upgrade().is_some_and(|it| it.channel().has_credit().is_ok())
        });
        sessions.get(&key).and_then(WeakClient::upgrade).unwrap_or_else(|| {
            let client = RunnerClient::new(self);
            sessions.insert(key, client.downgrade());
            client
        })
    }

    /// Starts to connect, unless that is done or under way, and gives what the server calls
    /// its devices.
    /// The connect goes on if the future is dropped.
    pub fn connect(
        &self,
    ) -> impl Future<Output = Result<Arc<[String]>, ConnectError>> + Send + use<> {
        let start = || {
            let inner = self.0.clone();
            let open = detached(async move {
                let opened = Session::open(&inner.target, inner.index, &inner.options).await;
                let session = opened.inspect_err(|_| *inner.connecting.lock() = None)?;
                Ok(inner.session.get_or_init(|| session).devices.clone())
            });
            open.boxed().shared()
        };
        self.0.connecting.lock().get_or_insert_with(start).clone()
    }

    /// The way that frames take just now, if the transport knows it.
    pub fn path(&self) -> Result<Option<LinkPath>> {
        Ok(self.session()?.connection().path())
    }

    /// Follows the state of the session's link.
    pub fn watch(&self) -> Result<ConnectionWatch> {
        Ok(self.session()?.state.watch())
    }

    #[cold]
    fn connect_now(&self) -> Result<&Arc<Session>> {
        tensor_platform::block_on(self.connect(), None, "use devices_async or init_async")??;
        let session = self.0.session.get();
        session.ok_or_else(|| Error::new(ErrorKind::Internal, "a connect left no session"))
    }

    #[inline]
    pub(crate) fn session(&self) -> Result<&Arc<Session>> {
        self.0.session.get().map_or_else(|| self.connect_now(), Ok)
    }
}

impl RunnerChannel for RemoteChannel {
    fn info(&self) -> Result<&DeviceInfo> {
        self.session().map(|session| &session.info)
    }

    fn device_id(&self) -> Result<(u128, usize)> {
        Ok((self.session()?.server, self.0.index))
    }

    fn submit(&self, request: Request) {
        match self.session() {
            Ok(session) => session.submit(request),
            Err(cause) => request.fail(cause),
        }
    }

    fn export(&self, id: TensorId) -> Result<Arc<dyn Source>> {
        self.session()?.export(id)
    }

    fn flush(&self) {
        if let Some(session) = self.0.session.get() {
            session.connection().flush();
        }
    }

    fn max_tensors(&self) -> u32 {
        self.0
            .session
            .get()
            .map_or(TensorId::LIMIT, |session| session.connection().limits.max_tensors)
    }

    fn has_credit(&self) -> Result<bool> {
        let Some(session) = self.0.session.get() else { return Ok(false) };
        session.connection().has_room().map_err(|cause| session.explain(&cause))
    }

    fn ready(&self) -> BoxFuture<Result<()>> {
        let (connected, inner) = (self.connect(), self.0.clone());
        Box::pin(async move {
            connected.await?;
            let Some(session) = inner.session.get() else { return Ok(()) };
            session.connection().room().await.map_err(|cause| session.explain(&cause))
        })
    }

    fn traffic(&self) -> Traffic {
        let Some(session) = self.0.session.get() else { return Traffic::default() };
        Traffic {
            bytes_sent: session.connection().bytes_sent(),
            bytes_received: session.connection().bytes_received(),
            reconnects: session.reconnects.load(Ordering::Relaxed),
            moves: session.moves.each_ref().map(|count| count.load(Ordering::Relaxed)),
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(session) = self.session.get() {
            session.hold_exit();
            session.connection().end(goodbye());
        }
    }
}

impl fmt::Display for RemoteChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.target.address.device_string(self.0.index))
    }
}
