//! `teletensor devices`.

use std::io::Write;

use anyhow::Result;
use teletensor::{Device, DeviceStatus, GpuAdapter, RemoteOptions};

use crate::table::{self, bytes};

#[derive(clap::Args)]
pub struct Arguments {
    /// A server's device string, such as ws://127.0.0.1:3000; without it, this machine
    #[arg(value_name = "SPEC")]
    server: Option<String>,
    #[command(flatten)]
    tokens: crate::client::Tokens,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let only = match &arguments.server {
        Some(server) if server.contains("://") => {
            let options = arguments.tokens.options(server)?;
            return write_remote(out, &options, &options.host().status()?.devices);
        }
        Some(local) => Some(local.parse::<Device>()?.to_string()),
        None => None,
    };
    let cpu = Device::cpu();
    let mut rows = vec![[
        "cpu".into(),
        cpu.name()?.to_owned(),
        String::new(),
        bytes(cpu.memory()?.limit / 9 * 10),
        String::new(),
    ]];
    for (index, adapter) in GpuAdapter::all().iter().enumerate() {
        let note = match adapter.cuda_index() {
            Some(number) => format!("also cuda:{number}"),
            None if adapter.is_software() => "software: it runs on the CPU".into(),
            None => String::new(),
        };
        rows.push([
            format!("wgpu:{index}"),
            adapter.name().into(),
            adapter.api().into(),
            bytes(adapter.memory()),
            note,
        ]);
    }
    rows.retain(|row| only.as_ref().is_none_or(|name| row[0] == *name));
    Ok(table::write(out, ["DEVICE", "NAME", "API", "MEMORY", ""], rows)?)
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
    Ok(table::write(
        out,
        ["DEVICE", "NAME", "MEMORY USED", "LIMIT"],
        devices.iter().enumerate().map(row),
    )?)
}
