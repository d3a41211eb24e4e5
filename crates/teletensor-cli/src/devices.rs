//! `teletensor devices`.

use std::io::Write;

use anyhow::Result;
use teletensor::{Device, DeviceStatus, GpuAdapter, RemoteOptions};

use crate::device_family::family_of;
use crate::table::{self, bytes};
use crate::{DeviceFamily, DeviceRequest};

const LOCAL_COLUMNS: [&str; 5] = ["DEVICE", "NAME", "API", "MEMORY", ""];

#[derive(clap::Args)]
pub struct Arguments {
    /// A server's device string, such as ws://127.0.0.1:3000; without it, this machine
    #[arg(value_name = "SPEC")]
    server: Option<String>,
    #[command(flatten)]
    tokens: crate::client::Tokens,
}

pub fn run(arguments: &Arguments, families: &[DeviceFamily], out: &mut impl Write) -> Result<()> {
    let only = match &arguments.server {
        Some(server) if server.contains("://") => {
            let options = arguments.tokens.options(server)?;
            return write_remote(out, &options, &options.host().status()?.devices);
        }
        Some(local) => match family_of(local, families)? {
            Some((family, name)) => {
                let device =
                    family.open(DeviceRequest { name, memory_limit: None, threads: None })?;
                let (name, limit) = (device.name()?.to_owned(), device.memory()?.limit);
                let row =
                    [local.clone(), name, String::new(), bytes(limit / 9 * 10), String::new()];
                return Ok(table::write(out, LOCAL_COLUMNS, [row])?);
            }
            None => Some(local.parse::<Device>()?.to_string()),
        },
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
    for (spec, it) in families.iter().filter_map(DeviceFamily::accelerators).flatten() {
        let note = it.name.starts_with("cuda:").then(|| format!("also {}", it.name));
        rows.push([spec, it.hardware, it.api, bytes(it.memory), note.unwrap_or_default()]);
    }
    let is_cuda_taken = families.iter().any(DeviceFamily::has_cuda);
    for (index, adapter) in GpuAdapter::all().iter().enumerate() {
        let note = match adapter.cuda_index().filter(|_| !is_cuda_taken) {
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
    Ok(table::write(out, LOCAL_COLUMNS, rows)?)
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
