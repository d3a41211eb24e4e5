//! The short names of devices.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// A device of one machine, as people write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceName {
    /// `cpu`.
    Cpu,
    /// `wgpu:N`.
    Wgpu(usize),
    /// `cuda:N`.
    Cuda(usize),
    /// On this machine a GPU's number; on a worker, an index into its list of devices.
    Index(usize),
}

impl DeviceName {
    /// The `wgpu:N` that an index or a `cuda:N` stands for here.
    pub fn on_this_machine(self) -> Self {
        match self {
            Self::Index(index) => Self::Wgpu(index),
            Self::Cuda(number) => super::gpu::index_of_cuda(number).map_or(self, Self::Wgpu),
            _ => self,
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let (family, index) = name.split_once(':').unwrap_or((&name, "0"));
        match (family, index.parse(), name.parse()) {
            ("cpu", Ok(0), _) => Ok(Self::Cpu),
            ("wgpu", Ok(index), _) => Ok(Self::Wgpu(index)),
            ("cuda", Ok(index), _) => Ok(Self::Cuda(index)),
            (_, _, Ok(index)) => Ok(Self::Index(index)),
            _ => Err(names_no_device(text)),
        }
    }
}

fn names_no_device(text: &str) -> Error {
    Error::invalid(match tensor_comm::server_hint(text) {
        Some(hint) => {
            // What stands before an `@` or after a `?` may be a secret.
            let shown = text.split('?').next().and_then(|start| start.rsplit('@').next());
            format!("{:?} names no device; for a server, {hint}", shown.unwrap_or_default())
        }
        None => format!(
            "{text:?} names no device; write cpu, wgpu:N, cuda:N, an index, or a server's device string"
        ),
    })
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Wgpu(index) => write!(f, "wgpu:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Index(index) => index.fmt(f),
        }
    }
}
