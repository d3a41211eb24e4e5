//! This machine's GPUs, and what their names mean. Without the `wgpu` feature there are none.

use super::choose::feature_off;
use super::name::DeviceName;
use crate::{Device, Error, Result};

/// What names depend on of each adapter: whether it is software, and its number as `cuda:N`.
fn adapters() -> Vec<(bool, Option<usize>)> {
    #[cfg(feature = "wgpu")]
    return crate::GpuAdapter::all().iter().map(|it| (it.is_software(), it.cuda_index())).collect();
    #[cfg(not(feature = "wgpu"))]
    Vec::new()
}

pub fn count() -> usize {
    adapters().len()
}

/// Whether `wgpu:0` is a real GPU.
pub fn has_gpu() -> bool {
    adapters().first().is_some_and(|(is_software, _)| !is_software)
}

/// The `wgpu` index of NVIDIA GPU number `number`.
pub fn index_of_cuda(number: usize) -> Result<usize> {
    if !cfg!(feature = "wgpu") {
        return Err(feature_off(&DeviceName::Cuda(number).to_string(), "wgpu"));
    }
    let numbers: Vec<_> = adapters().into_iter().map(|(_, cuda)| cuda).collect();
    numbers.iter().position(|cuda| *cuda == Some(number)).ok_or_else(|| {
        let count = numbers.iter().flatten().count();
        Error::invalid(format!(
            "there is no cuda:{number}: this machine has {count} NVIDIA GPUs; `teletensor devices` lists its GPUs"
        ))
    })
}

/// A device's label, and after it the GPU's other name if it has one.
#[cfg(feature = "remote-server")]
pub fn with_alias(label: String) -> String {
    let Ok(DeviceName::Wgpu(index)) = label.parse() else { return label };
    match adapters().get(index) {
        Some((_, Some(number))) => format!("{label} {}", DeviceName::Cuda(*number)),
        _ => label,
    }
}

impl Device {
    /// This machine's GPU number `index`. Every call gives the same device. It needs the `wgpu`
    /// feature.
    pub fn wgpu(index: usize) -> Result<Self> {
        let label = DeviceName::Wgpu(index).to_string();
        #[cfg(feature = "wgpu")]
        return Self::shared(&label, || crate::GpuOptions::default().build(index));
        #[cfg(not(feature = "wgpu"))]
        Err(feature_off(&label, "wgpu"))
    }

    /// This machine's GPU number `index`, as a separate device with its own memory limit.
    #[cfg(feature = "wgpu")]
    pub fn wgpu_with(index: usize, options: &crate::GpuOptions) -> Result<Self> {
        Ok(Self::from_backend(&DeviceName::Wgpu(index).to_string(), options.build(index)?))
    }
}
