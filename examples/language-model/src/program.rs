//! What the example programs share: finding their devices, and how they end.

use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use teletensor::{ConnectionState, Device, RemoteOptions, RemoteServer, RunningServer, TokenFile};

/// The devices that `specs` name, or else one on a server that this process starts.
pub fn connect(
    specs: &[String],
    token_file: Option<&Path>,
) -> Result<(Option<RunningServer>, Vec<Device>)> {
    let tokens = token_file.map(TokenFile::read).transpose()?.unwrap_or_default();
    let open = |spec: &String| match spec.contains("://") {
        true => Ok(spec.parse::<RemoteOptions>()?.token_file(&tokens).init()?),
        false => Ok(spec.parse()?),
    };
    let devices = specs
        .iter()
        .filter(|spec| !spec.trim().is_empty())
        .map(open)
        .collect::<Result<Vec<Device>>>()?;
    for (index, device) in devices.iter().enumerate() {
        for earlier in &devices[..index] {
            ensure!(
                !device.is_same_device(earlier)?,
                "one device is given twice, as {earlier} and as {device}"
            );
        }
    }
    devices.iter().try_for_each(report_trouble)?;
    if !devices.is_empty() {
        return Ok((None, devices));
    }
    let server = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0").start()?;
    let devices = server.device_strings().iter().map(open).collect::<Result<_>>()?;
    Ok((Some(server), devices))
}

/// Says so when the link to `device` stays down for a while, or when its server is shutting down.
fn report_trouble(device: &Device) -> Result<()> {
    const WHILE: Duration = Duration::from_secs(3);
    let (Some(mut watch), name) = (device.watch_connection()?, format!("{device:.48}")) else {
        return Ok(());
    };
    std::thread::spawn(move || {
        let (mut state, mut was_told) = (watch.state(), false);
        loop {
            match &state {
                ConnectionState::Ended(_) => return,
                ConnectionState::Reconnecting { cause, .. } => match watch.wait(WHILE) {
                    Some(next) => {
                        state = next;
                        continue;
                    }
                    None => log(format_args!("{name}: {cause}; trying to reconnect")),
                },
                ConnectionState::Draining { deadline, .. }
                    if !std::mem::replace(&mut was_told, true) =>
                {
                    let left = deadline.saturating_duration_since(std::time::Instant::now());
                    log(format_args!("{name}: the server shuts down in {left:.0?}"));
                }
                _ => {}
            }
            state = watch.wait(Duration::MAX).unwrap_or(state);
        }
    });
    Ok(())
}

/// Parses a flag's number, which must not be negative.
pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|value| (0.0..=1e6).contains(value))
        .ok_or("give a number from 0 up, such as 0.7")
}

/// Writes a line to standard error. If nobody reads that, the work goes on without it.
pub fn log(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// The reader of standard output has gone, as `head` does when it has enough.
#[derive(Debug)]
struct OutputClosed;

impl Display for OutputClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for OutputClosed {}

/// Writes to standard output at once. If that is a closed pipe, [`exit_code`] keeps quiet about the error.
pub fn print(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints a failure as one line.
pub fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // What a shell reports for a program that SIGPIPE ended.
        Err(error) if error.is::<OutputClosed>() => ExitCode::from(141),
        Err(error) => {
            log(format_args!("error: {}", format!("{error:#}").replace(char::is_control, " ")));
            ExitCode::FAILURE
        }
    }
}
