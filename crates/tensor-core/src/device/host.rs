//! A server, as a client names it.

use std::fmt;

use futures_util::future::try_join_all;
use tensor_client::Target;
use tensor_comm::{Address, Connector};

use super::remote::blocking;
use super::{Device, Devices};
use crate::{Admin, ConnectError, Credential, RemoteOptions, ServerStatus};

/// A server, and the credential for it. Making one opens nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RemoteHost(pub(super) Target);

impl RemoteHost {
    pub(super) fn at(address: Address) -> Self {
        Self(Target { address, credential: None })
    }

    /// The server at `ws://host:port` or `wss://host:port`. A `wss` server is trusted by the
    /// system's roots, or by `?pin=` and its certificate's SHA-256. A malformed address is reported
    /// when it is connected to.
    #[cfg(feature = "remote-websocket")]
    pub fn websocket(url: impl AsRef<str>) -> Self {
        Self::at(Address::websocket(url.as_ref()))
    }

    /// The Iroh server with this [`EndpointId`](crate::EndpointId),
    /// [`EndpointAddr`](crate::EndpointAddr) or [`IrohHost`](crate::IrohHost).
    #[cfg(feature = "remote-iroh")]
    pub fn iroh(server: impl Into<crate::IrohHost>) -> Self {
        Self::at(Address::iroh(server.into()))
    }

    /// The server that a transport of your own reaches. Hosts of one `name` are equal.
    pub fn custom(name: &str, connector: impl Connector + 'static) -> Self {
        Self::at(Address::custom(name, connector))
    }

    /// Shows the server this secret.
    pub fn with_credential(mut self, credential: impl Into<Credential>) -> Self {
        self.0.credential = Some(credential.into());
        self
    }

    /// The server's devices. Device 0 is connected now, and each other one on its first use.
    pub fn devices(&self) -> Result<Devices, ConnectError> {
        blocking(self.list(), "use devices_async")
    }

    /// As [`devices`](Self::devices), on any executor. The connect starts at once, and finishes
    /// even if the future is dropped.
    ///
    /// A first use cannot wait in a browser, so there this connects every device, or fails.
    pub fn devices_async(
        &self,
    ) -> impl Future<Output = Result<Devices, ConnectError>> + Send + 'static + use<> {
        self.list()
    }

    fn list(&self) -> impl Future<Output = Result<Devices, ConnectError>> + Send + use<> {
        let options = Device::remote_options(self);
        let first = options.connect();
        async move {
            let (first, labels) = first.await?;
            let others = (1..labels.len()).map(|index| options.clone().device_index(index));
            let others: Vec<_> = match cfg!(target_family = "wasm") {
                true => try_join_all(others.map(RemoteOptions::init_async)).await?,
                false => others.map(|options| options.unconnected()).collect(),
            };
            Ok(Devices([first].into_iter().chain(others).collect()))
        }
    }

    /// Manages the server's tokens and sessions, if this host's credential is an admin's.
    pub fn admin(&self) -> Admin {
        self.0.admin()
    }

    /// The server's sessions, memory and traffic. This opens no session.
    pub fn status(&self) -> Result<ServerStatus, ConnectError> {
        blocking(self.status_async(), "use status_async")
    }

    /// As [`status`](Self::status), on any executor.
    pub fn status_async(
        &self,
    ) -> impl Future<Output = Result<ServerStatus, ConnectError>> + Send + 'static + use<> {
        self.0.status()
    }
}

impl fmt::Display for RemoteHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.address.fmt(f)
    }
}
