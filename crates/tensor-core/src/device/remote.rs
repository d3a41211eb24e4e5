//! Connects to one device of a server.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tensor_client::{RemoteChannel, RemoteStore, SessionOptions};
use tensor_comm::Address;
use tensor_router::RunnerClient;

use crate::{
    ConnectError, ConnectionWatch, Credential, Device, Error, LinkPath, Published, RemoteHost,
    TokenFile,
};

/// The index of a device in its server's list.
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

pub(crate) fn blocking<T>(
    connect: impl Future<Output = Result<T, ConnectError>>,
    instead: &str,
) -> Result<T, ConnectError> {
    tensor_platform::block_on(connect, None, instead).map_err(ConnectError::invalid)?
}

/// How to connect to one device of a server; see [`Device::remote_options`].
///
/// It also parses from a device string. The token is then the server's in the [`TokenFile`] that
/// `TELETENSOR_TOKEN_FILE` names, or else the one in `TELETENSOR_TOKEN`.
#[derive(Clone, Debug)]
#[must_use = "nothing is connected until `init`"]
pub struct RemoteOptions {
    host: RemoteHost,
    index: usize,
    session: SessionOptions,
    timeout: Option<Duration>,
    new_session: bool,
}

impl Device {
    /// Starts to describe a connection to a device of `host`.
    pub fn remote_options(host: &RemoteHost) -> RemoteOptions {
        RemoteOptions {
            host: host.clone(),
            index: 0,
            session: SessionOptions::default(),
            timeout: None,
            new_session: false,
        }
    }
}

impl Device {
    /// The way to the device's server just now; none for a device in this process.
    pub fn link_path(&self) -> Result<Option<LinkPath>, Error> {
        self.0.process().check()?;
        self.0.channel_as::<RemoteChannel>().map_or(Ok(None), RemoteChannel::path)
    }

    /// Follows the state of the link to the device's server; none for a device in this process.
    pub fn watch_connection(&self) -> Result<Option<ConnectionWatch>, Error> {
        self.0.process().check()?;
        self.0.channel_as::<RemoteChannel>().map(RemoteChannel::watch).transpose()
    }

    /// The checkpoint that the device's server publishes to this token as `name`, if it does.
    pub fn published(&self, name: &str) -> Result<Option<Published>, Error> {
        self.0.process().check()?;
        RemoteStore::of(&self.0)?.map_or(Ok(None), |store| store.published(name))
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

    /// Shows the server its token from `file`, if that has one for it.
    pub fn token_file(self, file: &TokenFile) -> Self {
        match file.token_for(&self.host.0.address).cloned() {
            Some(token) => self.credential(token),
            None => self,
        }
    }

    /// Opens a session of its own, in which no read, sync or other wait lasts longer than `timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self.new_session()
    }

    /// Opens a session of its own, which is sure to outlive its link for `grace`, or for as long as
    /// the server allows. The default is the server's, usually 60 seconds.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.session.grace = Some(grace);
        self.new_session()
    }

    /// Opens a session of its own, which the server's status shows under the first 64 characters
    /// of `label`. The default is `TELETENSOR_LABEL`, or else the program's name.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.session.label = Some(label.into());
        self.new_session()
    }

    /// How long the connect may take. The default is 10 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.session.connect_timeout = timeout;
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

    /// Every device of the server, and what the server calls each. This one is connected now, and
    /// each other one on its first use.
    #[doc(hidden)]
    pub fn init_all(&self) -> Result<(Vec<Device>, Arc<[String]>), ConnectError> {
        let (first, labels) =
            blocking(self.connect(), "named workers need a program that can block")?;
        let device = |index| {
            if index == self.index {
                first.clone()
            } else {
                self.clone().device_index(index).unconnected()
            }
        };
        Ok(((0..labels.len()).map(device).collect(), labels))
    }

    pub(crate) fn unconnected(&self) -> Device {
        let channel = RemoteChannel::new(self.host.0.clone(), self.index, self.session.clone());
        Device(if self.new_session {
            RunnerClient::with_timeout(channel, self.timeout)
        } else {
            channel.into_shared()
        })
    }

    /// The device, and what the server calls each of its devices.
    pub(crate) fn connect(
        &self,
    ) -> impl Future<Output = Result<(Device, Arc<[String]>), ConnectError>> + Send + use<> {
        let device = self.unconnected();
        let labels = device.0.channel_as::<RemoteChannel>().map(RemoteChannel::connect);
        async move {
            let labels = labels.ok_or_else(|| ConnectError::invalid("the device is not remote"))?;
            Ok((device, labels.await?))
        }
    }
}

impl FromStr for RemoteOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (address, index) = Address::parse_device(text)?;
        let variable = |name| {
            std::env::var(name).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())
        };
        let mut options = Device::remote_options(&RemoteHost::at(address)).device_index(index);
        if let Some(token) = variable("TELETENSOR_TOKEN") {
            options = options.credential(token);
        }
        if let Some(path) = variable("TELETENSOR_TOKEN_FILE") {
            options = options.token_file(&TokenFile::read(path)?);
        }
        Ok(options)
    }
}

/// The device string, without the credential.
impl fmt::Display for RemoteOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.host.0.address.device_string(self.index))
    }
}
