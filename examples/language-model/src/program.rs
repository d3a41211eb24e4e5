//! What the example programs share: finding their devices, and how they end.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use teletensor::{Device, RemoteOptions, RemoteServer, RunningServer, TokenFile};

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
    if !devices.is_empty() {
        return Ok((None, devices));
    }
    let server = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0").start()?;
    let devices = server.device_strings().iter().map(open).collect::<Result<_>>()?;
    Ok((Some(server), devices))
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
