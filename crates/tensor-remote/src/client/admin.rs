//! What an admin does to a running server.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tensor_ir::{Result, printable};
use tensor_router::platform;

use super::detached;
use crate::protocol::{Command, Purpose, Refusal, Verdict};
use crate::{ConnectError, Credential, Target};

/// What a token may do. It is not the token itself, which no server keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TokenInfo {
    /// The name by which the status and the log know it.
    pub name: String,
    /// Whether it sees every session, and can manage tokens and sessions.
    pub admin: bool,
    /// The indices of the devices that it is good for; none for all.
    pub devices: Option<Vec<usize>>,
}

impl TokenInfo {
    /// The most characters of a name that an admin gives a token.
    #[doc(hidden)]
    pub const NAME_LEN: usize = 64;

    /// A token for every device, which is no admin's.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

impl From<&str> for TokenInfo {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

/// Manages a running server. Each call blocks, and needs an admin's token.
#[derive(Clone, Debug)]
pub struct Admin(Target);

impl Target {
    /// Manages the server, with this credential.
    pub fn admin(&self) -> Admin {
        Admin(self.clone())
    }
}

impl Admin {
    /// Makes a token. The server keeps only its hash, so it cannot be shown again.
    pub fn add_token(&self, token: &TokenInfo) -> Result<Credential> {
        let TokenInfo { name, admin, devices } = token.clone();
        self.run::<String>(Command::AddToken { name: short(&name), admin, devices })
            .map(|it| printable(&it).into())
    }

    /// The tokens that let a client in.
    pub fn tokens(&self) -> Result<Vec<TokenInfo>> {
        let tokens: Vec<TokenInfo> = self.run(Command::ListTokens)?;
        Ok(tokens.into_iter().map(|it| TokenInfo { name: printable(&it.name), ..it }).collect())
    }

    /// Ends a token for good, and its sessions with it. Returns how many those were.
    pub fn revoke_token(&self, name: &str) -> Result<usize> {
        self.run(Command::RevokeToken { name: short(name) })
    }

    /// Ends the session that has this number in the server's status.
    pub fn kill_session(&self, session: u64) -> Result<()> {
        self.run(Command::Kill { session })
    }

    fn run<T: DeserializeOwned>(&self, command: Command) -> Result<T> {
        let target = self.0.clone();
        let verdict = detached(async move {
            Ok(target.shake_hands(Purpose::Admin { command }, Target::CONNECT_TIMEOUT).await?.1)
        });
        match platform::block_on(verdict, None, "manage the server from a native program")?? {
            Verdict::Report { json } => {
                serde_json::from_str(&json).map_err(|_| self.0.stranger().into())
            }
            Verdict::Refused { refusal: Refusal::Failed { cause } } => Err(cause),
            Verdict::Refused { refusal } => {
                Err(ConnectError::from_refusal(&self.0.address.to_string(), 0, refusal).into())
            }
            _ => Err(self.0.stranger().into()),
        }
    }
}

/// As much of `name` as fits a handshake. A name that long is refused or unknown in any case.
fn short(name: &str) -> String {
    name.chars().take(4 * TokenInfo::NAME_LEN).collect()
}
