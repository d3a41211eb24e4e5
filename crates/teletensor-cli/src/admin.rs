//! `teletensor token` and `teletensor kill`.

use std::io::Write;

use anyhow::Result;
use teletensor::{Admin, TokenInfo};

use crate::table;

#[derive(clap::Args)]
pub struct Server {
    /// The server's device string
    #[arg(
        long,
        value_name = "SPEC",
        env = "TELETENSOR_DEVICE",
        default_value = crate::client::USUAL_SERVER
    )]
    server: String,
    #[command(flatten)]
    tokens: crate::client::Tokens,
}

impl Server {
    fn admin(&self) -> Result<Admin> {
        Ok(self.tokens.options(&self.server)?.host().admin())
    }
}

#[derive(clap::Subcommand)]
pub enum Token {
    /// Make a token, and print it this once
    Add {
        /// What the status and the log call it
        name: String,
        /// Let it see every session, and manage tokens and sessions
        #[arg(long)]
        admin: bool,
        /// The indices of the devices that it is good for [default: all]
        #[arg(long, value_name = "N,N…", value_delimiter = ',')]
        devices: Option<Vec<usize>>,
        #[command(flatten)]
        server: Server,
    },
    /// List the tokens' names
    List {
        #[command(flatten)]
        server: Server,
    },
    /// End a token for good, and its sessions with it
    Revoke {
        /// Its name
        name: String,
        #[command(flatten)]
        server: Server,
    },
}

#[derive(clap::Args)]
pub struct Kill {
    /// The session's number, as `teletensor status` shows it
    session: u64,
    #[command(flatten)]
    server: Server,
}

pub fn token(command: &Token, out: &mut impl Write) -> Result<()> {
    match command {
        Token::Add { name, admin, devices, server } => {
            let mut info = TokenInfo::new(name);
            (info.admin, info.devices) = (*admin, devices.clone());
            let token = server.admin()?.add_token(&info)?;
            let note =
                format!("This token is {name}'s TELETENSOR_TOKEN. It cannot be shown again.");
            let _ = writeln!(std::io::stderr(), "{note}");
            writeln!(out, "{}", String::from_utf8_lossy(token.expose()))?;
        }
        Token::List { server } => {
            let rows = server.admin()?.tokens()?.into_iter().map(
                |TokenInfo { name, admin, devices, .. }| {
                    let devices = devices
                        .map(|all| Vec::from_iter(all.iter().map(usize::to_string)).join(","));
                    [
                        name,
                        if admin { "admin" } else { "user" }.into(),
                        devices.unwrap_or("all".into()),
                    ]
                },
            );
            table::write(out, ["NAME", "ROLE", "DEVICES"], rows)?;
        }
        Token::Revoke { name, server } => {
            let sessions = server.admin()?.revoke_token(name)?;
            writeln!(out, "revoked {name}; sessions ended: {sessions}")?;
        }
    }
    Ok(())
}

pub fn kill(Kill { session, server }: &Kill, out: &mut impl Write) -> Result<()> {
    server.admin()?.kill_session(*session)?;
    Ok(writeln!(out, "ended session {session}")?)
}
