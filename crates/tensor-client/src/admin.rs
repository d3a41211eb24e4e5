//! What an admin does to a running server.

use serde::de::DeserializeOwned;
use tensor_comm::Credential;
use tensor_ir::{Result, printable};
use tensor_protocol::dial::detached;
use tensor_protocol::{Command, ConnectError, HandshakeReply, Purpose, Refusal, TokenInfo};

use crate::Target;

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
        let TokenInfo { name, admin, devices, .. } = token.clone();
        self.run::<String>(Command::AddToken { name: short(&name), admin, devices })
            .map(|it| printable(&it).into())
    }

    /// The tokens that let a client in.
    pub fn tokens(&self) -> Result<Vec<TokenInfo>> {
        let mut tokens: Vec<TokenInfo> = self.run(Command::ListTokens)?;
        for token in &mut tokens {
            token.name = printable(&token.name);
        }
        Ok(tokens)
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
        let reply = detached(async move {
            Ok(target.handshake(Purpose::Admin { command }, Target::CONNECT_TIMEOUT).await?.1)
        });
        match tensor_platform::block_on(reply, None, "manage the server from a native program")?? {
            HandshakeReply::Report { json } => {
                serde_json::from_str(&json).map_err(|_| self.0.not_a_server().into())
            }
            HandshakeReply::Refused { refusal: Refusal::Failed { cause } } => Err(cause),
            HandshakeReply::Refused { refusal } => {
                Err(ConnectError::from_refusal(&self.0.address.to_string(), 0, refusal).into())
            }
            _ => Err(self.0.not_a_server().into()),
        }
    }
}

/// As much of `name` as fits a handshake. A name that long is refused or unknown in any case.
fn short(name: &str) -> String {
    name.chars().take(4 * TokenInfo::NAME_LEN).collect()
}
