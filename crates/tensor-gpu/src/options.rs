//! Makes the GPU backend.

use std::sync::Arc;

use tensor_compute::Backend;
use tensor_ir::{Capabilities, DType, DTypeSet, DeviceInfo, DeviceKind, Result};

use crate::GpuAdapter;
use crate::context::Context;
use crate::dispatch::has_kernel;
use crate::gpu::Gpu;

/// The settings of a GPU backend.
#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    pub(crate) memory_limit: Option<u64>,
    pub(crate) buffer_limit: Option<u64>,
    pub(crate) as_hardware: bool,
}

impl GpuOptions {
    /// The bytes that all sessions may hold. The default is nine tenths of the adapter's memory.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Lowers the size of the largest buffer, so that a test needs no huge tensor.
    #[doc(hidden)]
    pub fn buffer_limit(mut self, bytes: u64) -> Self {
        self.buffer_limit = Some(bytes);
        self
    }

    /// Makes a software adapter take the paths that a real GPU takes, so that a test reaches them.
    #[doc(hidden)]
    pub fn as_hardware(mut self) -> Self {
        self.as_hardware = true;
        self
    }

    /// Makes the backend for adapter number `index`.
    #[doc(hidden)]
    pub fn build(&self, index: usize) -> Result<Backend> {
        Ok(self.build_losable(index)?.0)
    }

    /// The backend, and a call that loses its device as a crash of the driver would.
    #[doc(hidden)]
    pub fn build_losable(&self, index: usize) -> Result<(Backend, impl FnOnce() + use<>)> {
        let adapter = GpuAdapter::get(index)?;
        let gpu = Arc::new(Gpu::open(adapter, self)?);
        let stored: Vec<_> = DType::ALL
            .iter()
            .copied()
            .filter(|dtype| *dtype != DType::F64 || gpu.has_f64())
            .collect();
        let software = if adapter.is_software() { ", software" } else { "" };
        let name = format!("{} ({}{software})", adapter.name(), adapter.api());
        let info = DeviceInfo::new(
            &name,
            DeviceKind::Gpu,
            Capabilities::core_and(DTypeSet::of(&stored), has_kernel),
        );
        let shared = gpu.clone();
        Ok((
            Backend::new(info, gpu.budget.clone(), move |budget| {
                Context::new(shared.clone(), budget)
            }),
            move || gpu.destroy(),
        ))
    }
}
