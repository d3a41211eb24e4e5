//! What the commands that talk to a server share.

use std::path::PathBuf;

use anyhow::Result;
use teletensor::{RemoteOptions, TokenFile};

/// Where `serve` listens unless it is told otherwise.
pub const USUAL_SERVER: &str = "ws://127.0.0.1:3000";

#[derive(clap::Args)]
pub struct Tokens {
    /// A file with the token, or with lines of `SERVER TOKEN`
    /// [default: TELETENSOR_TOKEN_FILE, then TELETENSOR_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl Tokens {
    /// How to connect to the server of the device string `spec`.
    pub fn options(&self, spec: &str) -> Result<RemoteOptions> {
        let file = self.token_file.as_ref().map(TokenFile::read).transpose()?;
        Ok(spec.parse::<RemoteOptions>()?.token_file(&file.unwrap_or_default()))
    }
}
