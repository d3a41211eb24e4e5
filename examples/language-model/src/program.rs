//! What the example programs share: finding their devices, and how they end.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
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
                    None => eprintln!("{name}: {cause}; trying to reconnect"),
                },
                ConnectionState::Draining { deadline, .. }
                    if !std::mem::replace(&mut was_told, true) =>
                {
                    let left = deadline.saturating_duration_since(std::time::Instant::now());
                    eprintln!("{name}: the server shuts down in {left:.0?}");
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

/// Prints a failure as one line.
pub fn exit_code(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
    ExitCode::FAILURE
}
