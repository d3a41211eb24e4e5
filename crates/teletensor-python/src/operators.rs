//! `+`, `-`, `*` and `/` of plain tensors on the device, without PyTorch's dispatcher.
//!
//! The way through it to a kernel that is registered from Python costs more than a small op on the
//! CPU. So where nothing would see the op on that way, the operator calls the kernel itself.
#![allow(unsafe_code, reason = "only the C interface makes a method of a type that is not ours")]

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{self, PyObject};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyTuple};

use crate::argument::Argument;
use crate::dispatch::unless_declined;
use crate::graph;
use crate::kernels::{self, Compute};
use crate::torch::Torch;

const OPERATORS: [(&CStr, &str, ffi::PyCFunctionFastWithKeywords); 4] = [
    (c"__add__", "add.Tensor", method::<0>),
    (c"__sub__", "sub.Tensor", method::<1>),
    (c"__mul__", "mul.Tensor", method::<2>),
    (c"__truediv__", "div.Tensor", method::<3>),
];

struct Shortcut {
    /// PyTorch's own method, and the kernel.
    operators: Vec<(Py<PyAny>, Compute)>,
    has_function_mode: Py<PyAny>,
    /// Each is true while something in the dispatcher watches ops.
    watchers: Vec<Py<PyAny>>,
    /// The globals of `torch.autograd.forward_ad`.
    forward_ad: Py<PyDict>,
}

static SHORTCUT: OnceLock<Shortcut> = OnceLock::new();

#[pyfunction]
pub fn shorten_operators(py: Python<'_>) -> PyResult<()> {
    let internals = py.import("torch._C")?;
    let watchers = [
        internals.getattr("_len_torch_dispatch_stack")?,
        internals.getattr("_are_functorch_transforms_active")?,
        internals.getattr("_is_tracing")?,
        internals.getattr("_autograd")?.getattr("_profiler_enabled")?,
    ];
    let class = Torch::get()?.tensor.bind(py);
    let original = |(name, kernel, _): (&CStr, &str, _)| {
        let kernel = kernels::all().find(|(known, _)| *known == kernel);
        let kernel = kernel.ok_or_else(|| PyRuntimeError::new_err("an operator has no kernel"))?;
        Ok((class.getattr(&*name.to_string_lossy())?.unbind(), kernel.1))
    };
    let shortcut = Shortcut {
        operators: OPERATORS.into_iter().map(original).collect::<PyResult<_>>()?,
        has_function_mode: internals.getattr("_is_torch_function_mode_enabled")?.unbind(),
        watchers: watchers.map(Bound::unbind).into(),
        forward_ad: py.import("torch.autograd.forward_ad")?.dict().unbind(),
    };
    SHORTCUT.get_or_init(|| shortcut);
    for (name, _, function) in OPERATORS {
        let definition = Box::leak(Box::new(ffi::PyMethodDef {
            ml_name: name.as_ptr(),
            ml_meth: ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: function },
            ml_flags: ffi::METH_FASTCALL | ffi::METH_KEYWORDS,
            ml_doc: std::ptr::null(),
        }));
        // SAFETY: the definition lives for ever, and its flags are those of its function.
        let method = unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyDescr_NewMethod(class.as_type_ptr(), definition),
            )
        };
        class.setattr(&*name.to_string_lossy(), method?)?;
    }
    Ok(())
}

/// `arguments` are `count` positional ones, and then one for each of `keywords`, if that is not null.
unsafe extern "C" fn method<const N: usize>(
    tensor: *mut PyObject,
    arguments: *const *mut PyObject,
    count: ffi::Py_ssize_t,
    keywords: *mut PyObject,
) -> *mut PyObject {
    Python::attach(|py| {
        let call = || {
            let shortcut = SHORTCUT.get().ok_or_else(|| PyRuntimeError::new_err("not set up"))?;
            let (original, kernel) = &shortcut.operators[N];
            // SAFETY: Python lends these objects for the call.
            let (tensor, keywords) = unsafe {
                (Borrowed::from_ptr(py, tensor), Borrowed::from_ptr_or_opt(py, keywords))
            };
            // SAFETY: it lends these too, and only the places that the call has are asked for.
            let argument = |place: usize| unsafe { Borrowed::from_ptr(py, *arguments.add(place)) };
            if count == 1 && keywords.is_none() {
                return match shortcut.apply(*kernel, &tensor, &argument(0))? {
                    Some(result) => Ok(result),
                    None => original.bind(py).call1((tensor, argument(0))),
                };
            }
            let positional = [tensor].into_iter().chain((0..count as usize).map(argument));
            let named = PyDict::new(py);
            if let Some(keywords) = keywords {
                for (name, place) in keywords.cast::<PyTuple>()?.iter().zip(count as usize..) {
                    named.set_item(name, argument(place))?;
                }
            }
            original.bind(py).call(PyTuple::new(py, Vec::from_iter(positional))?, Some(&named))
        };
        let result = catch_unwind(AssertUnwindSafe(call));
        let result = result.unwrap_or_else(|_| Err(PyRuntimeError::new_err("a kernel panicked")));
        result.map(Bound::into_ptr).map_err(|error| error.restore(py)).unwrap_or_default()
    })
}

impl Shortcut {
    /// None if the op must take PyTorch's way.
    #[inline]
    fn apply<'py>(
        &self,
        kernel: Compute,
        a: &Bound<'py, PyAny>,
        b: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let torch = Torch::get()?;
        let Some(arguments) = self.operands(torch, a, b) else { return Ok(None) };
        let Some(result) = unless_declined(kernel.run(a.py(), &arguments)?)? else {
            return Ok(None);
        };
        graph::record(kernel, &arguments, &result);
        result.into_object(a.py(), torch).map(Some)
    }

    /// The kernel's arguments, unless the dispatcher has work to do.
    #[inline]
    fn operands(
        &self,
        torch: &Torch,
        a: &Bound<'_, PyAny>,
        b: &Bound<'_, PyAny>,
    ) -> Option<[Argument; 3]> {
        let py = a.py();
        let is_false = |flag: PyResult<Bound<'_, PyAny>>| {
            flag.and_then(|flag| flag.is_truthy()).is_ok_and(|flag| !flag)
        };
        // A subclass has code of its own, and a mode sees even the questions below.
        let is_tensor =
            |it: &Bound<'_, PyAny>| it.get_type_ptr() == torch.tensor.bind(py).as_type_ptr();
        let is_number = b.is_exact_instance_of::<PyFloat>() || b.is_exact_instance_of::<PyInt>();
        let is_plain = |tensor: &Bound<'_, PyAny>| {
            is_false(tensor.getattr(intern!(py, "requires_grad")))
                && is_false(tensor.call_method0(intern!(py, "is_neg")))
        };
        let is_unseen = is_tensor(a)
            && (is_number || is_tensor(b))
            && is_false(self.has_function_mode.bind(py).call0())
            && is_false(a.getattr(intern!(py, "is_cpu")))
            && is_plain(a)
            && (is_number || is_plain(b))
            && self.watchers.iter().all(|watcher| is_false(watcher.bind(py).call0()));
        is_unseen.then_some(())?;
        let level = self.forward_ad.bind(py).get_item(intern!(py, "_current_level")).ok()??;
        (level.extract::<i64>().ok()? < 0).then_some(())?;
        Some([Argument::parse(torch, a)?, Argument::parse(torch, b)?, Argument::Int(1)])
    }
}
