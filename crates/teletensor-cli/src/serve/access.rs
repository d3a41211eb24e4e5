//! The flags that say who gets in, and whom the server may dial.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use teletensor::{Credential, PeerPolicy, RemoteServer, TokenAuthorizer};
use tensor_platform::home;

use super::paste::MadeToken;

#[derive(clap::Args)]
pub struct Access {
    /// A file that is one token, or whose lines are `NAME TOKEN [admin] [devices=0,2]`
    /// [default: TELETENSOR_TOKEN; without that, the server makes a token, and only its own user gets in]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Where the hashes of tokens that admins add and revoke are kept [default: in TELETENSOR_HOME]
    #[arg(long, value_name = "FILE", conflicts_with = "open")]
    saved_tokens: Option<PathBuf>,
    /// Let in anyone who can reach the server, this machine's other users too, without a token
    #[arg(long, conflicts_with = "token_file")]
    open: bool,
    #[command(flatten)]
    origins: super::origins::OriginFlags,
    /// The servers that this one may dial to fetch a client's tensor: any, none, or device strings.
    /// With any, one on loopback is dialled only for a client that is on loopback
    #[arg(long, value_name = "any|none|SPEC,…", value_delimiter = ',', default_value = "any")]
    peers: Vec<String>,
}

impl Access {
    /// The server with its rules. One that is `exposed` to other machines and has no token gets one
    /// that outlasts the run, because those clients cannot find a new one by themselves.
    pub fn configure(
        &self,
        mut server: RemoteServer,
        exposed: bool,
    ) -> Result<(RemoteServer, Option<MadeToken>)> {
        for origin in self.origins.allowed()? {
            server = server.with_allowed_origin(origin);
        }
        server = server.with_peers(match &self.peers[..] {
            [word] if word == "any" => PeerPolicy::any(),
            [word] if word == "none" => PeerPolicy::none(),
            listed => PeerPolicy::only(listed).context("--peers")?,
        });
        let given = std::env::var("TELETENSOR_TOKEN")
            .ok()
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        ensure!(
            given.as_ref().is_none_or(|token| token.len() <= Credential::MAX_LEN),
            "TELETENSOR_TOKEN has more than {} bytes",
            Credential::MAX_LEN
        );
        if self.token_file.is_none() && std::env::var_os("TELETENSOR_TOKEN_FILE").is_some() {
            tracing::warn!("only clients read TELETENSOR_TOKEN_FILE; a server takes --token-file");
        }
        let (tokens, made) = match (&self.token_file, given) {
            _ if self.open => return Ok((server.open_to_anyone(), None)),
            (Some(path), _) => (TokenAuthorizer::from_file(path)?, None),
            (None, Some(token)) => (TokenAuthorizer::new(token), None),
            (None, None) if exposed || self.saved_tokens.is_some() => {
                let path = home::file("token")?;
                let token = Credential::load_or_create(&path)?;
                (TokenAuthorizer::new(token.clone()), Some(MadeToken(token, path)))
            }
            (None, None) => return Ok((server, None)),
        };
        let saved = self.saved_tokens.clone().map_or_else(|| home::file("tokens.json"), Ok)?;
        let tokens = tokens.saved_in(saved)?;
        // The token that the server made may have been revoked since.
        let made = made.filter(|MadeToken(token, _)| tokens.knows(token));
        if let Some(MadeToken(token, _)) = &made {
            server = server.with_owner_token(token.clone());
        }
        Ok((server.with_authorizer(tokens), made))
    }
}
