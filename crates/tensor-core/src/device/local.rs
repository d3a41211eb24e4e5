//! Devices in this process.

use tensor_compute::Backend;
use tensor_router::{LocalChannel, RunnerClient};

use crate::Device;

impl Device {
    /// A new session on a backend of your own, which displays as `label`.
    pub fn from_backend(label: &str, backend: Backend) -> Self {
        Self(RunnerClient::new(LocalChannel::new(label, backend)))
    }

    /// This machine's processor. Every call gives the same device.
    #[cfg(feature = "cpu")]
    pub fn cpu() -> Self {
        use std::sync::LazyLock;

        use parking_lot::Mutex;
        use tensor_router::WeakClient;

        static BACKEND: LazyLock<Backend> = LazyLock::new(|| crate::CpuOptions::default().build());
        static SESSION: LazyLock<Mutex<WeakClient>> = LazyLock::new(Mutex::default);

        let mut session = SESSION.lock();
        let device =
            session.upgrade().map_or_else(|| Self::from_backend("cpu", BACKEND.clone()), Self);
        *session = device.0.downgrade();
        device
    }

    /// This machine's processor, as a separate device with its own threads and memory limit.
    #[cfg(feature = "cpu")]
    pub fn cpu_with(options: &crate::CpuOptions) -> Self {
        Self::from_backend("cpu", options.build())
    }
}

#[cfg(feature = "remote-server")]
impl tensor_remote::Hosted for Device {
    fn hosted(&self) -> crate::Result<(String, Backend)> {
        let local = self
            .0
            .channel_as::<LocalChannel>()
            .map(|channel| (self.to_string(), channel.backend().clone()));
        local.ok_or_else(|| {
            crate::Error::invalid(format!("a server hosts its own machine's devices, not {self}"))
        })
    }
}
