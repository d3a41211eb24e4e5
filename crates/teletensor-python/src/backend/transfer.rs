//! Uploads and reads, through memory of the host that the session's `Queue` provides.
#![allow(unsafe_code, reason = "the stable ABI of Python 3.10 has no buffers")]

use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use teletensor::backend::{Bytes, PendingRead};
use teletensor::{DType, Result};

use super::context::Context;
use super::faults::PendingError;
use super::interpreter::{Object, python};
use super::view::View;

/// The bytes that reach a GPU in a second. This bounds the pinned memory of queued uploads too.
const UPLOAD_SPEED: f64 = 2e9;
const POLL: Duration = Duration::from_micros(20);

/// Where the `len` bytes of a contiguous tensor on the CPU lie.
fn address(tensor: &Bound<'_, PyAny>, len: usize) -> PyResult<*mut u8> {
    let py = tensor.py();
    let fits = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
        && tensor.getattr(intern!(py, "nbytes"))?.extract::<usize>()? == len;
    if !fits {
        return Err(PyRuntimeError::new_err(format!("it has no {len} bytes on the host")));
    }
    Ok(tensor.call_method0(intern!(py, "data_ptr"))?.extract::<usize>()? as *mut u8)
}

pub fn upload(cx: &mut Context, target: &View, offset: u64, data: &[u8]) -> Result<()> {
    if data.is_empty() {
        return Ok(());
    }
    cx.pace(data.len() as f64 / UPLOAD_SPEED)?;
    let part = tensor_ir::Layout::of(offset as usize, [(data.len(), 1)]);
    let part = target.retyped(part, DType::U8);
    cx.with_queue(|queue| {
        let py = queue.py();
        let part = part.tensor(py, &cx.host)?;
        let staged = queue.call_method1(intern!(py, "stage"), (&part,))?;
        // SAFETY: `staged` has these bytes, and is new or part of a tensor that nothing has read.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(address(&staged, data.len())?, data.len()) };
        let is_bool = target.dtype == DType::Bool;
        py.detach(|| {
            bytes.copy_from_slice(data);
            if is_bool {
                bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
        });
        queue.call_method1(intern!(py, "upload"), (staged, part)).map(drop)
    })
}

/// A tensor on its way to the host, with the outcomes of the checks before it.
pub struct Download {
    /// The package's `Download`.
    object: Object,
    /// Holding it keeps later ops from overwriting it.
    source: Option<View>,
    pending: PendingError,
}

impl Download {
    /// Without a `source`, it only waits for the queued work and fetches the checks.
    pub fn start(cx: &mut Context, source: Option<&View>, pending: PendingError) -> Result<Self> {
        let source = match source.filter(|it| it.numel() > 0) {
            Some(source) if !source.layout.is_contiguous() => Some(cx.pack(source)?),
            other => other.cloned(),
        };
        let object = cx.with_queue(|queue| {
            let tensor = source.as_ref().map(|it| it.tensor(queue.py(), &cx.host)).transpose()?;
            Ok(queue.call_method1(intern!(queue.py(), "download"), (tensor,))?.into())
        })?;
        Ok(Self { object, source, pending })
    }

    pub fn finish(mut self, cx: &mut Context) -> Result<Bytes> {
        loop {
            if let Some(bytes) = self.wait(cx, Duration::from_millis(1))? {
                return Ok(bytes);
            }
            cx.stop.check()?;
        }
    }

    fn bytes(&self) -> Result<Bytes> {
        let Some(source) = &self.source else { return Ok(Bytes::new()) };
        let len = source.numel() * source.dtype.size();
        let start = python(|py| address(&self.object.bind(py).getattr(intern!(py, "host"))?, len))?;
        // SAFETY: `object` keeps these bytes alive, and nothing writes them once they have arrived.
        Ok(Bytes::copy_from_slice(unsafe { std::slice::from_raw_parts(start, len) }))
    }
}

impl PendingRead<Context> for Download {
    fn wait(&mut self, cx: &mut Context, timeout: Duration) -> Result<Option<Bytes>> {
        let start = Instant::now();
        loop {
            let extremes: Option<Vec<[i64; 2]>> = cx.with_queue(|queue| {
                queue.call_method1(intern!(queue.py(), "poll"), (&*self.object,))?.extract()
            })?;
            if let Some(extremes) = extremes {
                cx.faults.resolve(extremes);
                return self.pending.check().and_then(|()| self.bytes()).map(Some);
            } else if start.elapsed() >= timeout {
                return Ok(None);
            }
            std::thread::sleep(POLL);
        }
    }
}
