//! The flags that say which devices a server hosts.

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use teletensor::{CpuOptions, Device, GpuAdapter, GpuOptions};

use crate::device_family::family_of;
use crate::{DeviceFamily, DeviceRequest};

#[derive(clap::Args)]
pub struct Hosted {
    /// A device to host, such as cpu, wgpu:0 or torch:cuda:0; repeat it for more [default: every GPU, then cpu]
    #[arg(long = "device", value_name = "SPEC")]
    devices: Vec<String>,
    /// Kernel threads of a CPU device [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(1..=CpuOptions::MAX_THREADS as u64))]
    threads: Option<usize>,
    /// The memory that each device hands out, such as 8GiB [default: nine tenths of it]
    #[arg(long, value_name = "SIZE", value_parser = crate::units::size)]
    memory_limit: Option<u64>,
}

/// A device that the flags name.
#[derive(PartialEq)]
enum Named {
    /// The library's own, which is opened again with the flags' limits.
    BuiltIn(Device),
    /// One of a [`DeviceFamily`], which was given those limits.
    Provided(Device),
}

impl Hosted {
    pub fn open(&self, families: &[DeviceFamily]) -> Result<Vec<Device>> {
        let all: Vec<_> = if self.devices.is_empty() {
            self.default_devices(families)
        } else {
            self.devices.iter().map(|spec| self.find(spec, families)).collect::<Result<_>>()?
        };
        let open = |named: &Named| match named {
            Named::BuiltIn(device) => {
                self.limited(device, all.iter().filter(|it| *it == named).count())
            }
            Named::Provided(device) => Ok(device.clone()),
        };
        all.iter().map(open).collect()
    }

    fn find(&self, spec: &str, families: &[DeviceFamily]) -> Result<Named> {
        ensure!(
            !spec.contains("://"),
            "--device takes a device of this machine, such as cpu, and not a server"
        );
        let Some((family, name)) = family_of(spec, families)? else {
            return Ok(Named::BuiltIn(spec.parse()?));
        };
        let request =
            DeviceRequest { name, memory_limit: self.memory_limit, threads: self.threads };
        Ok(Named::Provided(family.open(request).with_context(|| format!("--device {spec}"))?))
    }

    /// The first family's accelerators, or else every GPU that is not software, and then the CPU.
    /// So no GPU is hosted twice. One that does not open leaves the others to serve.
    fn default_devices(&self, families: &[DeviceFamily]) -> Vec<Named> {
        let specs: Vec<_> = match families.iter().find_map(DeviceFamily::accelerators) {
            Some(all) => all.into_iter().map(|(spec, _)| spec).collect(),
            None => {
                let gpus = GpuAdapter::all().iter().enumerate().filter(|(_, it)| !it.is_software());
                gpus.map(|(index, _)| format!("wgpu:{index}")).collect()
            }
        };
        let open = |spec: &String| {
            let found = self.find(spec, families);
            found
                .inspect_err(|error| tracing::warn!("{spec} is left out: {}", error.root_cause()))
                .ok()
        };
        specs.iter().filter_map(open).chain([Named::BuiltIn(Device::cpu())]).collect()
    }

    /// `device` with the flags' limits. Hardware that is hosted several `times` has no more memory
    /// for that.
    fn limited(&self, device: &Device, times: usize) -> Result<Device> {
        let whole = device.memory()?.limit;
        let limit = self.memory_limit.unwrap_or(whole / times as u64);
        match device.to_string().strip_prefix("wgpu:") {
            Some(_) if limit == whole => Ok(device.clone()),
            Some(index) => {
                Ok(Device::wgpu_with(index.parse()?, &GpuOptions::default().memory_limit(limit))?)
            }
            None => {
                let mut options = CpuOptions::default().memory_limit(limit);
                if let Some(threads) = self.threads {
                    options = options.threads(threads);
                }
                Ok(Device::cpu_with(&options))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use teletensor::Error;

    use super::*;

    #[test]
    fn a_family_opens_its_devices_with_the_flags_and_in_their_order() {
        let given = Device::cpu_with(&CpuOptions::default());
        let opened = given.clone();
        let families = [DeviceFamily::new("torch", move |request| {
            assert_eq!((request.memory_limit, request.threads), (Some(1 << 20), Some(1)));
            match request.name {
                "cuda:0" => Ok(opened.clone()),
                other => Err(Error::invalid(format!("there is no {other}"))),
            }
        })];
        let open = |specs: &[&str]| {
            let devices = specs.iter().map(ToString::to_string).collect();
            Hosted { devices, threads: Some(1), memory_limit: Some(1 << 20) }.open(&families)
        };

        let devices = open(&["cpu", "torch:cuda:0"]).unwrap();
        assert_eq!(devices[0].memory().unwrap().limit, 1 << 20);
        assert_eq!(devices[1], given);
        let error = open(&["torch:mps"]).unwrap_err();
        assert_eq!(format!("{error:#}"), "--device torch:mps: there is no mps");
        assert!(open(&["torchy:cuda:0"]).unwrap_err().to_string().contains("names no device"));
    }

    #[test]
    fn accelerators_of_a_family_are_the_default_and_take_the_name_cuda() {
        let list = |name: &str| crate::Accelerator {
            name: name.into(),
            hardware: String::new(),
            api: String::new(),
            memory: 0,
        };
        let family = DeviceFamily::new("torch", |request| match request.name {
            "cuda:1" => Err(Error::invalid("it is busy")),
            name => Ok(Device::from_backend(name, CpuOptions::default().build())),
        });
        let families =
            [family
                .with_accelerators(move || Some(["cuda:0", "cuda:1", "cuda:2"].map(list).into()))];
        let open = |specs: &[&str], families: &[DeviceFamily]| {
            let devices = specs.iter().map(ToString::to_string).collect();
            let opened = Hosted { devices, threads: None, memory_limit: None }.open(families)?;
            anyhow::Ok(Vec::from_iter(opened.iter().map(Device::to_string)))
        };

        assert_eq!(open(&[], &families).unwrap(), ["cuda:0", "cuda:2", "cpu"]);
        assert_eq!(open(&["cuda:2"], &families).unwrap(), ["cuda:2"]);
        assert!(open(&["torch:cpu"], &[]).unwrap_err().to_string().contains("`pip install .`"));
    }
}
