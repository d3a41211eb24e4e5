//! Makes the GPU backend.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tensor_compute::Backend;
use tensor_ir::{Capabilities, DType, DTypeSet, DeviceInfo, DeviceKind, Result};

use crate::context::Context;
use crate::dispatch::has_kernel;
use crate::gpu::Gpu;
use crate::runtime::Runtime;
use crate::{GpuAdapter, driver};

/// The settings of a GPU backend.
#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    pub(crate) memory_limit: Option<u64>,
    pub(crate) tuning_folder: Option<PathBuf>,
    pub(crate) buffer_limit: Option<u64>,
    pub(crate) kernel_limit: Option<usize>,
    pub(crate) only_routine: Option<usize>,
}

impl GpuOptions {
    /// The bytes that all sessions may hold. The default is nine tenths of what is free on the adapter.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Where the results of autotuning are kept. The default is `teletensor/autotune` in the user's
    /// cache folder.
    pub fn tuning_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.tuning_folder = Some(folder.into());
        self
    }

    /// Lowers the size of the largest buffer, so that a test needs no huge tensor.
    #[doc(hidden)]
    pub fn buffer_limit(mut self, bytes: u64) -> Self {
        self.buffer_limit = Some(bytes);
        self
    }

    /// Lowers the bound on compiled kernels, so that a test reaches it.
    #[doc(hidden)]
    pub fn kernel_limit(mut self, kernels: usize) -> Self {
        self.kernel_limit = Some(kernels);
        self
    }

    /// Where routines compete, takes the one of this number and no other, so that a test reaches each.
    #[doc(hidden)]
    pub fn only_routine(mut self, number: usize) -> Self {
        self.only_routine = Some(number);
        self
    }

    /// Makes the backend for adapter number `index`.
    #[doc(hidden)]
    pub fn build(&self, index: usize) -> Result<Backend> {
        Ok(backend(self.open(index)?, &title(GpuAdapter::get(index)?)))
    }

    /// The backend, and a call that loses its device as a crash of the driver would.
    #[doc(hidden)]
    pub fn build_losable(&self, index: usize) -> Result<(Backend, impl FnOnce() + use<>)> {
        let adapter = GpuAdapter::get(index)?;
        let (runtime, lose) = driver::open(adapter)?;
        Ok((backend(Gpu::new(Arc::new(runtime), adapter.memory(), self), &title(adapter)), lose))
    }

    pub(crate) fn open(&self, index: usize) -> Result<Gpu> {
        // cubecl never ends a device's thread, so each adapter is opened once.
        static OPENED: Mutex<BTreeMap<usize, Arc<Runtime>>> = Mutex::new(BTreeMap::new());
        let adapter = GpuAdapter::get(index)?;
        let runtime = match OPENED.lock().entry(index) {
            Entry::Occupied(opened) => opened.get().clone(),
            Entry::Vacant(place) => place.insert(Arc::new(driver::open(adapter)?.0)).clone(),
        };
        Ok(Gpu::new(runtime, adapter.memory(), self))
    }
}

fn title(adapter: &GpuAdapter) -> String {
    let software = if adapter.is_software() { ", software" } else { "" };
    format!("{} ({}{software})", adapter.name(), adapter.api())
}

pub fn backend(gpu: Gpu, title: &str) -> Backend {
    let is_stored = |dtype: &DType| *dtype != DType::F64 || gpu.features.has_f64;
    let stored = Vec::from_iter(DType::ALL.iter().copied().filter(is_stored));
    let tensor_cores = Vec::from_iter(gpu.features.tensor_cores.iter().map(|(dtype, _)| *dtype));
    let capabilities = Capabilities::core_and(DTypeSet::of(&stored), has_kernel);
    let info = DeviceInfo::new(title, DeviceKind::Gpu, capabilities)
        .with_tensor_cores(DTypeSet::of(&tensor_cores));
    let gpu = Arc::new(gpu);
    let watched = gpu.clone();
    Backend::new(info, gpu.budget.clone(), move |budget| Context::new(gpu.clone(), budget))
        .with_health(move || watched.check_alive())
}
