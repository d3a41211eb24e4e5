//! `teletensor serve`.

use std::io::Write;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use teletensor::{CpuOptions, Device, RemoteServer};

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to take WebSocket links; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = RemoteServer::DEFAULT_ADDRESS)]
    listen: String,
    /// A device to host; repeat it for more [default: cpu]
    #[arg(long = "device", value_name = "SPEC")]
    devices: Vec<String>,
    /// Kernel threads of a CPU device [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..=CpuOptions::MAX_THREADS as u64))]
    threads: Option<usize>,
    /// The memory that each device hands out, such as 8GiB [default: nine tenths of it]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,
    /// How many sessions may be open at once
    #[arg(long, value_name = "N", default_value_t = RemoteServer::DEFAULT_MAX_SESSIONS)]
    max_sessions: usize,
}

impl Arguments {
    fn device(&self, spec: &str) -> Result<Device> {
        if spec.contains("://") {
            bail!("--device takes a device of this machine, such as cpu, and not a server");
        }
        let device: Device = spec.parse()?;
        if device != Device::cpu() {
            return Ok(device);
        }
        let mut options = CpuOptions::default();
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        if let Some(limit) = self.memory_limit {
            options = options.memory_limit(limit.as_u64());
        }
        Ok(Device::cpu_with(&options))
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let specs =
        if arguments.devices.is_empty() { &["cpu".to_owned()][..] } else { &arguments.devices };
    let devices = specs.iter().map(|spec| arguments.device(spec)).collect::<Result<Vec<_>>>()?;
    let server = RemoteServer::new(&devices)
        .with_websocket(&arguments.listen)
        .with_max_sessions(arguments.max_sessions)
        .stop_on_signal()
        .start()?;
    for (index, device) in devices.into_iter().enumerate() {
        writeln!(std::io::stderr(), "device {index}: {device}, {}", device.name()?)?;
    }
    for string in server.device_strings() {
        writeln!(out, "TELETENSOR_DEVICE={string}")?;
    }
    server.wait();
    Ok(())
}
