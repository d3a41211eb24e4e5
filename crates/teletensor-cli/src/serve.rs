//! `teletensor serve`.

mod access;
mod hosted;
mod identity;
mod limits;
pub mod log;
pub mod origins;
pub mod output;
pub mod paste;
pub mod tls;
mod transports;

use std::path::PathBuf;

use anyhow::Result;
use teletensor::{Announcement, RemoteServer};

use crate::DeviceFamily;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    hosted: hosted::Hosted,
    /// A TOML file of settings, each named as its flag is; a flag that is given too wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The name by which clients' worker lists know this server
    #[arg(long, requires = "announce")]
    name: Option<String>,
    /// A folder in which to list this server while it runs, for `file://FOLDER`
    #[arg(long, value_name = "DIR", requires = "name")]
    announce: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Transports")]
    transports: transports::Transports,
    #[command(flatten, next_help_heading = "Who gets in")]
    access: access::Access,
    #[command(flatten, next_help_heading = "Limits")]
    limits: limits::LimitFlags,
    #[command(flatten, next_help_heading = "Weight store")]
    store: crate::store::Location,
    /// Keep no weights on disk
    #[arg(long, conflicts_with_all = ["store", "store_limit"])]
    no_store: bool,
    #[command(flatten, next_help_heading = "Log")]
    log: log::Log,
}

pub fn run(arguments: &Arguments, families: &[DeviceFamily]) -> Result<()> {
    let log = arguments.log.start()?;
    // Each link takes a file, and macOS starts a process with a limit of 256.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    let devices = arguments.hosted.open(families)?;
    let mut server =
        RemoteServer::new(&devices).with_limits(arguments.limits.limits()).stop_on_signal();
    match (!arguments.no_store).then(|| arguments.store.open()) {
        Some(Ok(store)) => server = server.with_store(store),
        Some(Err(error)) if arguments.store.is_given() => return Err(error),
        Some(Err(error)) => tracing::warn!("weights are not kept: {error:#}"),
        None => {}
    }
    let name = arguments.name.as_deref().or(arguments.transports.distinct_port());
    let (server, _identity_lock) = arguments.transports.configure(server, name)?;
    let (server, made_token) =
        arguments.access.configure(server, arguments.transports.reach_beyond_loopback())?;
    let server = server.start()?;
    let strings = server.device_strings();
    let announce = arguments.announce.as_ref().zip(arguments.name.as_ref());
    let _announcement =
        announce.map(|(folder, name)| Announcement::new(folder, name, strings)).transpose()?;

    for (index, device) in devices.into_iter().enumerate() {
        tracing::info!("device {index}: {device}, {}", device.name()?);
    }
    if let Some(url) = server.http_url() {
        tracing::info!("the live page is at {url}");
    }
    log.flush();
    // One write, so that a program which reads up to its line and closes the pipe breaks nothing.
    let mut text: String =
        strings.iter().map(|string| format!("TELETENSOR_DEVICE={string}\n")).collect();
    if let Some(token) = made_token {
        text += &token.how_to_connect(arguments.transports.for_other_machines(strings));
    } else if let Some(token) = server.token() {
        text += &paste::run_token(token, server.token_file());
    }
    output::print(text)?;
    server.wait();
    Ok(())
}
