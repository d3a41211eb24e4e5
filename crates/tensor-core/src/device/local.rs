//! Devices in this process.

use tensor_compute::Backend;
use tensor_router::{LocalChannel, RunnerClient};

use crate::Device;

impl Device {
    /// A new session on a backend of your own, which displays as `label`.
    pub fn from_backend(label: &str, backend: Backend) -> Self {
        Self(RunnerClient::new(LocalChannel::new(label, backend)))
    }

    /// The one device that this process has under `label`, whose backend `open` makes at first.
    #[cfg(any(feature = "cpu", feature = "wgpu"))]
    pub(super) fn shared<E>(
        label: &str,
        open: impl FnOnce() -> Result<Backend, E>,
    ) -> Result<Self, E> {
        use std::collections::btree_map::{BTreeMap, Entry};

        use parking_lot::Mutex;
        use tensor_platform::PerProcess;
        use tensor_router::WeakClient;

        static OPEN: PerProcess<Mutex<BTreeMap<String, (Backend, WeakClient)>>> = PerProcess::new();
        let mut all = OPEN.get().lock();
        let (backend, session) = match all.entry(label.into()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((open()?, Default::default())),
        };
        let device =
            session.upgrade().map_or_else(|| Self::from_backend(label, backend.clone()), Self);
        *session = device.0.downgrade();
        Ok(device)
    }

    /// This machine's CPU. Every call gives the same device.
    #[cfg(feature = "cpu")]
    pub fn cpu() -> Self {
        let Ok(device) = Self::shared::<std::convert::Infallible>("cpu", || {
            Ok(crate::CpuOptions::default().build())
        });
        device
    }

    /// This machine's CPU, as a separate device with its own threads and memory limit.
    #[cfg(feature = "cpu")]
    pub fn cpu_with(options: &crate::CpuOptions) -> Self {
        Self::from_backend("cpu", options.build())
    }
}

#[cfg(feature = "remote-server")]
impl tensor_server::Hosted for Device {
    fn hosted(&self) -> crate::Result<(String, Backend)> {
        self.0.process().check()?;
        let local = self
            .0
            .channel_as::<LocalChannel>()
            .map(|channel| (super::gpu::with_alias(self.to_string()), channel.backend().clone()));
        local.ok_or_else(|| {
            crate::Error::invalid(format!("a server hosts its own machine's devices, not {self}"))
        })
    }
}
