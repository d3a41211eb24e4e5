//! A server and the credential for it, and the handshake with it.

use std::time::Duration;

use tensor_comm::{Address, Credential, Link};
use tensor_protocol::{ConnectError, HandshakeReply, Purpose, ServerStatus, dial};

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
        dial::detached(async move {
            match target.connect(Purpose::Status, Self::CONNECT_TIMEOUT).await? {
                (_, HandshakeReply::Report { json }) => {
                    ServerStatus::from_json(&json).map_err(|_| target.not_a_server())
                }
                _ => Err(target.not_a_server()),
            }
        })
    }

    /// Opens a link and shakes hands. A refusal is an error.
    pub(crate) async fn connect(
        &self,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<(Link, HandshakeReply), ConnectError> {
        let index = if let Purpose::Session { device, .. } = purpose { device as usize } else { 0 };
        dial::accepted(&self.address, index, self.handshake(purpose, timeout).await?)
    }

    /// Opens a link, and gives the server's reply, whatever that is.
    pub(crate) async fn handshake(
        &self,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<(Link, HandshakeReply), ConnectError> {
        let connector = self.address.connector().map_err(ConnectError::invalid)?;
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
        #[cfg(not(target_family = "wasm"))]
        let opening = tensor_comm::token_drop::connect(&*connector, self.credential.clone());
        #[cfg(target_family = "wasm")]
        let opening = async {
            Ok((connector.connect(tensor_comm::DialRule::Any).await?, self.credential.clone()))
        };
        dial::handshake(&self.address, opening, purpose, timeout).await
    }

    pub(crate) fn not_a_server(&self) -> ConnectError {
        ConnectError::not_a_server(&self.address)
    }
}
