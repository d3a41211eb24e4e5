//! The objects of PyTorch that the module needs.

use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyType;
use teletensor::DType;

use crate::argument::{Argument, MemoryFormat};
use crate::dlpack::Exchange;
use crate::error::{DECLINED, Outcome};

/// Each dtype that kernels take, with its name in `torch`, and DLPack's code for its kind.
pub const DTYPES: [(DType, &str, u8); 11] = [
    (DType::F32, "float32", 2),
    (DType::I64, "int64", 0),
    (DType::Bool, "bool", 6),
    (DType::BF16, "bfloat16", 4),
    (DType::F16, "float16", 2),
    (DType::F64, "float64", 2),
    (DType::I32, "int32", 0),
    (DType::U8, "uint8", 1),
    (DType::I16, "int16", 0),
    (DType::I8, "int8", 0),
    (DType::U32, "uint32", 1),
];

pub struct Torch {
    pub exchange: Exchange,
    pub tensor: Py<PyType>,
    pub device: Py<PyType>,
    pub out_of_memory: Py<PyType>,
    /// `(tensor, sizes, strides, offset from its own)` to a tensor on the same storage.
    pub reinterpret: Py<PyAny>,
    pub is_inference_mode_enabled: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    get_default_dtype: Py<PyAny>,
    /// Dtypes, memory formats and the strided layout, of each of which there is one object.
    constants: Vec<(Py<PyAny>, Argument)>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

#[pyfunction]
pub fn bind(py: Python<'_>) -> PyResult<()> {
    let torch = py.import("torch")?;
    let class = |name| PyResult::Ok(torch.getattr(name)?.cast_into::<PyType>()?.unbind());
    let others = [
        ("strided", Argument::None),
        ("preserve_format", Argument::None),
        ("contiguous_format", Argument::Format(MemoryFormat::Contiguous)),
        ("channels_last", Argument::Format(MemoryFormat::ChannelsLast(4))),
        ("channels_last_3d", Argument::Format(MemoryFormat::ChannelsLast(5))),
    ];
    let named = DTYPES.iter().map(|(dtype, name, _)| (*name, Argument::DType(*dtype)));
    let constants =
        named.chain(others).map(|(name, value)| Ok((torch.getattr(name)?.unbind(), value)));
    let guards = torch.getattr("_C")?.getattr("_dynamo")?.getattr("guards")?;
    let found = Torch {
        exchange: Exchange::of(&torch.getattr("Tensor")?)?,
        tensor: class("Tensor")?,
        device: class("device")?,
        out_of_memory: class("OutOfMemoryError")?,
        reinterpret: guards.getattr("_reinterpret_tensor")?.unbind(),
        is_inference_mode_enabled: torch.getattr("is_inference_mode_enabled")?.unbind(),
        is_grad_enabled: torch.getattr("is_grad_enabled")?.unbind(),
        get_default_dtype: torch.getattr("get_default_dtype")?.unbind(),
        constants: constants.collect::<PyResult<_>>()?,
    };
    TORCH.get_or_init(|| {
        #[cfg(unix)]
        crate::dlpack::lock_across_forks();
        found
    });
    Ok(())
}

impl Torch {
    #[inline]
    pub fn get() -> PyResult<&'static Self> {
        TORCH.get().ok_or_else(|| PyRuntimeError::new_err("call teletensor.connect() first"))
    }

    pub fn constant(&self, object: &Bound<'_, PyAny>) -> Option<&Argument> {
        self.constants.iter().find(|(known, _)| object.is(known)).map(|(_, value)| value)
    }
}

/// Whether a backward pass may follow.
pub fn is_grad_enabled() -> bool {
    let ask = |torch: &Torch| Python::attach(|py| torch.is_grad_enabled.call0(py)?.is_truthy(py));
    TORCH.get().is_some_and(|torch| ask(torch).unwrap_or(false))
}

/// `torch.get_default_dtype()`.
pub fn default_dtype() -> Outcome<DType> {
    let torch = TORCH.get().ok_or(DECLINED)?;
    Python::attach(|py| {
        let dtype = torch.get_default_dtype.bind(py).call0().map_err(|_| DECLINED)?;
        torch.constant(&dtype).ok_or(DECLINED)?.dtype()
    })
}
