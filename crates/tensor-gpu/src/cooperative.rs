//! Matmuls of `f16` matrices by cubek, on the matrix units of GPUs that have them.
//!
//! cubecl runs on the same device and queue as our own kernels, but keeps its own buffers and a
//! thread that never quite sleeps. So it starts with the first such matmul, and operands are
//! copied in and out, which costs little beside a large one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use cubecl::client::Client;
use cubecl::prelude::*;
use cubecl::std::tensor::TensorHandle;
use cubecl::wgpu::{AutoCompiler, RuntimeOptions, WgpuServer, WgpuSetup};
use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::multi_level::Strategy as Routine;
use cubek_matmul::strategy::Strategy;
use cubek_std::InputBinding;
use half::f16;
use tensor_ir::{DType, Meta, Result};
use wgpu::{CooperativeScalarType, Features};

use crate::GpuAdapter;
use crate::context::Context;
use crate::gpu::request_device;
use crate::kernels::copy;
use crate::view::View;

/// A matmul with a shorter side is not worth the copies.
const LEAST_SIDE: usize = 128;

pub struct Cooperative {
    setup: WgpuSetup,
    strategy: Strategy,
    /// None if cubecl did not start, or failed its trial.
    client: OnceLock<Option<Client>>,
}

impl Cooperative {
    /// Opens the adapter as cubecl needs it, if it has matrix units or that is `forced`.
    pub fn open(adapter: &GpuAdapter, forced: bool) -> Option<Self> {
        let sums_f16 = |unit: &wgpu::CooperativeMatrixProperties| {
            (unit.ab_type, unit.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
        };
        let has_units = !adapter.is_software()
            && adapter.info.backend == wgpu::Backend::Vulkan
            && adapter.raw.cooperative_matrix_properties().iter().any(sums_f16);
        if !(has_units || forced) {
            return None;
        }
        let stable = adapter.raw.features()
            - Features::MAPPABLE_PRIMARY_BUFFERS
            - Features::all_experimental_mask();
        let (device, queue) = vulkan_device(adapter)
            .or_else(|| request_device(adapter, stable).ok().filter(|_| forced))?;
        let setup = WgpuSetup {
            instance: adapter.instance.clone(),
            adapter: adapter.raw.clone(),
            device,
            queue,
            backend: adapter.info.backend,
        };
        // A software adapter takes minutes to compile the kernel for matrix units, or crashes on it.
        let strategy =
            if has_units { Routine::SimpleCyclicCmma(Default::default()) } else { Routine::Naive };
        Some(Self { setup, strategy: Strategy::MultiLevel(strategy), client: OnceLock::new() })
    }

    pub fn device(&self) -> (wgpu::Device, wgpu::Queue) {
        (self.setup.device.clone(), self.setup.queue.clone())
    }

    /// Gives cubecl's buffers back to the driver.
    pub fn release(&self) {
        self.client.get().into_iter().flatten().for_each(|client| drop(client.memory_cleanup()));
    }

    fn start(&self) -> Option<Client> {
        let options = RuntimeOptions {
            tasks_max: 1,
            memory_config: cubecl::MemoryConfiguration::ExclusivePages,
        };
        Some(
            cubecl::Device::from(cubecl::wgpu::try_init_device(self.setup.clone(), options).ok()?)
                .client(),
        )
    }
}

#[cfg(not(target_vendor = "apple"))]
fn vulkan_device(adapter: &GpuAdapter) -> Option<(wgpu::Device, wgpu::Queue)> {
    futures_executor::block_on(cubecl::wgpu::vulkan::try_request_vulkan_device(&adapter.raw))
        .ok()?
}

#[cfg(target_vendor = "apple")]
fn vulkan_device(_: &GpuAdapter) -> Option<(wgpu::Device, wgpu::Queue)> {
    None
}

impl Context {
    /// `a * b`, which have the same batch dimensions, if it is one for the matrix units.
    pub fn cooperative_matmul(&mut self, a: &View, b: &View, out: &Meta) -> Result<Option<View>> {
        let gpu = self.gpu.clone();
        let suits = |x: &View| {
            x.dtype == DType::F16
                && x.place().is_ok()
                && x.dims().iter().rev().take(2).all(|side| *side >= LEAST_SIDE)
        };
        let Some(cooperative) = gpu.cooperative.as_ref().filter(|_| suits(a) && suits(b)) else {
            return Ok(None);
        };
        let started = cooperative.client.get_or_init(|| {
            let client = catch_unwind(AssertUnwindSafe(|| cooperative.start())).ok()??;
            // cubecl has taken the device's callbacks for its own.
            gpu.watch();
            Context::new(gpu.clone(), gpu.budget.clone())
                .passes_self_test(&client)
                .filter(|passed| *passed)
                .map(|_| client)
        });
        Ok(started.as_ref().and_then(|client| self.multiply(client, a, b, out)))
    }

    /// Drivers differ most in their matrix units, so one known matmul is checked first.
    fn passes_self_test(&mut self, client: &Client) -> Option<bool> {
        const SIDE: usize = LEAST_SIDE + 8;
        let value = |i: usize| (i * i / 7 % 4) as f32;
        let values: Vec<u8> =
            (0..SIDE * SIDE).flat_map(|i| f16::from_f32(value(i)).to_le_bytes()).collect();
        let x = self.allocate(&[SIDE, SIDE], DType::F16).ok()?;
        self.upload(&x, 0, &values).ok()?;
        let result = self.multiply(client, &x, &x, &Meta::new(x.dims(), x.dtype).ok()?)?;
        let sum = |i: usize| {
            (0..SIDE).map(|k| value(i / SIDE * SIDE + k) * value(k * SIDE + i % SIDE)).sum()
        };
        Some(
            self.download(&result)
                .ok()?
                .into_iter()
                .eq((0..SIDE * SIDE).flat_map(|i| f16::from_f32(sum(i)).to_le_bytes())),
        )
    }

    /// None if anything fails. Our own kernel then computes the matmul, or gives the cause.
    fn multiply(&mut self, client: &Client, a: &View, b: &View, out: &Meta) -> Option<View> {
        let bytes = |x: &View| (2 * x.numel() as u64).next_multiple_of(4);
        let mut packed =
            |x: &View| if x.is_packed() { Some(x.clone()) } else { copy::pack(self, x).ok() };
        let views = [packed(a)?, packed(b)?, self.allocate(&out.shape, out.dtype).ok()?];
        let _counted = self.budget.reserve(views.iter().map(bytes).sum()).ok()?;

        let (half, gpu) = (f16::elem_type_native(), self.gpu.clone());
        let strategy = &gpu.cooperative.as_ref()?.strategy;
        let run = || {
            let [a, b, result] = views.each_ref().map(|x| {
                TensorHandle::new_contiguous(
                    x.dims().to_vec(),
                    client.empty(bytes(x) as usize),
                    half,
                )
            });
            let buffer_of = |x: &TensorHandle| {
                client.get_resource::<WgpuServer<AutoCompiler>>(x.handle.clone()).ok()
            };
            for (view, handle) in views.iter().zip([&a, &b]) {
                let target = buffer_of(handle)?;
                self.stream.copy(
                    (view.place().ok()?.0, 0),
                    (&target.resource().buffer, target.resource().offset),
                    bytes(view),
                );
            }
            self.stream.flush().ok()?;
            let [lhs, rhs] = [a, b].map(|x| InputBinding::new(x.binding(), half));
            let mut types =
                MatmulElems::from_globals(&MatmulGlobalElems { lhs: half, rhs: half, out: half });
            cubek_matmul::launch::launch_ref(
                strategy,
                client,
                lhs,
                rhs,
                result.clone().binding(),
                &mut types,
            )
            .ok()?;
            let source = buffer_of(&result)?;
            client.flush().ok()?;
            self.stream.copy(
                (&source.resource().buffer, source.resource().offset),
                (views[2].place().ok()?.0, 0),
                bytes(&views[2]),
            );
            self.stream.flush().ok()
        };
        let has_tensor_cores = !matches!(strategy, Strategy::MultiLevel(Routine::Naive));
        catch_unwind(AssertUnwindSafe(run)).ok()??;
        self.counts.launches += 1;
        self.counts.cooperative += 1;
        self.counts.tensor_core_launches += u64::from(has_tensor_cores);
        Some(views[2].clone())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::GpuOptions;
    use crate::gpu::Gpu;
    use crate::kernels::{elementwise, matmul};

    #[test]
    fn a_large_matmul_of_f16_goes_to_cubek_and_one_of_f32_never_does() {
        let Some(adapter) = GpuAdapter::all().first() else {
            // The other GPU tests say that they are skipped.
            return assert!(std::env::var_os("REQUIRE_GPU").is_none(), "there is no GPU adapter");
        };
        let gpu = Arc::new(Gpu::open(adapter, &GpuOptions::default().as_hardware()).unwrap());
        let mut cx = Context::new(gpu.clone(), gpu.budget.clone());
        for (dtype, matmuls) in [(DType::F32, 0), (DType::F16, 1)] {
            let mut full = |value: f64, dims| {
                elementwise::full(&mut cx, value.into(), &Meta::new(dims, dtype).unwrap()).unwrap()
            };
            let (a, b) = (full(0.5, &[2, 129, 4100]), full(1.0, &[4100, 131]));
            let result =
                matmul::matmul(&mut cx, &a, &b, &[], &Meta::new(&[2, 129, 131], dtype).unwrap())
                    .unwrap();
            let result = elementwise::cast(&mut cx, &result, DType::F32).unwrap();
            // A sum in half precision would stop growing at 1024.
            assert!(cx.download(&result).unwrap() == 2050f32.to_le_bytes().repeat(2 * 129 * 131));
            assert_eq!(cx.counts.cooperative, matmuls);
        }
    }
}
