//! `teletensor devices`.

use std::io::Write;

use anyhow::Result;
use teletensor::{Device, DeviceStatus, DeviceType, RemoteOptions};

use crate::table::{self, bytes};

const TITLES: [&str; 4] = ["DEVICE", "NAME", "MEMORY USED", "LIMIT"];

#[derive(clap::Args)]
pub struct Arguments {
    /// A server's device string, such as ws://127.0.0.1:3000; without it, this machine
    #[arg(value_name = "SPEC")]
    server: Option<String>,
    #[command(flatten)]
    tokens: crate::client::Tokens,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let devices: Vec<Device> = match &arguments.server {
        Some(server) if server.contains("://") => {
            let options = arguments.tokens.options(server)?;
            return write_remote(out, &options, &options.host().status()?.devices);
        }
        Some(local) => vec![local.parse()?],
        None => Device::enumerate(DeviceType::Cpu).into(),
    };
    let row = |device: &Device| {
        let memory = device.memory()?;
        Ok([device.to_string(), device.name()?.to_owned(), bytes(memory.used), bytes(memory.limit)])
    };
    Ok(table::write(out, TITLES, devices.iter().map(row).collect::<Result<Vec<_>>>()?)?)
}

/// Lists a server's devices, each with the string that reaches it.
pub fn write_remote(
    out: &mut impl Write,
    server: &RemoteOptions,
    devices: &[DeviceStatus],
) -> Result<()> {
    let row = |(index, device): (usize, &DeviceStatus)| {
        let string = server.clone().device_index(index).to_string();
        [
            string,
            device.name.clone(),
            bytes(device.memory_used_bytes),
            bytes(device.memory_limit_bytes),
        ]
    };
    Ok(table::write(out, TITLES, devices.iter().enumerate().map(row))?)
}
