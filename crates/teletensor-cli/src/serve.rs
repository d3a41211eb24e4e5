//! `teletensor serve`.

mod access;
mod home;
mod hosted;
mod transports;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use teletensor::{Announcement, RemoteServer};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    hosted: hosted::Hosted,
    /// How many sessions may be open at once
    #[arg(long, value_name = "N", default_value_t = RemoteServer::DEFAULT_MAX_SESSIONS)]
    max_sessions: usize,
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
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false);
    log.finish().with(Targets::new().with_target("tensor_remote", Level::INFO)).init();

    let devices = arguments.hosted.open()?;
    let server =
        RemoteServer::new(&devices).with_max_sessions(arguments.max_sessions).stop_on_signal();
    let (server, _identity_lock) =
        arguments.transports.configure(server, arguments.name.as_deref())?;
    let (server, made_token) =
        arguments.access.configure(server, arguments.transports.reach_beyond_loopback())?;
    let server = server.start()?;
    let strings = server.device_strings();
    let announce = arguments.announce.as_ref().zip(arguments.name.as_ref());
    let _announcement =
        announce.map(|(folder, name)| Announcement::new(folder, name, strings)).transpose()?;

    for (index, device) in devices.into_iter().enumerate() {
        writeln!(std::io::stderr(), "device {index}: {device}, {}", device.name()?)?;
    }
    // One write, so that a program which reads up to its line and closes the pipe breaks nothing.
    let mut text: String =
        strings.iter().map(|string| format!("TELETENSOR_DEVICE={string}\n")).collect();
    if let Some(token) = made_token {
        text += &token.how_to_connect(arguments.transports.for_other_machines(strings));
    }
    out.write_all(text.as_bytes())?;
    server.wait();
    Ok(())
}
