//! The flags that say which devices a server hosts.

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use teletensor::{CpuOptions, Device, GpuAdapter, GpuOptions};

#[derive(clap::Args)]
pub struct Hosted {
    /// A device to host, such as cpu or wgpu:0; repeat it for more [default: every graphics card, then cpu]
    #[arg(long = "device", value_name = "SPEC")]
    devices: Vec<String>,
    /// Kernel threads of a CPU device [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..=CpuOptions::MAX_THREADS as u64))]
    threads: Option<usize>,
    /// The memory that each device hands out, such as 8GiB [default: nine tenths of it]
    #[arg(long, value_name = "SIZE", value_parser = crate::units::size)]
    memory_limit: Option<u64>,
}

impl Hosted {
    pub fn open(&self) -> Result<Vec<Device>> {
        let named = self.named()?;
        let open = |device: &Device| {
            // Hardware that is hosted twice has no more memory for that.
            let share =
                device.memory()?.limit / named.iter().filter(|it| *it == device).count() as u64;
            let limit = self.memory_limit.unwrap_or(share);
            Ok(match device.to_string().strip_prefix("wgpu:") {
                Some(_) if limit == device.memory()?.limit => device.clone(),
                Some(index) => {
                    Device::wgpu_with(index.parse()?, &GpuOptions::default().memory_limit(limit))?
                }
                None => Device::cpu_with(
                    &self
                        .threads
                        .into_iter()
                        .fold(CpuOptions::default(), CpuOptions::threads)
                        .memory_limit(limit),
                ),
            })
        };
        named.iter().map(open).collect()
    }

    fn named(&self) -> Result<Vec<Device>> {
        if self.devices.is_empty() {
            // A card that does not open leaves the others to serve.
            let cards =
                GpuAdapter::all().iter().enumerate().filter(|(_, adapter)| !adapter.is_software());
            let cards = cards.filter_map(|(index, _)| {
                Device::wgpu(index)
                    .inspect_err(|error| tracing::warn!("wgpu:{index} is left out: {error}"))
                    .ok()
            });
            return Ok(cards.chain([Device::cpu()]).collect());
        }
        let parse = |spec: &String| {
            ensure!(
                !spec.contains("://"),
                "--device takes a device of this machine, such as cpu, and not a server"
            );
            Ok(spec.parse()?)
        };
        self.devices.iter().map(parse).collect()
    }
}
