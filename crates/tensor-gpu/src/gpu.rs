//! An opened adapter, which its sessions share.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};

use futures_executor::block_on;
use tensor_compute::MemoryBudget;
use tensor_ir::{Error, ErrorKind, Result};
use wgpu::{ErrorFilter, Features};

use crate::cooperative::Cooperative;
use crate::pipelines::Pipelines;
use crate::{GpuAdapter, GpuOptions};

/// Kernels reach `f64`'s bits through a 64-bit integer.
const F64_FEATURES: Features = Features::SHADER_F64.union(Features::SHADER_INT64);
/// With this, the offset of any element fits 32 bits.
const LARGEST_BUFFER: u64 = 1 << 31;

pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub budget: MemoryBudget,
    /// What all sessions together may keep of freed buffers.
    pub spare: MemoryBudget,
    /// The bytes of the largest buffer that a kernel can take.
    pub buffer_limit: u64,
    /// Whether threads are cheap and should share a row. On a CPU they are not.
    pub is_hardware: bool,
    /// The iterations after which this driver silently leaves a thread's loops.
    pub loop_limit: usize,
    pub pipelines: Pipelines,
    pub cooperative: Option<Cooperative>,
    name: String,
    lost: Arc<OnceLock<Error>>,
}

impl Gpu {
    pub fn open(adapter: &GpuAdapter, options: &GpuOptions) -> Result<Self> {
        let cooperative = Cooperative::open(adapter, options.as_hardware);
        let (device, queue) = match &cooperative {
            Some(cooperative) => cooperative.device(),
            None => request_device(adapter, adapter.raw.features() & F64_FEATURES)?,
        };
        let (limits, memory) =
            (device.limits(), options.memory_limit.unwrap_or(adapter.memory() / 10 * 9));
        let buffer_limit =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LARGEST_BUFFER);
        let gpu = Self {
            name: adapter.name().into(),
            device,
            queue,
            budget: MemoryBudget::new(memory),

            spare: MemoryBudget::new(memory / 16),
            buffer_limit: buffer_limit.min(options.buffer_limit.unwrap_or(u64::MAX)).max(256) / 16
                * 16,
            is_hardware: options.as_hardware || !adapter.is_software(),
            loop_limit: if adapter.info.driver == "llvmpipe" { 65_535 } else { usize::MAX },
            pipelines: Pipelines::default(),
            cooperative,
            lost: Arc::default(),
        };
        gpu.watch();
        Ok(gpu)
    }

    /// Takes the device's callbacks, to learn of its loss.
    pub fn watch(&self) {
        let (lost, name) = (self.lost.clone(), self.name.clone());
        self.device.set_device_lost_callback(move |reason, detail| {
            let cause = if detail.is_empty() { format!("{reason:?}") } else { detail };
            let message = format!("{name} was lost ({cause}), and its tensors with it; restart the program that hosts it");
            lost.get_or_init(|| Error::new(ErrorKind::SessionLost, message));
        });
        // Every call that can fail is inside `catching`. The default handler would panic.
        self.device.on_uncaptured_error(Arc::new(drop));
    }

    pub fn has_f64(&self) -> bool {
        self.device.features().contains(F64_FEATURES)
    }

    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Runs calls of wgpu, which reports failures on the side, and gives the first as an error.
    pub fn catching<T>(&self, calls: impl FnOnce(&wgpu::Device) -> T) -> Result<T> {
        self.check_alive()?;
        let scopes = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        // Some calls panic if the device is lost meanwhile.
        let output = catch_unwind(AssertUnwindSafe(|| calls(&self.device)));
        let failure =
            scopes.into_iter().rev().fold(None, |first, scope| first.or(block_on(scope.pop())));
        self.check_alive()?;
        match failure {
            Some(wgpu::Error::OutOfMemory { .. }) => Err(Error::new(
                ErrorKind::OutOfMemory,
                "out of memory: the GPU's driver has none left",
            )),
            Some(other) => Err(Error::new(
                ErrorKind::Internal,
                format!("the GPU's driver refused a call: {other}"),
            )),
            None => Ok(output.unwrap_or_else(|panic| resume_unwind(panic))),
        }
    }

    pub fn buffer(&self, size: u64, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        self.catching(|device| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            })
        })
    }

    pub fn destroy(&self) {
        self.device.destroy();
        let _ = self.device.poll(wgpu::PollType::wait_indefinitely());
    }
}

pub fn request_device(
    adapter: &GpuAdapter,
    required_features: Features,
) -> Result<(wgpu::Device, wgpu::Queue)> {
    let descriptor = wgpu::DeviceDescriptor {
        required_features,
        required_limits: adapter.raw.limits(),
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    let refused =
        |e| Error::new(ErrorKind::Unsupported, format!("cannot open {}: {e}", adapter.name()));
    block_on(adapter.raw.request_device(&descriptor)).map_err(refused)
}
