//! A server and the credential for it, and the handshake with it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use tensor_comm::{Connector, Link};
use tensor_router::platform;

use super::detached;
use crate::protocol::{Hello, Purpose, VERDICT_LIMIT, Verdict, Versions};
use crate::{ConnectError, Credential, ServerStatus};

/// Where a server is. Two addresses are equal if they display alike.
#[derive(Clone)]
pub struct Address {
    text: String,
    /// An address that is malformed says so when it is connected to.
    connector: Result<Arc<dyn Connector>, ConnectError>,
}

impl Address {
    /// The server that `connector` reaches, named `text`.
    pub fn custom(text: &str, connector: impl Connector + 'static) -> Self {
        Self { text: text.into(), connector: Ok(Arc::new(connector)) }
    }

    /// The server at `ws://host:port`.
    #[cfg(all(feature = "websocket", not(target_family = "wasm")))]
    pub fn websocket(url: &str) -> Self {
        match url.parse::<tensor_comm::websocket::WebSocketUrl>() {
            Ok(url) => Self::custom(&url.to_string(), url),
            Err(cause) => Self::malformed(url, format_args!("{cause}; write ws://HOST:PORT")),
        }
    }

    /// The string that names device `index` here.
    pub fn device_string(&self, index: usize) -> String {
        let joint = if self.text.contains('?') { '&' } else { '?' };
        if index == 0 { self.text.clone() } else { format!("{self}{joint}device={index}") }
    }

    /// An address that fails to connect, with `cause`.
    pub fn malformed(text: &str, cause: impl fmt::Display) -> Self {
        // What stands before an `@` or after a `?` may be a secret.
        let text =
            text.split('?').next().and_then(|start| start.rsplit('@').next()).unwrap_or_default();
        let error =
            ConnectError::invalid(format_args!("the address {text:?} is malformed: {cause}"));
        Self { text: tensor_ir::printable(text), connector: Err(error) }
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text && self.connector.is_ok() == other.connector.is_ok()
    }
}

impl Eq for Address {}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// A server and the credential for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// Where it is.
    pub address: Address,
    /// What lets this client in.
    pub credential: Option<Credential>,
}

impl Target {
    /// How long a connect may take, unless another limit is given.
    pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

    /// Asks the server for its status, without opening a session.
    pub fn status(
        &self,
    ) -> impl Future<Output = Result<ServerStatus, ConnectError>> + Send + use<> {
        let target = self.clone();
        detached(async move {
            match target.greet(Purpose::Status, Self::CONNECT_TIMEOUT).await? {
                (_, Verdict::Status { json }) => {
                    ServerStatus::from_json(&json).map_err(|_| target.stranger())
                }
                _ => Err(target.stranger()),
            }
        })
    }

    /// Opens a link and shakes hands. A refusal is an error.
    pub(crate) async fn greet(
        &self,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<(Link, Verdict), ConnectError> {
        let (host, connector) = (&self.address.text, self.address.connector.clone()?);
        if self
            .credential
            .as_ref()
            .is_some_and(|secret| secret.expose().len() > Credential::MAX_LEN)
        {
            return Err(ConnectError::invalid(format_args!(
                "a token has at most {} bytes",
                Credential::MAX_LEN
            )));
        }
        let index = if let Purpose::Session { device, .. } = purpose { device as usize } else { 0 };
        let hello = Hello { credential: self.credential.clone(), features: Vec::new(), purpose };
        let handshake = async {
            let mut link =
                connector.connect().await.map_err(|e| ConnectError::from_link(host, e))?;
            let broken = |cause| ConnectError::unreachable(host, cause);
            link.send(hello.encode(Versions::OURS)).await.map_err(broken)?;
            match Verdict::decode(&link.receive(VERDICT_LIMIT).await.map_err(broken)?) {
                Some(Verdict::Refused { refusal }) => {
                    Err(ConnectError::from_refusal(host, index, refusal))
                }
                Some(verdict) => Ok((link, verdict)),
                None => Err(self.stranger()),
            }
        };
        let late = || ConnectError::TimedOut { host: host.clone(), after: timeout };
        platform::within(timeout, handshake).await.ok_or_else(late)?
    }

    pub(crate) fn stranger(&self) -> ConnectError {
        ConnectError::unreachable(&self.address.text, "what answers is not a Teletensor server")
    }
}
