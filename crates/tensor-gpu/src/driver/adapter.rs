//! Finds this machine's adapters.

use std::sync::LazyLock;

use futures_executor::block_on;
use tensor_ir::{Error, ErrorKind, Result, printable};
use wgpu::{Backend, Backends, DeviceType};

const NVIDIA: u32 = 0x10de;

/// A GPU of this machine, or a driver that stands in for one on the CPU.
#[derive(Clone, Debug)]
pub struct GpuAdapter {
    pub(super) instance: wgpu::Instance,
    pub(super) raw: wgpu::Adapter,
    pub(super) info: wgpu::AdapterInfo,
    cuda_index: Option<usize>,
    /// The id of the process that started its driver, whose threads a forked child lacks.
    process: u32,
}

impl GpuAdapter {
    /// Every adapter, in the order of `wgpu:N`: discrete GPUs, integrated ones, and then software.
    pub fn all() -> &'static [Self] {
        static ALL: LazyLock<Vec<GpuAdapter>> = LazyLock::new(|| {
            // A GPU shows up once for each API that can drive it, so only one API is listed.
            let found = [Backends::METAL, Backends::VULKAN, Backends::DX12]
                .into_iter()
                .map(GpuAdapter::of_api);
            found.into_iter().find(|adapters| !adapters.is_empty()).unwrap_or_default()
        });
        &ALL
    }

    fn of_api(backends: Backends) -> Vec<Self> {
        let flags = wgpu::InstanceFlags::empty();
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let mut found = block_on(instance.enumerate_adapters(backends));
        found.sort_by_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::Cpu => 3,
            _ => 2,
        });
        let mut cuda_indices = 0..;
        let describe = |raw: wgpu::Adapter| {
            let mut info = raw.get_info();
            info.name = printable(&info.name);
            let cuda_index = if info.vendor == NVIDIA { cuda_indices.next() } else { None };
            Self { instance: instance.clone(), raw, info, cuda_index, process: std::process::id() }
        };
        found.into_iter().map(describe).collect()
    }

    pub(crate) fn get(index: usize) -> Result<&'static Self> {
        if Self::all().get(index).is_some_and(|adapter| adapter.process != std::process::id()) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a GPU's driver does not survive a fork; fork before the first use of a GPU, or host it with `teletensor serve`",
            ));
        }
        Self::all().get(index).ok_or_else(|| match Self::all().len() {
            0 => Error::new(ErrorKind::Unsupported, "this machine has no GPU adapter; install a Vulkan driver for its GPU, or use cpu"),
            count => Error::invalid(format!("there is no wgpu:{index}: this machine has {count}, counted from 0; `teletensor devices` lists them")),
        })
    }

    /// What its driver calls it.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// The interface that drives it: `Vulkan`, `Metal` or `DirectX 12`.
    pub fn api(&self) -> &'static str {
        match self.info.backend {
            Backend::Vulkan => "Vulkan",
            Backend::Metal => "Metal",
            _ => "DirectX 12",
        }
    }

    /// Whether it runs on the CPU. It then gives right answers, and slowly.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// The `N` of `cuda:N`, if this is an NVIDIA GPU.
    pub fn cuda_index(&self) -> Option<usize> {
        self.cuda_index
    }

    /// Its memory in bytes. Only Vulkan tells that; elsewhere this is its largest buffer, which
    /// under DirectX is 2 GiB. [`GpuOptions::memory_limit`](crate::GpuOptions::memory_limit) overrides it.
    pub fn memory(&self) -> u64 {
        #[cfg(not(target_vendor = "apple"))]
        if let Some(heap) = super::vulkan::largest_heap(&self.raw) {
            return heap.size;
        }
        self.raw.limits().max_buffer_size
    }

    /// The bytes that no program holds, if the driver tells.
    pub(crate) fn free_memory(&self) -> Option<u64> {
        #[cfg(not(target_vendor = "apple"))]
        return super::vulkan::largest_heap(&self.raw)?.free;
        #[cfg(target_vendor = "apple")]
        None
    }
}
