//! Records the kernels that a captured graph runs, and queues them again in one call.
//!
//! A kernel's arguments carry their layouts, so views leave no step, and neither does the Python
//! of a decomposition.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use teletensor::{DType, Scalar};
use tensor_ir::Layout;

use crate::argument::Argument;
use crate::dlpack::export;
use crate::error::{DECLINED, Outcome};
use crate::kernels::Compute;
use crate::storage::Storage;
use crate::torch::Torch;
use crate::view::View;

/// The kinds of call for which a graph keeps a plan.
const MAX_PLANS: usize = 64;

/// An argument or a result, whose storages are slots that each replay fills anew.
enum Template {
    Constant(Argument),
    Tensor { slot: usize, dtype: DType, layout: Layout },
    List(Vec<Self>),
}

type Slots = Vec<Option<Arc<Storage>>>;

impl Template {
    fn fill(&self, slots: &Slots) -> Outcome<Argument> {
        Ok(match *self {
            Self::Constant(ref argument) => argument.clone(),
            Self::Tensor { slot, dtype, layout } => Argument::Tensor(View {
                storage: slots[slot].clone().ok_or(DECLINED)?,
                dtype,
                layout,
            }),
            Self::List(ref items) => {
                Argument::List(items.iter().map(|item| item.fill(slots)).collect::<Outcome<_>>()?)
            }
        })
    }

    /// Puts the storages of `value` into this one's slots.
    fn keep(&self, value: Argument, slots: &mut Slots) {
        match (self, value) {
            (Self::Tensor { slot, .. }, Argument::Tensor(view)) => {
                slots[*slot] = Some(view.storage)
            }
            (Self::List(items), Argument::List(values)) => {
                items.iter().zip(values).for_each(|(item, value)| item.keep(value, slots));
            }
            _ => {}
        }
    }
}

struct Step {
    kernel: Compute,
    arguments: Vec<Template>,
    result: Template,
    /// The slots whose last use this is.
    released: Vec<usize>,
}

#[derive(Default)]
struct Plan {
    inputs: Vec<Template>,
    steps: Vec<Step>,
    outputs: Vec<Template>,
    slots: usize,
}

#[derive(Default)]
struct Recording {
    plan: Plan,
    /// By the storage's id, so that recording keeps no storage alive.
    slot_of: HashMap<u64, usize>,
    /// The step that last used each slot.
    last_use: Vec<usize>,
}

impl Recording {
    /// A storage that has no slot gets one if it `is_new`, and is else a constant of the graph.
    fn template(&mut self, value: &Argument, is_new: bool) -> Template {
        match value {
            Argument::Tensor(view) if is_new || self.slot_of.contains_key(&view.storage.id) => {
                let slot = *self.slot_of.entry(view.storage.id).or_insert(self.last_use.len());
                self.last_use.resize(self.slot_of.len(), 0);
                self.last_use[slot] = self.plan.steps.len();
                Template::Tensor { slot, dtype: view.dtype, layout: view.layout }
            }
            Argument::List(items) => {
                Template::List(items.iter().map(|item| self.template(item, is_new)).collect())
            }
            _ => Template::Constant(value.clone()),
        }
    }

    fn finish(mut self, outputs: &[Argument]) -> Plan {
        self.plan.outputs = outputs.iter().map(|output| self.template(output, false)).collect();
        self.plan.slots = self.last_use.len();
        for (slot, step) in self.last_use.into_iter().enumerate() {
            if let Some(step) = self.plan.steps.get_mut(step) {
                step.released.push(slot);
            }
        }
        self.plan
    }
}

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

/// Notes a kernel that has run, if this thread is recording.
#[inline]
pub fn record(kernel: Compute, arguments: &[Argument], result: &Argument) {
    RECORDING.with_borrow_mut(|recording| {
        if let Some(recording) = recording {
            let arguments = arguments.iter().map(|it| recording.template(it, false)).collect();
            let result = recording.template(result, true);
            recording.plan.steps.push(Step { kernel, arguments, result, released: Vec::new() });
        }
    });
}

/// Called for whatever a replay would not do again, such as a read.
pub fn forbid_replay() {
    RECORDING.take();
}

#[pyclass(frozen, module = "teletensor._native")]
pub struct Graph {
    function: Py<PyAny>,
    /// No plan for calls that cannot be replayed.
    plans: Mutex<HashMap<Vec<u64>, Option<Arc<Plan>>>>,
    replays: AtomicU64,
}

#[pymethods]
impl Graph {
    #[new]
    fn new(function: Py<PyAny>) -> Self {
        Self { function, plans: Mutex::default(), replays: AtomicU64::new(0) }
    }

    #[getter]
    fn replays(&self) -> u64 {
        self.replays.load(Relaxed)
    }

    #[pyo3(signature = (*inputs))]
    fn __call__<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyList>> {
        let torch = Torch::get()?;
        forbid_replay();
        let parsed: Option<Vec<_>> = inputs.iter().map(|it| Argument::parse(torch, &it)).collect();
        let Some((key, parsed)) = parsed.and_then(|parsed| Some((key(&parsed)?, parsed))) else {
            return self.run(inputs);
        };
        let known = self.plans.lock().get(&key).cloned();
        match known {
            Some(Some(plan)) => {
                self.replays.fetch_add(1, Relaxed);
                replay(torch, &plan, inputs, parsed)
            }
            Some(None) => self.run(inputs),
            None => {
                let mut recording = Recording::default();
                recording.plan.inputs =
                    parsed.iter().map(|it| recording.template(it, true)).collect();
                RECORDING.set(Some(recording));
                let outputs = self.run(inputs);
                let recording = RECORDING.take();
                let outputs = outputs?;
                let results: Option<Vec<_>> = outputs.iter().map(|it| result(torch, &it)).collect();
                let plan =
                    recording.zip(results).map(|(it, results)| Arc::new(it.finish(&results)));
                let mut plans = self.plans.lock();
                if plans.len() == MAX_PLANS {
                    plans.clear();
                }
                plans.insert(key, plan);
                Ok(outputs)
            }
        }
    }
}

impl Graph {
    fn run<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyList>> {
        let outputs = self.function.bind(inputs.py()).call1(inputs)?;
        PyList::new(inputs.py(), outputs.extract::<Vec<Bound<'py, PyAny>>>()?)
    }
}

/// An output that a replay can make again.
fn result(torch: &Torch, output: &Bound<'_, PyAny>) -> Option<Argument> {
    use Argument::{Bool, Float, Int, None, Tensor};
    Argument::parse(torch, output)
        .filter(|it| matches!(it, None | Bool(_) | Int(_) | Float(_) | Tensor(_)))
}

/// All that the kernels of a graph can depend on, but the values on the device.
fn key(inputs: &[Argument]) -> Option<Vec<u64>> {
    let mut key = Vec::new();
    let mut first_use = HashMap::with_capacity(inputs.len());
    let bits = |value: Scalar| [value.to_i64() as u64, value.to_f64().to_bits()];
    for (place, input) in inputs.iter().enumerate() {
        match input {
            Argument::Tensor(view) => {
                let alias = *first_use.entry(view.storage.id).or_insert(place);
                let Layout { offset, .. } = view.layout;
                let head =
                    [0, view.session().index, view.dtype as usize, alias, offset, view.rank()];
                let all = head.iter().chain(view.dims()).chain(view.layout.strides());
                key.extend(all.map(|number| *number as u64));
            }
            Argument::None => key.push(1),
            Argument::Bool(value) => key.extend([2, u64::from(*value)]),
            Argument::Int(value) => key.extend([3, *value as u64]),
            Argument::Float(value) => key.extend([4, value.to_bits()]),
            Argument::HostScalar(value, dtype) => {
                key.extend([5, *dtype as u64].into_iter().chain(bits(*value)));
            }
            _ => return None,
        }
    }
    Some(key)
}

fn replay<'py>(
    torch: &Torch,
    plan: &Plan,
    objects: &Bound<'py, PyTuple>,
    inputs: Vec<Argument>,
) -> PyResult<Bound<'py, PyList>> {
    let py = objects.py();
    let mut slots = vec![None; plan.slots];
    let mut exports = Exports::default();
    for ((template, input), object) in plan.inputs.iter().zip(inputs).zip(objects) {
        if let Argument::Tensor(view) = &input {
            exports.0.entry((view.storage.id, view.dtype)).or_insert((object, view.layout));
        }
        template.keep(input, &mut slots);
    }
    let mut arguments = Vec::new();
    for step in &plan.steps {
        for template in &step.arguments {
            arguments.push(template.fill(&slots)?);
        }
        let result = step.kernel.run(py, &arguments)??;
        arguments.clear();
        step.result.keep(result, &mut slots);
        step.released.iter().for_each(|slot| slots[*slot] = None);
    }
    let output = |template: &Template| match template.fill(&slots)? {
        Argument::Tensor(view) => exports.tensor(py, torch, view),
        other => other.into_object(py, torch),
    };
    PyList::new(py, plan.outputs.iter().map(output).collect::<PyResult<Vec<_>>>()?)
}

/// PyTorch's tensor for each storage that has one, by its id and dtype. An output is that tensor or
/// a view of it, so that autograd sees when one of them is changed in place.
#[derive(Default)]
struct Exports<'py>(HashMap<(u64, DType), (Bound<'py, PyAny>, Layout)>);

impl<'py> Exports<'py> {
    fn tensor(
        &mut self,
        py: Python<'py>,
        torch: &Torch,
        view: View,
    ) -> PyResult<Bound<'py, PyAny>> {
        let layout = view.layout;
        let (base, own) = match self.0.entry((view.storage.id, view.dtype)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let flat = Layout::packed(&[view.storage.nbytes() / view.dtype.size()]);
                let whole = if view.is_whole() { layout } else { flat };
                place.insert((export(py, torch, View { layout: whole, ..view })?, whole))
            }
        };
        if own.offset == layout.offset && own.axes().eq(layout.axes()) {
            return Ok(base.clone());
        }
        base.call_method1(
            intern!(py, "as_strided"),
            (layout.dims(), layout.strides(), layout.offset),
        )
    }
}
