//! Devices of another machine.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use tensor_comm::Connector;
use tensor_remote::{Address, RemoteChannel, Target};
use tensor_router::{RunnerClient, platform};

use super::choose::transport_off;
use super::{Device, Devices};
use crate::{ConnectError, Credential, Error, ServerStatus};

const TOKEN_VARIABLE: &str = "TELETENSOR_TOKEN";

/// A server, and the credential for it. Making one opens nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RemoteHost(Target);

/// The place of a device in its server's list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceIndex(usize);

impl From<usize> for DeviceIndex {
    fn from(index: usize) -> Self {
        Self(index)
    }
}

impl From<DeviceIndex> for usize {
    fn from(index: DeviceIndex) -> Self {
        index.0
    }
}

fn blocking<T>(
    connect: impl Future<Output = Result<T, ConnectError>>,
    instead: &str,
) -> Result<T, ConnectError> {
    platform::block_on(connect, None, instead).map_err(ConnectError::invalid)?
}

impl RemoteHost {
    fn at(address: Address) -> Self {
        Self(Target { address, credential: None })
    }

    /// The server at `ws://host:port`. A malformed address is reported when it is connected to.
    #[cfg(all(feature = "remote-websocket", not(target_family = "wasm")))]
    pub fn websocket(url: impl AsRef<str>) -> Self {
        Self::at(Address::websocket(url.as_ref()))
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
    pub fn devices_async(
        &self,
    ) -> impl Future<Output = Result<Devices, ConnectError>> + Send + 'static + use<> {
        self.list()
    }

    fn list(&self) -> impl Future<Output = Result<Devices, ConnectError>> + Send + use<> {
        let options = Device::remote_options(self);
        let first = options.connect();
        async move {
            let (first, count) = first.await?;
            let others = (1..count).map(|index| options.clone().device_index(index).unconnected());
            Ok(Devices([first].into_iter().chain(others).collect()))
        }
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

/// How to connect to one device of a server; see [`Device::remote_options`].
///
/// It also parses from a device string, with the token in `TELETENSOR_TOKEN` if that is set.
#[derive(Clone, Debug)]
#[must_use = "nothing is connected until `init`"]
pub struct RemoteOptions {
    host: RemoteHost,
    index: usize,
    connect_timeout: Duration,
    new_session: bool,
}

impl Device {
    /// Starts to describe a connection to a device of `host`.
    pub fn remote_options(host: &RemoteHost) -> RemoteOptions {
        RemoteOptions {
            host: host.clone(),
            index: 0,
            connect_timeout: Target::CONNECT_TIMEOUT,
            new_session: false,
        }
    }
}

impl RemoteOptions {
    /// Which of the server's devices. The default is 0.
    pub fn device_index(mut self, index: impl Into<DeviceIndex>) -> Self {
        self.index = index.into().0;
        self
    }

    /// Shows the server this secret, in place of the host's.
    pub fn credential(mut self, credential: impl Into<Credential>) -> Self {
        self.host = self.host.with_credential(credential);
        self
    }

    /// How long the connect may take. The default is 10 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Opens a session of its own. Without this, connects with an equal host, credential and
    /// index share one for as long as it is alive.
    pub fn new_session(mut self) -> Self {
        self.new_session = true;
        self
    }

    /// The server.
    pub fn host(&self) -> &RemoteHost {
        &self.host
    }

    /// Connects, and returns once the server has agreed.
    pub fn init(self) -> Result<Device, ConnectError> {
        blocking(self.init_async(), "use init_async")
    }

    /// As [`init`](Self::init), on any executor. The connect starts at once, and finishes even if
    /// the future is dropped.
    pub fn init_async(self) -> impl Future<Output = Result<Device, ConnectError>> + Send + 'static {
        let connected = self.connect();
        async move { connected.await.map(|(device, _)| device) }
    }

    fn unconnected(&self) -> Device {
        let channel = RemoteChannel::new(self.host.0.clone(), self.index, self.connect_timeout);
        Device(if self.new_session { RunnerClient::new(channel) } else { channel.into_shared() })
    }

    /// The device, and how many its server has.
    fn connect(
        &self,
    ) -> impl Future<Output = Result<(Device, usize), ConnectError>> + Send + use<> {
        let device = self.unconnected();
        let count = device.0.channel_as::<RemoteChannel>().map(RemoteChannel::connect);
        async move {
            let count = count.ok_or_else(|| ConnectError::invalid("the device is not remote"))?;
            Ok((device, count.await?))
        }
    }
}

impl FromStr for RemoteOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (address, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        let scheme = address.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        let host = match scheme.as_deref() {
            #[cfg(all(feature = "remote-websocket", not(target_family = "wasm")))]
            Some("ws") => Ok(RemoteHost::websocket(address)),
            Some(_) => Err(transport_off(address)),
            None => {
                Err(Error::invalid(format!("{address:?} names no server; write ws://HOST:PORT")))
            }
        };
        let mut options = Device::remote_options(&host?);
        for setting in query.split('&').filter(|setting| !setting.is_empty()) {
            // An unknown setting's value is not shown: it may be a token.
            options = match setting.split_once('=').unwrap_or((setting, "")) {
                ("device", index) => {
                    options.device_index(index.parse::<usize>().map_err(|_| {
                        Error::invalid(format!(
                            "in a device string, device={index:?} is not an index such as 0"
                        ))
                    })?)
                }
                (key, _) => {
                    return Err(Error::invalid(format!(
                        "a device string has no setting {key:?}, only device=N; a token goes in {TOKEN_VARIABLE}"
                    )));
                }
            };
        }
        Ok(match std::env::var(TOKEN_VARIABLE) {
            Ok(token) if !token.trim().is_empty() => options.credential(token.trim()),
            _ => options,
        })
    }
}

/// The device string, without the credential.
impl fmt::Display for RemoteOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host.0.address.device_string(self.index))
    }
}
