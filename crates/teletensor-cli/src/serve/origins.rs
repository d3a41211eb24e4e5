//! The flag that says which web pages may connect.

use anyhow::{Result, ensure};

#[derive(clap::Args)]
pub struct OriginFlags {
    /// A web origin whose pages may connect, such as https://example.org; repeat it for more
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
}

impl OriginFlags {
    pub fn allowed(&self) -> Result<&[String]> {
        for origin in &self.allow_origin {
            let host = origin.split_once("://").map(|(_, host)| host.trim_end_matches('/'));
            let is_origin = host.is_some_and(|host| !host.is_empty() && !host.contains(['/', '*']));
            ensure!(
                is_origin,
                "--allow-origin {origin:?} is no origin; write a scheme and a host, such as https://example.org"
            );
        }
        Ok(&self.allow_origin)
    }
}
