//! The values that kernels take and give.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use smallvec::SmallVec;
use teletensor::{DType, Scalar, Tensor};
use tensor_ir::Dims;

use crate::dlpack::{Imported, export, import};
use crate::error::{DECLINED, Outcome};
use crate::torch::Torch;
use crate::view::View;

#[derive(Clone, Copy, PartialEq)]
pub enum MemoryFormat {
    Contiguous,
    /// For tensors of this rank.
    ChannelsLast(usize),
}

/// The accessors decline where the value is of another kind.
#[derive(Clone)]
pub enum Argument {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Ints(SmallVec<[i64; 8]>),
    List(Vec<Self>),
    Tensor(View),
    /// A CPU tensor of no dimensions, which PyTorch lets meet tensors of any device.
    HostScalar(Scalar, DType),
    DType(DType),
    Device(usize),
    Format(MemoryFormat),
}

impl Argument {
    /// None for what no kernel takes.
    #[inline]
    pub fn parse(torch: &Torch, object: &Bound<'_, PyAny>) -> Option<Self> {
        let py = object.py();
        let class = object.get_type();
        if class.is(&torch.tensor) {
            Self::parse_tensor(torch, object)
        } else if object.is_none() {
            Some(Self::None)
        } else if object.is_exact_instance_of::<PyInt>() {
            object.extract().ok().map(Self::Int)
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            Self::parse_list(torch, list)
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            Some(Self::Float(number.value()))
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            Some(Self::Bool(flag.is_true()))
        } else if let Some(constant) = torch.constant(object) {
            Some(constant.clone())
        } else if class.is(&torch.device) {
            let is_ours = object.getattr(intern!(py, "type")).ok()?.eq(intern!(py, "teletensor"));
            let index: Option<usize> = object.getattr(intern!(py, "index")).ok()?.extract().ok()?;
            is_ours.ok()?.then_some(Self::Device(index.unwrap_or(0)))
        } else if object.is_exact_instance_of::<PyString>() {
            object.extract().ok().map(Self::Text)
        } else if class.is_subclass(torch.tensor.bind(py)).ok()? {
            Self::parse_tensor(torch, object)
        } else {
            None
        }
    }

    #[inline]
    fn parse_tensor(torch: &Torch, tensor: &Bound<'_, PyAny>) -> Option<Self> {
        match import(torch, tensor)? {
            Imported::Device(view) => Some(Self::Tensor(view)),
            Imported::Host { dtype, layout, .. } if layout.dims().is_empty() => {
                let item = tensor.call_method0(intern!(tensor.py(), "item")).ok()?;
                Some(Self::HostScalar(Self::parse(torch, &item)?.scalar().ok()?, dtype))
            }
            Imported::Host { .. } => None,
        }
    }

    fn parse_list(torch: &Torch, list: &Bound<'_, PyList>) -> Option<Self> {
        if list.iter().all(|item| item.is_instance_of::<PyInt>()) {
            return list
                .iter()
                .map(|item| item.extract().ok())
                .collect::<Option<_>>()
                .map(Self::Ints);
        }
        list.iter().map(|item| Self::parse(torch, &item)).collect::<Option<_>>().map(Self::List)
    }

    /// A result as Python has it. A list is a tuple of results.
    #[inline]
    pub fn into_object<'py>(self, py: Python<'py>, torch: &Torch) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Tensor(view) => export(py, torch, view),
            Self::Bool(value) => value.into_bound_py_any(py),
            Self::Int(value) => value.into_bound_py_any(py),
            Self::Float(value) => value.into_bound_py_any(py),
            Self::List(items) => {
                let items = items.into_iter().map(|item| item.into_object(py, torch));
                Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
            _ => Ok(py.None().into_bound(py)),
        }
    }

    /// The first tensor in it.
    #[inline]
    pub fn first_view(&self) -> Option<&View> {
        match self {
            Self::Tensor(view) => Some(view),
            Self::List(items) => items.iter().find_map(Self::first_view),
            _ => None,
        }
    }

    /// `read(self)`, unless it is `None`.
    pub fn optional<'a, T>(
        &'a self,
        read: impl FnOnce(&'a Self) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        if matches!(self, Self::None) { Ok(None) } else { read(self).map(Some) }
    }

    #[inline]
    pub fn view(&self) -> Outcome<&View> {
        if let Self::Tensor(view) = self { Ok(view) } else { Err(DECLINED) }
    }

    #[inline]
    pub fn tensor(&self) -> Outcome<Tensor> {
        Ok(self.view()?.tensor()?)
    }

    #[inline]
    pub fn scalar(&self) -> Outcome<Scalar> {
        match *self {
            Self::Bool(value) => Ok(value.into()),
            Self::Int(value) => Ok(value.into()),
            Self::Float(value) => Ok(value.into()),
            Self::HostScalar(value, _) => Ok(value),
            _ => Err(DECLINED),
        }
    }

    /// The number as PyTorch converts it to an element of `dtype`.
    pub fn element(&self, dtype: DType) -> Outcome<Scalar> {
        let value = self.scalar()?;
        let float = value.to_f64();
        let largest = match dtype {
            DType::Bool => return Ok((float != 0.0).into()),
            DType::F16 => 65504.0,
            DType::F32 | DType::BF16 => f32::MAX.into(),
            DType::F64 => f64::MAX,
            _ => {
                let whole = Scalar::from(value.to_i64());
                let is_in_i64 = matches!(value, Scalar::Int { .. })
                    || (i64::MIN as f64..i64::MAX as f64).contains(&float);
                let fits = is_in_i64 && whole.fits(dtype);
                return fits.then_some(whole).ok_or(DECLINED);
            }
        };
        (float.abs() <= largest || !float.is_finite()).then_some(value).ok_or(DECLINED)
    }

    pub fn float(&self) -> Outcome<f64> {
        self.scalar().map(Scalar::to_f64)
    }

    pub fn int(&self) -> Outcome<i64> {
        if let Self::Int(value) = self { Ok(*value) } else { Err(DECLINED) }
    }

    pub fn size(&self) -> Outcome<usize> {
        self.int()?.try_into().map_err(|_| DECLINED)
    }

    pub fn flag(&self) -> Outcome<bool> {
        if let Self::Bool(value) = self { Ok(*value) } else { Err(DECLINED) }
    }

    pub fn text(&self) -> Outcome<&str> {
        if let Self::Text(text) = self { Ok(text) } else { Err(DECLINED) }
    }

    pub fn dtype(&self) -> Outcome<DType> {
        if let Self::DType(dtype) = self { Ok(*dtype) } else { Err(DECLINED) }
    }

    pub fn ints(&self) -> Outcome<&[i64]> {
        match self {
            Self::Ints(values) => Ok(values),
            Self::Int(value) => Ok(std::slice::from_ref(value)),
            _ => Err(DECLINED),
        }
    }

    pub fn sizes(&self) -> Outcome<Dims> {
        self.ints()?.iter().map(|size| usize::try_from(*size).map_err(|_| DECLINED)).collect()
    }

    /// A size for each of `N` dimensions, where one stands for all.
    pub fn array<const N: usize>(&self) -> Outcome<[usize; N]> {
        match self.sizes()?[..] {
            [size] => Ok([size; N]),
            ref sizes => sizes.try_into().map_err(|_| DECLINED),
        }
    }

    /// Which of a backward op's `N` gradients are wanted.
    pub fn mask<const N: usize>(&self) -> Outcome<[bool; N]> {
        Ok(self.array::<N>()?.map(|flag| flag != 0))
    }

    pub fn list(&self) -> Outcome<&[Self]> {
        if let Self::List(items) = self { Ok(items) } else { Err(DECLINED) }
    }

    /// One of `rank` dimensions. As in PyTorch, a tensor of none takes 0 and -1.
    pub fn dim(&self, rank: usize) -> Outcome<usize> {
        wrap_dim(self.int()?, rank)
    }
}

pub fn wrap_dim(dim: i64, rank: usize) -> Outcome<usize> {
    let count = rank.max(1) as i64;
    (-count..count).contains(&dim).then(|| dim.rem_euclid(count) as usize).ok_or(DECLINED)
}

/// The view of a native tensor on the device.
pub fn view_of(tensor: &Bound<'_, PyAny>) -> PyResult<View> {
    match Argument::parse(Torch::get()?, tensor) {
        Some(Argument::Tensor(view)) => Ok(view),
        _ => Err(DECLINED.into()),
    }
}
