//! A server and the credential for it, and the handshake with it.

use std::time::Duration;

#[cfg(any(feature = "server", target_family = "wasm"))]
use tensor_comm::DialRule;
use tensor_comm::{Link, LinkError};
use tensor_router::platform;

use super::detached;
use crate::protocol::{Hello, Purpose, VERDICT_LIMIT, Verdict, Versions};
use crate::{Address, ConnectError, Credential, ServerStatus};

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
                (_, Verdict::Report { json }) => {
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
        let index = if let Purpose::Session { device, .. } = purpose { device as usize } else { 0 };
        self.agreed(index, self.shake_hands(purpose, timeout).await?)
    }

    /// As [`greet`](Self::greet), for a server that dials what a client has named.
    #[cfg(feature = "server")]
    pub(crate) async fn greet_for_client(
        &self,
        purpose: Purpose,
        rule: DialRule,
        timeout: Duration,
    ) -> Result<(Link, Verdict), ConnectError> {
        let connector = self.address.connector.clone()?;
        let opening = async { Ok((connector.connect(rule).await?, None)) };
        self.agreed(0, self.say_hello(opening, purpose, timeout).await?)
    }

    fn agreed(
        &self,
        index: usize,
        answer: (Link, Verdict),
    ) -> Result<(Link, Verdict), ConnectError> {
        match answer {
            (_, Verdict::Refused { refusal }) => {
                Err(ConnectError::from_refusal(&self.address.to_string(), index, refusal))
            }
            agreed => Ok(agreed),
        }
    }

    /// Opens a link, and gives the server's verdict, whatever that is.
    pub(crate) async fn shake_hands(
        &self,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<(Link, Verdict), ConnectError> {
        let connector = self.address.connector.clone()?;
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
        let opening = crate::token_drop::connect(&*connector, self.credential.clone());
        #[cfg(target_family = "wasm")]
        let opening =
            async { Ok((connector.connect(DialRule::Any).await?, self.credential.clone())) };
        self.say_hello(opening, purpose, timeout).await
    }

    /// Shakes hands on the link of `opening`, with the credential that comes with it.
    async fn say_hello(
        &self,
        opening: impl Future<Output = Result<(Link, Option<Credential>), LinkError>>,
        purpose: Purpose,
        timeout: Duration,
    ) -> Result<(Link, Verdict), ConnectError> {
        let host = &self.address.to_string();
        let handshake = async {
            let (mut link, credential) =
                opening.await.map_err(|e| ConnectError::from_link(host, e))?;
            let hello = Hello { credential, features: Vec::new(), purpose };
            let broken = |cause| ConnectError::unreachable(host, cause);
            link.send(hello.encode(Versions::OURS)).await.map_err(broken)?;
            let verdict = Verdict::decode(&link.receive(VERDICT_LIMIT).await.map_err(broken)?);
            Ok((link, verdict.ok_or_else(|| self.stranger())?))
        };
        let late = || ConnectError::TimedOut {
            host: host.clone(),
            after: timeout,
            hint: self.address.hint,
        };
        platform::within(timeout, handshake).await.ok_or_else(late)?
    }

    pub(crate) fn stranger(&self) -> ConnectError {
        ConnectError::unreachable(
            &self.address.to_string(),
            "what answers is not a Teletensor server",
        )
    }
}
