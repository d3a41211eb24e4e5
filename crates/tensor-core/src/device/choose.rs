//! Finds a device from a string, from the environment or by its type.

use std::str::FromStr;

use super::name::DeviceName;
use super::{Device, Devices, gpu};
use crate::{Error, ErrorKind, Result};

const DEVICE_VARIABLE: &str = "TELETENSOR_DEVICE";

/// A family of devices that [`Device::enumerate`] lists.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceType {
    /// This machine's CPU.
    Cpu,
    /// This machine's GPU adapters that open.
    Wgpu,
    /// The devices of a server.
    #[cfg(feature = "remote")]
    Remote(crate::RemoteHost),
}

pub(super) fn feature_off(what: &str, feature: &str) -> Error {
    let message = format!(
        "{what} needs teletensor's `{feature}` feature, which this program was built without"
    );
    Error::new(ErrorKind::Unsupported, message)
}

fn cpu() -> Result<Device> {
    #[cfg(feature = "cpu")]
    return Ok(Device::cpu());
    #[cfg(not(feature = "cpu"))]
    Err(feature_off("the device cpu", "cpu"))
}

impl Device {
    /// The device that `TELETENSOR_DEVICE` names, or else the best that is built in: a GPU,
    /// the CPU, or a GPU driver that runs on the CPU.
    pub fn from_env() -> Result<Self> {
        match std::env::var_os(DEVICE_VARIABLE).map(|text| text.to_string_lossy().into_owned()) {
            Some(text) if !text.trim().is_empty() => {
                text.parse().map_err(|e: Error| e.context(DEVICE_VARIABLE))
            }
            _ if gpu::has_gpu() || (cfg!(feature = "wgpu") && !cfg!(feature = "cpu")) => {
                Self::wgpu(0)
            }
            _ => cpu().map_err(|e| e.context(format_args!("{DEVICE_VARIABLE} is not set"))),
        }
    }

    /// Every device of a type; none if its feature is off.
    ///
    /// # Panics
    /// If a server cannot be reached. `RemoteHost::devices` returns that as an error.
    pub fn enumerate(device_type: DeviceType) -> Devices {
        match device_type {
            DeviceType::Cpu => Devices(cpu().into_iter().collect()),
            DeviceType::Wgpu => Devices((0..gpu::count()).flat_map(Self::wgpu).collect()),
            #[cfg(feature = "remote")]
            DeviceType::Remote(host) => host.devices().unwrap_or_else(|error| panic!("{error}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    /// Connects, if the string names a server, with the token that the environment has for it; see
    /// `RemoteOptions`.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.contains("://") {
            #[cfg(feature = "remote")]
            return Ok(text.parse::<crate::RemoteOptions>()?.init()?);
            #[cfg(not(feature = "remote"))]
            return Err(transport_off(text));
        }
        match text.parse()? {
            DeviceName::Cpu => cpu(),
            DeviceName::Wgpu(index) | DeviceName::Index(index) => Self::wgpu(index),
            DeviceName::Cuda(number) => Self::wgpu(gpu::index_of_cuda(number)?),
        }
    }
}

/// The error for a server's string, in a build without any transport.
#[cfg(not(feature = "remote"))]
fn transport_off(text: &str) -> Error {
    match text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase()).as_deref() {
        Some(scheme @ ("ws" | "wss")) => {
            feature_off(&format!("a {scheme}:// device"), "remote-websocket")
        }
        Some("iroh") => feature_off("an iroh:// device", "remote-iroh"),
        _ => Error::invalid("a server's device string starts with ws://, wss:// or iroh://"),
    }
}
