//! A cubecl device with the properties of a real GPU, which runs nothing and notes each launch.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use cubecl::bytes::Bytes;
use cubecl::features::{MmaConfig, Plane, TypeUsage};
use cubecl::future::DynFut;
use cubecl::prelude::*;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    BufferBinding, CopyDescriptor, KernelArguments, KernelResource, ProfileError, ProfilingToken,
    Server, ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl::wgpu::{WgpuResource, WgpuStorage};
use cubecl::{MemoryAllocationMode, StreamMemoryReport};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::ManagedMemoryHandle;
use cubecl_server::storage::ManagedResource;
use parking_lot::Mutex;
use tensor_ir::DType;

use crate::features::{Features, element};
use crate::launch::{Config, Kernel};
use crate::runtime::Runtime;

pub struct Launch {
    kernel: Box<dyn CubeKernel>,
    pub groups: usize,
    /// The size of each of its buffers.
    pub buffer_bytes: Vec<u64>,
}

impl Launch {
    pub fn name(&self) -> &'static str {
        self.kernel.name()
    }

    pub fn id(&self) -> KernelId {
        self.kernel.id()
    }

    /// Its configuration, if it is one of our kernels that has a `C`.
    pub fn config<C: Config>(&self) -> Option<&C> {
        let kernel: &dyn std::any::Any = &*self.kernel;
        kernel.downcast_ref::<Kernel<C>>().map(|kernel| &kernel.key.config)
    }
}

pub type Launches = Arc<Mutex<Vec<Launch>>>;

struct Recorder {
    utilities: Arc<ServerUtilities>,
    launches: Launches,
}

/// `device`, but with subgroups of 32, 16×16×16 tiles of both half precisions, and buffers of 2 GiB.
pub fn open(mut device: DeviceProperties) -> (Runtime, Launches) {
    static OPENED: AtomicU16 = AtomicU16::new(0);
    (device.hardware.plane_size_min, device.hardware.plane_size_max) = (32, 32);
    device.hardware.max_shared_memory_size = 48 << 10;
    device.hardware.min_tensor_cores_dim = Some(16);
    device.memory.max_page_size = 1 << 31;
    device.features.plane.insert(Plane::Ops);
    device.features.matmul.cmma.clear();
    for half in [DType::F16, DType::BF16].map(element) {
        device.register_type_usage(half, TypeUsage::all());
        let unit = MmaConfig {
            a_type: half,
            b_type: half,
            cd_type: element(DType::F32),
            m: 16,
            k: 16,
            n: 16,
        };
        device.features.matmul.cmma.insert(unit);
    }

    let id = DeviceId::new(100, OPENED.fetch_add(1, Ordering::Relaxed));
    let features = Features::of(&device);
    let layout = ContiguousMemoryLayoutPolicy::new(device.memory.alignment as usize);
    let service = ServiceId::of::<Recorder>(id);
    let (utilities, _) = ServerUtilities::init(
        service,
        "recorder",
        device,
        Default::default(),
        Arc::default(),
        layout,
    );
    let launches = Launches::default();
    let client =
        Client::init(id, Recorder { utilities: Arc::new(utilities), launches: launches.clone() });
    (Runtime::new(client, features, "recorder", "recorder".into(), || None), launches)
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Recorder")
    }
}

impl ServerCommunication for Recorder {}

impl DeviceService for Recorder {
    fn init(_: DeviceId) -> Self {
        unreachable!("it is registered before its first use")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerStorage for Recorder {
    type Storage = WgpuStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<WgpuResource>, ServerError> {
        unreachable!("nothing asks for a buffer")
    }
}

impl Server for Recorder {
    #[allow(unsafe_code, reason = "the trait has it so")]
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        let CubeCount::Static(x, y, z) = count else { unreachable!("no launch is indirect") };
        let size = |resource: &KernelResource| match resource {
            KernelResource::Buffer(buffer) => buffer.size_in_used(),
            KernelResource::TensorMap(_) => 0,
        };
        let buffer_bytes = arguments.resources.iter().map(size).collect();
        self.launches.lock().push(Launch { kernel, groups: (x * y * z) as usize, buffer_bytes });
    }

    fn read(
        &mut self,
        descriptors: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        let zeros =
            |it: &CopyDescriptor| Bytes::from_bytes_vec(vec![0; it.handle.size_in_used() as usize]);
        Box::pin(std::future::ready(Ok(descriptors.iter().map(zeros).collect())))
    }

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        _: ManagedMemoryHandle,
        _: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        Ok(())
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("nothing is profiled")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("nothing is profiled")
    }
}
