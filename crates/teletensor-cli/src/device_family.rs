//! Devices that the program around the command provides.

use std::fmt;

use teletensor::{Device, Result};

/// What `serve` asks of a [`DeviceFamily`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceRequest<'a> {
    /// What follows the family's name and its colon: `cuda:0` of `torch:cuda:0`. It may be empty.
    pub name: &'a str,
    /// `--memory-limit`, in bytes.
    pub memory_limit: Option<u64>,
    /// `--threads`.
    pub threads: Option<usize>,
}

type Open = dyn Fn(DeviceRequest<'_>) -> Result<Device> + Send + Sync;

/// The devices whose strings start with one name, such as the `torch` of `torch:cuda:0`.
pub struct DeviceFamily {
    name: String,
    open: Box<Open>,
}

impl DeviceFamily {
    /// The family `name`. `open` makes each device, most often with `Device::from_backend`.
    pub fn new(
        name: impl Into<String>,
        open: impl Fn(DeviceRequest<'_>) -> Result<Device> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), open: Box::new(open) }
    }

    /// The rest of the device string `spec`, if that is of this family.
    pub(crate) fn member<'a>(&self, spec: &'a str) -> Option<&'a str> {
        let spec = spec.trim();
        let (family, member) = spec.split_once(':').unwrap_or((spec, ""));
        family.eq_ignore_ascii_case(&self.name).then_some(member)
    }

    pub(crate) fn open(&self, request: DeviceRequest<'_>) -> Result<Device> {
        (self.open)(request)
    }
}

impl fmt::Debug for DeviceFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceFamily").field(&self.name).finish()
    }
}
