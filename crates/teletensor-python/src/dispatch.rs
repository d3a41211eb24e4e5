//! Kernels as PyTorch's dispatcher calls them.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use smallvec::SmallVec;

use crate::aliasing::{Aliasing, VIEWS, reinterpret};
use crate::argument::Argument;
use crate::error::{Failure, Outcome};
use crate::kernels::{self, Compute};
use crate::torch::Torch;
use crate::{graph, transfer};

const ITEM: &str = "_local_scalar_dense";
/// PyTorch negates a lazily negated tensor before any op but these.
const COPIES: [&str; 3] = ["copy_", "_to_copy", "clone"];

#[derive(Clone, Copy)]
enum Action {
    Compute(Compute),
    Alias(Aliasing),
    Item,
}

fn actions() -> impl Iterator<Item = (&'static str, Action)> {
    let computed = kernels::all().map(|(name, kernel)| (name, Action::Compute(kernel)));
    let aliased = VIEWS.into_iter().map(|(name, view)| (name, Action::Alias(view)));
    computed.chain(aliased).chain([(ITEM, Action::Item)])
}

#[pyfunction]
pub fn kernel_names() -> Vec<&'static str> {
    actions().map(|(name, _)| name).collect()
}

#[pyclass(frozen, module = "teletensor._native")]
pub struct Kernel {
    action: Action,
    is_copy: bool,
    names: Vec<Py<PyString>>,
    defaults: Vec<Argument>,
    declined: Py<PyAny>,
}

type Arguments = SmallVec<[Argument; 4]>;

#[pymethods]
impl Kernel {
    #[new]
    fn new(
        name: &str,
        parameters: Vec<(String, Bound<'_, PyAny>)>,
        declined: Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let torch = Torch::get()?;
        let action = actions().find(|(known, _)| *known == name).map(|(_, action)| action);
        let default = |value| Argument::parse(torch, value).unwrap_or(Argument::None);
        let interned = |name| PyString::intern(declined.py(), name).unbind();
        Ok(Self {
            action: action.ok_or_else(|| PyValueError::new_err(format!("{name} has no kernel")))?,
            is_copy: COPIES.contains(&name),
            names: parameters.iter().map(|(name, _)| interned(name)).collect(),
            defaults: parameters.iter().map(|(_, value)| default(value)).collect(),
            declined: declined.unbind(),
        })
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let torch = Torch::get()?;
        let mut arguments = Arguments::with_capacity(self.defaults.len());
        if self.parse(torch, args, kwargs, &mut arguments).is_some()
            && let Some(result) = self.run(torch, args, &arguments)?
        {
            return Ok(result);
        }
        drop(arguments);
        self.declined.bind(args.py()).call(args, kwargs)
    }
}

impl Kernel {
    /// Fills `arguments` in the schema's order. PyTorch leaves out those that have their default.
    #[inline]
    fn parse(
        &self,
        torch: &Torch,
        args: &Bound<'_, PyTuple>,
        kwargs: Option<&Bound<'_, PyDict>>,
        arguments: &mut Arguments,
    ) -> Option<()> {
        for object in args.iter_borrowed() {
            let argument = Argument::parse(torch, &object)?;
            if self.is_copy && argument.view().is_ok() {
                let is_negated = object.call_method0(intern!(args.py(), "is_neg")).ok()?;
                (!is_negated.is_truthy().ok()?).then_some(())?;
            }
            arguments.push(argument);
        }
        arguments.extend(self.defaults.get(arguments.len()..)?.iter().cloned());
        for (name, object) in kwargs.into_iter().flatten() {
            let place = self.names.iter().rposition(|known| name.eq(known).unwrap_or(false))?;
            arguments[place] = Argument::parse(torch, &object)?;
        }
        Some(())
    }

    #[inline]
    fn run<'py>(
        &self,
        torch: &Torch,
        args: &Bound<'py, PyTuple>,
        arguments: &[Argument],
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = args.py();
        match (self.action, &arguments[0]) {
            (Action::Compute(kernel), _) => {
                let Some(result) = unless_declined(kernel.run(py, arguments)?)? else {
                    return Ok(None);
                };
                graph::record(kernel, arguments, &result);
                if kernel.is_in_place { args.get_item(0) } else { result.into_object(py, torch) }
            }
            (Action::Alias(view), Argument::Tensor(base)) => {
                let Ok(layout) = view(arguments) else { return Ok(None) };
                // A view must be an inference tensor if its base is, but this one follows the mode.
                let object = args.get_item(0)?;
                let is_inference = object.call_method0(intern!(py, "is_inference"))?;
                if !is_inference.is(torch.is_inference_mode_enabled.call0(py)?) {
                    return Ok(None);
                }
                // A given offset counts from PyTorch's storage, which may be a slice of ours.
                if arguments.get(3).is_some_and(|offset| !matches!(offset, Argument::None)) {
                    let offset = object.call_method0(intern!(py, "storage_offset"))?;
                    if offset.extract::<usize>()? != base.layout.offset {
                        return Ok(None);
                    }
                }
                reinterpret(torch, &object, &layout, base.layout.offset)
            }
            (Action::Item, Argument::Tensor(x)) if x.numel() == 1 => {
                transfer::item(py, x)?.into_object(py, torch)
            }
            _ => return Ok(None),
        }
        .map(Some)
    }
}

#[inline]
pub fn unless_declined<T>(outcome: Outcome<T>) -> PyResult<Option<T>> {
    match outcome {
        Ok(result) => Ok(Some(result)),
        Err(Failure::Declined(_)) => Ok(None),
        Err(failure) => Err(failure.into()),
    }
}
