//! Compiled kernels, by their key. Sizes, strides and scalars are no part of that.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tensor_ir::Result;
use wgpu::BufferBindingType;

use crate::gpu::Gpu;
use crate::shader::ShaderKey;

/// Past this many, the half that was used longest ago is dropped.
const CAPACITY: usize = 1024;

pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// Each with the time of its last use.
    compiled: HashMap<ShaderKey, (Arc<Pipeline>, u64)>,
    time: u64,
}

impl Pipelines {
    pub fn get(&self, key: &ShaderKey) -> Option<Arc<Pipeline>> {
        let Cache { compiled, time } = &mut *self.0.lock();
        let (pipeline, used) = compiled.get_mut(key)?;
        *time += 1;
        *used = *time;
        Some(pipeline.clone())
    }

    /// Compiles without the lock, so that other sessions go on meanwhile.
    pub fn compile(&self, gpu: &Gpu, key: ShaderKey) -> Result<Arc<Pipeline>> {
        let pipeline = Arc::new(gpu.catching(|device| compile(device, &key))?);
        let Cache { compiled, time } = &mut *self.0.lock();
        if compiled.len() >= CAPACITY {
            let mut times: Vec<u64> = compiled.values().map(|(_, used)| *used).collect();
            let median = *times.select_nth_unstable(CAPACITY / 2).1;
            compiled.retain(|_, (_, used)| *used > median);
        }
        *time += 1;
        compiled.insert(key, (pipeline.clone(), *time));
        Ok(pipeline)
    }
}

#[allow(unsafe_code, reason = "the guard against endless loops keeps drivers from unrolling any")]
fn compile(device: &wgpu::Device, key: &ShaderKey) -> Pipeline {
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(key.source().into()),
    };
    let checks = wgpu::ShaderRuntimeChecks {
        force_loop_bounding: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    // SAFETY: the source is our own, and each of its loops ends. Bounds checks stay on.
    let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };

    let types = key.bindings().map(|read_only| BufferBindingType::Storage { read_only });
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> =
        (0..).zip([BufferBindingType::Uniform].into_iter().chain(types)).map(entry).collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    });
    let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        })),
        module: &module,
        entry_point: None,
        // Each kernel writes its shared memory before it reads it.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    Pipeline { raw, layout }
}
