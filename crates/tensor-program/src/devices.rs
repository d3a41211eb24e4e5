//! Opens the devices that a program's flags name, and profiles them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use teletensor::{
    ConnectionState, Device, Profile, RemoteOptions, RemoteServer, RunningServer, TokenFile,
};

use crate::output::log;

/// The devices that `specs` name, or else one on a server that this process starts.
pub fn connect(
    specs: &[String],
    token_file: Option<&Path>,
) -> Result<(Option<RunningServer>, Vec<Device>)> {
    let devices = open_devices(specs, token_file)?;
    devices.iter().try_for_each(report_trouble)?;
    if !devices.is_empty() {
        return Ok((None, devices));
    }
    let server = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0").start()?;
    let devices = open_devices(server.device_strings(), token_file)?;
    Ok((Some(server), devices))
}

/// The devices that `specs` name, which may be none. Each of a server has a new session.
pub fn open_devices(specs: &[String], token_file: Option<&Path>) -> Result<Vec<Device>> {
    let tokens = token_file.map(TokenFile::read).transpose()?.unwrap_or_default();
    let open = |spec: &String| {
        if spec.contains("://") {
            Ok(spec.parse::<RemoteOptions>()?.token_file(&tokens).new_session().init()?)
        } else {
            Ok(spec.parse()?)
        }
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
    Ok(devices)
}

/// Says so when the link to `device` stays down for a while, or when its server is shutting down.
fn report_trouble(device: &Device) -> Result<()> {
    const GRACE_PERIOD: Duration = Duration::from_secs(3);
    let Some(mut watch) = device.watch_connection()? else { return Ok(()) };
    let name = format!("{device:.48}");
    std::thread::spawn(move || {
        let mut state = watch.state();
        let mut was_told = false;
        loop {
            match &state {
                ConnectionState::Ended(_) => return,
                ConnectionState::Reconnecting { cause, .. } => match watch.wait(GRACE_PERIOD) {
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

/// Runs `work` while each of `devices` is profiled, on one time line.
pub fn profiled<T>(devices: &[Device], work: impl FnOnce() -> T) -> Result<(T, Option<Profile>)> {
    let Some((first, others)) = devices.split_first() else { return Ok((work(), None)) };
    let (inner, mut profile) = first.profile(|| profiled(others, work))?;
    let (output, rest) = inner?;
    if let Some(rest) = rest {
        profile.join(rest);
    }
    Ok((output, Some(profile)))
}
