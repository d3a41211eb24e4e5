//! All that is particular to wgpu: finding adapters, and starting cubecl on one.

mod adapter;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use adapter::GpuAdapter;
use cubecl::WgpuCompilationOptions;
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;
use cubecl::server::ServerUtilities;
use cubecl::wgpu::{RuntimeOptions, WgpuServer, WgpuSetup, WgslCompiler, try_init_device};
use cubecl_common::device::{Device as _, DeviceId, ServiceId};
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use futures_executor::block_on;
use tensor_ir::{Error, ErrorKind, Result};
use wgpu::DeviceType;

use crate::features::{Features, Speed};
use crate::kernels::probe;
use crate::runtime::Runtime;

/// The launches after which cubecl submits by itself. Sessions submit long before that. It must
/// stay below the 512 blocks of parameters that cubecl keeps, or it overwrites one that is in use.
const TASKS: usize = 256;

/// Opens `adapter` anew. The call that comes with it loses the device, as a crash of the driver would.
pub fn open(adapter: &GpuAdapter) -> Result<(Runtime, impl FnOnce() + use<>)> {
    let refused = |cause| {
        Error::new(ErrorKind::Unsupported, format!("cannot open {}: {cause}", adapter.name()))
    };
    let (device, queue) = request_device(adapter).map_err(refused)?;
    let setup = WgpuSetup {
        instance: adapter.instance.clone(),
        adapter: adapter.raw.clone(),
        device: device.clone(),
        queue,
        backend: adapter.info.backend,
    };
    let options = RuntimeOptions { tasks_max: TASKS, memory_config: Default::default() };
    let id = try_init_device(setup.clone(), options).map_err(|e| refused(e.to_string()))?;
    let mut client = cubecl::Device::from(id.clone()).client();
    if needs_wgsl(adapter) {
        client = with_wgsl(&client, id.to_id(), setup).map_err(refused)?;
    }
    let mut runtime = describe(adapter, client);
    if !runtime.features.tensor_cores.is_empty() && !probe::has_largest_subgroups(&runtime.client) {
        runtime.features.tensor_cores.clear();
    }

    // These replace cubecl's callbacks, which would panic on its thread and tell no session.
    let loss = runtime.loss.clone();
    device.set_device_lost_callback(move |reason, detail| {
        loss.record(if detail.is_empty() { format!("{reason:?}") } else { detail });
    });
    let loss = runtime.loss.clone();
    let ran_out = runtime.ran_out.clone();
    device.on_uncaptured_error(Arc::new(move |error| match error {
        wgpu::Error::OutOfMemory { .. } => ran_out.store(true, Ordering::Relaxed),
        _ => loss.record(error),
    }));
    Ok((runtime, move || {
        device.destroy();
        let _ = device.poll(wgpu::PollType::wait_indefinitely());
    }))
}

/// Whether to do without SPIR-V, which reaches buffers by their addresses. Old releases of lavapipe
/// get such loads and stores wrong, and it takes cooperative matrices to tell a recent one.
fn needs_wgsl(adapter: &GpuAdapter) -> bool {
    adapter.info.driver == "llvmpipe" && adapter.raw.cooperative_matrix_properties().is_empty()
}

/// A second service on the thread of `client`, which compiles to WGSL as for Metal and DirectX.
/// cubecl itself takes SPIR-V for every Vulkan device that it is given.
fn with_wgsl(client: &Client, id: DeviceId, setup: WgpuSetup) -> Result<Client, String> {
    let mut properties = client.properties().clone();
    properties.features.matmul.cmma.clear();
    let memory = properties.memory.clone();
    let supports_u64 = setup.device.features().contains(wgpu::Features::SHADER_INT64);
    let (utilities, captures) = ServerUtilities::init(
        ServiceId::of::<WgpuServer<WgslCompiler>>(id),
        "wgpu<wgsl>",
        properties,
        client.target_properties().clone(),
        Arc::default(),
        ContiguousMemoryLayoutPolicy::new(memory.alignment as usize),
    );
    let server = WgpuServer::<WgslCompiler>::new(
        memory,
        Default::default(),
        WgpuCompilationOptions { supports_u64, ..Default::default() },
        setup.device,
        setup.queue,
        TASKS,
        setup.backend,
        TimingMethod::System,
        utilities,
        captures,
    );
    Client::try_init(id, server).map_err(|cause| format!("{cause:?}"))
}

fn request_device(adapter: &GpuAdapter) -> Result<(wgpu::Device, wgpu::Queue), String> {
    #[cfg(not(target_vendor = "apple"))]
    if adapter.info.backend == wgpu::Backend::Vulkan && !needs_wgsl(adapter) {
        let request = cubecl::wgpu::vulkan::try_request_vulkan_device(&adapter.raw);
        if let Some(opened) = block_on(request).map_err(|e| e.to_string())? {
            return Ok(opened);
        }
    }
    let unwanted =
        wgpu::Features::MAPPABLE_PRIMARY_BUFFERS | wgpu::Features::all_experimental_mask();
    let descriptor = wgpu::DeviceDescriptor {
        required_features: adapter.raw.features() - unwanted,
        required_limits: adapter.raw.limits(),
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    block_on(adapter.raw.request_device(&descriptor)).map_err(|e| e.to_string())
}

fn describe(adapter: &GpuAdapter, client: Client) -> Runtime {
    let is_spirv = client.name() == "wgpu<spirv>";
    let info = &adapter.info;
    let mut features = Features::of(client.properties());
    // cubecl leaves a software adapter's subgroups out, though they work.
    if adapter.raw.features().contains(wgpu::Features::SUBGROUP) {
        features.set_subgroup(client.properties().hardware.plane_size_min as usize);
    }
    if !is_spirv {
        features.has_narrow_stores = false;
        features.has_f16_casts = false;
        features.tensor_cores.clear();
    }
    // Vulkan loses a device whose work was killed. Metal calls that work done.
    features.hides_killed_work = info.backend != wgpu::Backend::Vulkan;
    features.speed = match info.device_type {
        DeviceType::DiscreteGpu => Speed::Discrete,
        DeviceType::Cpu => Speed::Software,
        _ => Speed::Integrated,
    };
    if info.driver == "llvmpipe" {
        // It stops at 65,535, and a kernel has a few short loops that are not counted.
        features.loop_limit = 64_000;
    }
    let identity = format!("{} {} {} {}", info.name, info.driver, info.driver_info, client.name());
    let queried = adapter.clone();
    Runtime::new(client, features, adapter.name(), identity, move || queried.free_memory())
}
