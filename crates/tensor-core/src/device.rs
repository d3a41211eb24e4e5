//! Where tensors live. Only this module names a backend.

mod choose;
mod gpu;
#[cfg(feature = "remote")]
pub mod host;
#[cfg(feature = "backend")]
mod local;
pub mod name;
mod profile;
#[cfg(feature = "remote")]
pub mod remote;
mod stats;

use std::fmt;
use std::ops::Deref;

pub use choose::DeviceType;
pub use profile::Profile;
pub use stats::{DeviceStats, Memory};
use tensor_router::{RunnerClient, wait};

use crate::{DType, DeviceKind, Pending, Result};

/// A session on a CPU or a GPU, here or on another machine. Clones share the session.
///
/// A device parses from its string, and displays as it: `cpu`, `wgpu:0`, `ws://host:port?device=1`,
/// `wss://host:port?pin=…` or `iroh://TICKET`.
/// Two devices are equal if their tensors can meet in one op.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Device(pub(crate) RunnerClient);

impl Device {
    /// The hardware's name, for people.
    pub fn name(&self) -> Result<&str> {
        Ok(self.0.channel().info()?.name())
    }

    /// What sort of hardware it is.
    pub fn kind(&self) -> Result<DeviceKind> {
        Ok(self.0.channel().info()?.kind())
    }

    /// Whether it stores tensors of `dtype`.
    pub fn supports(&self, dtype: DType) -> Result<bool> {
        Ok(self.0.channel().info()?.dtypes().contains(dtype))
    }

    /// Whether it has tensor cores for matmuls whose factors are both of `dtype`.
    pub fn has_tensor_cores(&self, dtype: DType) -> Result<bool> {
        Ok(self.0.channel().info()?.tensor_cores().contains(dtype))
    }

    /// Whether both are sessions on one device, and so share its memory, by whatever addresses.
    pub fn is_same_device(&self, other: &Self) -> Result<bool> {
        Ok(self.0.channel().device_id()? == other.0.channel().device_id()?)
    }

    /// Waits for all work queued so far, and reports the first failure since the last `sync`.
    pub fn sync(&self) -> Result<()> {
        wait(self.sync_async(), "use sync_async")
    }

    /// Queues a [`sync`](Self::sync) now, and gives its result later.
    pub fn sync_async(&self) -> Pending<()> {
        self.0.sync()
    }

    /// Resolves once the device can take some 5,000 more ops without blocking.
    ///
    /// An op blocks its thread while the device is far behind. Async code that queues much work
    /// awaits this before each such run, so that it never does. The room is 2 MiB, which the bytes
    /// of uploads take too, and which a session's tasks share.
    pub fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.0.channel().ready()
    }

    /// Unlike PyTorch's, it seeds only this session, and the numbers are not PyTorch's. A seed
    /// gives the same numbers on every device.
    pub fn manual_seed(&self, seed: u64) {
        self.0.seed(seed, 0);
    }

    /// Where this session's random numbers have got to.
    pub fn rng_state(&self) -> RngState {
        RngState(self.0.draw(0).into())
    }

    /// Goes on from an earlier [`rng_state`](Self::rng_state).
    pub fn set_rng_state(&self, RngState([seed, drawn]): RngState) {
        self.0.seed(seed, drawn);
    }
}

/// A position in a sequence of random numbers. It can be stored with `serde`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RngState([u64; 2]);

/// From a seed, and how many of its numbers were drawn.
impl From<[u64; 2]> for RngState {
    fn from(state: [u64; 2]) -> Self {
        Self(state)
    }
}

impl From<RngState> for [u64; 2] {
    fn from(state: RngState) -> Self {
        state.0
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.to_string())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

/// A list of devices, by index. It dereferences to a slice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices(Vec<Device>);

impl Deref for Devices {
    type Target = [Device];

    fn deref(&self) -> &[Device] {
        &self.0
    }
}

impl IntoIterator for Devices {
    type Item = Device;
    type IntoIter = std::vec::IntoIter<Device>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Devices {
    type Item = &'a Device;
    type IntoIter = std::slice::Iter<'a, Device>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl From<Devices> for Vec<Device> {
    fn from(devices: Devices) -> Self {
        devices.0
    }
}
