//! The PyTorch backend: a `ComputeServer` that runs each op with the kernels of PyTorch.
//!
//! This side owns the buffers and their views, counts memory, and guards indices. The kernels are
//! the functions of `teletensor._torch_backend`, each of which gets tensors and an op's fields.

mod context;
mod cost;
mod dispatch;
mod faults;
mod fields;
mod indices;
mod interpreter;
mod precision;
mod server;
mod transfer;
mod view;

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use teletensor::backend::{Backend, Capabilities, DTypeSet, DeviceInfo, MemoryBudget, Op, OpSpec};
use teletensor::{CpuOptions, DType, Device, DeviceKind, Error, ErrorKind, Result};
use teletensor_cli::{Accelerator, DeviceFamily, DeviceRequest};

use self::context::Context;
use self::cost::Hardware;
use self::interpreter::{first_line, python};

const PACKAGE: &str = "teletensor._torch_backend";

/// What the sessions of one device share.
struct Host {
    /// The package's `Device`.
    object: Py<PyAny>,
    /// The `torch.device`.
    device: Py<PyAny>,
    hardware: Hardware,
    /// By the code of the op's row.
    kernels: Vec<Option<Py<PyAny>>>,
    dtypes: Vec<(DType, Py<PyAny>)>,
}

/// The devices whose strings start with `torch:`.
pub fn family() -> DeviceFamily {
    DeviceFamily::new("torch", open).with_accelerators(accelerators)
}

fn accelerators() -> Option<Vec<Accelerator>> {
    let found: Option<Vec<(String, String, String, u64)>> =
        python(|py| py.import(PACKAGE)?.call_method0("accelerators")?.extract()).ok()?;
    let describe = |(name, hardware, api, memory)| Accelerator { name, hardware, api, memory };
    Some(found?.into_iter().map(describe).collect())
}

fn open(request: DeviceRequest<'_>) -> Result<Device> {
    let object = Python::attach(|py| {
        let arguments = (request.name, request.memory_limit, request.threads);
        let opened = py.import(PACKAGE).and_then(|it| it.call_method1("open_device", arguments));
        opened.map(Bound::unbind).map_err(|error| Error::invalid(first_line(py, &error)))
    })?;
    let (host, label, name, limit) = python(|py| {
        let object = object.into_bound(py);
        let text = |name| object.getattr(name)?.extract::<String>();
        let limit = object.getattr("memory_limit")?.extract::<Option<u64>>()?;
        Ok((Host::new(&object)?, text("label")?, text("name")?, limit))
    })?;
    let limit = limit.unwrap_or_else(|| CpuOptions::default().build().budget().limit());
    let stored = Vec::from_iter(host.dtypes.iter().map(|(dtype, _)| *dtype));
    let has_kernel = |op: &Op| dispatch::needs_no_kernel(op) || host.kernel(op).is_ok();
    let capabilities = Capabilities::new(DTypeSet::of(&stored), |spec| match spec.sample() {
        // MKL loses two digits of an `f64` at lengths such as 2 × 67.
        Op::Fft { .. } if host.hardware.is_cpu => {
            DTypeSet::of(&[DType::F32, DType::F16, DType::BF16])
        }
        op if op.core().is_some() || has_kernel(&op) => DTypeSet::of(&stored),
        _ => DTypeSet::NONE,
    });
    let kind = if host.hardware.is_cpu { DeviceKind::Cpu } else { DeviceKind::Gpu };
    let info = DeviceInfo::new(&name, kind, capabilities);
    let host = Arc::new(host);
    let open = move |budget| Context::new(host.clone(), budget);
    Ok(Device::from_backend(&label, Backend::new(info, MemoryBudget::new(limit), open)))
}

impl Host {
    fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut named: HashMap<String, Py<PyAny>> = object.getattr("kernels")?.extract()?;
        let mut kernels = Vec::new();
        for spec in OpSpec::all() {
            let code = usize::from(spec.code());
            kernels.resize_with(kernels.len().max(code + 1), || None);
            kernels[code] = named.remove(&spec.to_string());
        }
        let mut named: HashMap<String, Py<PyAny>> = object.getattr("dtypes")?.extract()?;
        let dtypes = DType::ALL.iter().filter_map(|it| Some((*it, named.remove(it.name())?)));
        let device = object.getattr("device")?;
        let kind: String = device.getattr("type")?.extract()?;
        Ok(Self {
            object: object.clone().unbind(),
            device: device.unbind(),
            hardware: Hardware {
                is_cpu: kind == "cpu",
                is_cuda: kind == "cuda",
                threads: object.getattr("threads")?.extract()?,
            },
            kernels,
            dtypes: dtypes.collect(),
        })
    }

    #[inline]
    fn kernel(&self, op: &Op) -> Result<&Py<PyAny>> {
        let found = self.kernels.get(usize::from(op.spec().code())).and_then(Option::as_ref);
        found.ok_or_else(|| Error::new(ErrorKind::Internal, "the backend has no kernel for it"))
    }

    #[inline]
    fn dtype(&self, dtype: DType) -> &Py<PyAny> {
        let found = self.dtypes.iter().find(|(known, _)| *known == dtype);
        &found.expect("the runner refuses a dtype that the device does not list").1
    }
}
