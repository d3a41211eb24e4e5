//! One session's state, and the call of one kernel.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;
use teletensor::backend::{MemoryBudget, Meta, Op, StopFlag};
use teletensor::{DType, Result};

use super::faults::Faults;
use super::interpreter::{Object, ThreadState, python};
use super::view::View;
use super::{Host, fields, precision};

/// About how many seconds of work a session gives a GPU at once. With two such slices queued it
/// waits, so that others get their turn, and little is left to run once it has ended.
const SLICE: f64 = 0.02;

pub type Views = SmallVec<[View; 4]>;

pub struct Context {
    pub host: Arc<Host>,
    pub budget: MemoryBudget,
    pub stop: StopFlag,
    pub faults: Faults,
    pub copies: u64,
    pub launches: u64,
    /// The package's `Queue`.
    queue: Result<Object>,
    /// The seconds of work in the slice that is being queued.
    queued: f64,
    /// All the bytes that it has had.
    allocated: u64,
    // The last field, since the others need Python as they are dropped.
    _thread: ThreadState,
}

impl Context {
    pub fn new(host: Arc<Host>, budget: MemoryBudget) -> Self {
        let thread = ThreadState::new();
        let queue = python(|py| Ok(host.object.bind(py).call_method0("open_queue")?.into()));
        Self {
            host,
            budget,
            stop: StopFlag::default(),
            faults: Faults::default(),
            copies: 0,
            launches: 0,
            queue,
            queued: 0.0,
            allocated: 0,
            _thread: thread,
        }
    }

    /// Runs `work` on the session's `Queue`.
    pub fn with_queue<T>(&self, work: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        let queue = self.queue.as_ref().map_err(Clone::clone)?;
        python(|py| work(queue.bind(py)))
    }

    /// Counts work that is about to be queued, and waits if the session is far ahead of a GPU.
    #[inline]
    pub fn pace(&mut self, seconds: f64) -> Result<()> {
        if self.queued >= SLICE {
            self.queued = 0.0;
            self.with_queue(|queue| queue.call_method0("end_slice").map(drop))?;
            self.stop.check()?;
        }
        self.queued += seconds;
        Ok(())
    }

    fn invoke<'py>(
        &self,
        kernel: &Bound<'py, PyAny>,
        op: &Op,
        inputs: &[View],
        out: Option<&View>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = kernel.py();
        let mut arguments = fields::Arguments::new();
        for input in inputs {
            arguments.push(input.tensor(py, &self.host)?);
        }
        fields::append(py, &self.host, op, inputs, &mut arguments)?;
        let arguments = PyTuple::new(py, arguments)?;
        let Some(out) = out else { return kernel.call1(arguments) };
        let keywords = PyDict::new(py);
        keywords.set_item(intern!(py, "out"), out.tensor(py, &self.host)?)?;
        kernel.call(arguments, Some(&keywords))
    }

    /// Calls a kernel that gives new tensors.
    pub fn make(&mut self, op: &Op, inputs: &[View], metas: &[Meta]) -> Result<Views> {
        let kernel = self.host.kernel(op)?;
        let bytes = metas.iter().fold(0u64, |sum, meta| sum.saturating_add(meta.bytes()));
        let mut reserved = self.budget.reserve(bytes)?;
        self.allocated = self.allocated.saturating_add(bytes);
        self.launches += 1;
        // After the reservation, which may wait for a session that waits for this.
        let _precision = precision::hold(&self.host, op, metas[0].dtype)?;
        python(|py| {
            let made = self.invoke(kernel.bind(py), op, inputs, None)?;
            let view = |(place, meta): (usize, &Meta)| {
                let tensor = if metas.len() == 1 { made.clone() } else { made.get_item(place)? };
                View::of_result(&self.host, tensor, meta, reserved.split_off(meta.bytes()))
            };
            metas.iter().enumerate().map(view).collect()
        })
    }

    pub fn make_one(&mut self, op: &Op, inputs: &[View], meta: &Meta) -> Result<View> {
        Ok(self.make(op, inputs, std::slice::from_ref(meta))?.remove(0))
    }

    /// Calls a kernel that writes its results to `out`, or else to its first inputs.
    #[inline]
    pub fn update(&mut self, op: &Op, inputs: &[View], out: Option<&View>) -> Result<()> {
        let kernel = self.host.kernel(op)?;
        self.launches += 1;
        python(|py| self.invoke(kernel.bind(py), op, inputs, out).map(drop))
    }

    pub fn zeros(&mut self, meta: &Meta) -> Result<View> {
        let op = Op::Full { dims: meta.shape[..].into(), dtype: meta.dtype, value: 0.into() };
        self.make_one(&op, &[], meta)
    }

    /// A packed copy.
    pub fn pack(&mut self, x: &View) -> Result<View> {
        self.make_one(&Op::Contiguous, std::slice::from_ref(x), &x.meta()?)
    }

    pub fn packed(&mut self, x: &View) -> Result<View> {
        if x.is_packed() { Ok(x.clone()) } else { self.pack(x) }
    }

    /// An integer tensor as `i64`. What was expanded stays so.
    pub fn widen(&mut self, x: &View) -> Result<View> {
        let distinct = x.unexpanded();
        let meta = Meta::new(distinct.dims(), DType::I64)?;
        let wide = self.make_one(&Op::Cast { dtype: DType::I64 }, &[distinct], &meta)?;
        Ok(wide.with(wide.layout.expand(x.dims())))
    }

    /// Replaces `x` by a copy, unless it may be overwritten as it is.
    pub fn make_exclusive(&mut self, x: &mut View) -> Result<()> {
        if !x.is_exclusive() {
            self.copies += 1;
            *x = self.pack(x)?;
        }
        Ok(())
    }

    /// Writes `source` to a view of a buffer that is exclusive.
    pub fn assign(&mut self, target: &View, source: &View) -> Result<()> {
        self.launches += 1;
        python(|py| {
            let source = source.tensor(py, &self.host)?;
            target.tensor(py, &self.host)?.call_method1(intern!(py, "copy_"), (source,)).map(drop)
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // PyTorch's tensors on the CPU lie in this thread's part of the heap.
        if self.host.hardware.is_cpu {
            tensor_compute::heap::freed(self.allocated.min(u32::MAX.into()));
        }
    }
}
