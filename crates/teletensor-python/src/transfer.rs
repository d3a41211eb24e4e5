//! Uploads and reads.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_channel::oneshot;
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use teletensor::{DType, Error, ErrorKind, Pending, Result, Scalar, Tensor, WeightData, bf16, f16};

use crate::argument::{Argument, view_of};
use crate::dlpack::{read_host, write_host};
use crate::error::exception;
use crate::graph::forbid_replay;
use crate::session::{Session, wait};
use crate::storage::{Content, Deferred, Storage};
use crate::view::{View, remembered};

/// The most bytes of weights that wait in this process to be offered in one round trip.
const GATHERED_LIMIT: u64 = 512 << 20;
/// A wait below this is not worth a word.
const LONG_WAIT: Duration = Duration::from_millis(2);

/// Weights that the server's store has not been asked about.
#[derive(Default)]
pub struct Gathered {
    weights: Vec<(WeightData, Weak<Storage>, Deferred)>,
    bytes: u64,
}

#[pyfunction]
pub fn upload(
    target: &Bound<'_, PyAny>,
    source: &Bound<'_, PyAny>,
    as_weight: bool,
) -> PyResult<()> {
    forbid_replay();
    let py = target.py();
    let view = view_of(target)?;
    if view.numel() <= 1 {
        let element = read_host(source, &view, |bytes| decode(bytes, view.dtype))?;
        match element {
            None => return Ok(()),
            Some(value) if !value.to_f64().is_nan() => return Ok(view.fill(value)?),
            Some(_) => {}
        }
    }
    if as_weight && view.is_whole() && view.layout.is_contiguous() {
        let bytes = read_host(source, &view, |bytes| bytes.to_vec())?;
        return gather(py, &view, bytes);
    }
    wait(py, view.device().ready())?;
    let mut reader =
        HostReader { source: source.clone().unbind(), view: &view, done: 0, error: None };
    let sent =
        py.detach(|| Tensor::from_reader(&mut reader, view.dims(), view.dtype, view.device()));
    match reader.error {
        Some(error) => Err(error),
        None => Ok(view.write(sent.map_err(exception)?)?),
    }
}

/// Reads a CPU tensor a chunk at a time, each once the link has room for it.
struct HostReader<'a> {
    source: Py<PyAny>,
    view: &'a View,
    done: usize,
    error: Option<PyErr>,
}

impl std::io::Read for HostReader<'_> {
    fn read(&mut self, chunk: &mut [u8]) -> std::io::Result<usize> {
        let copied = Python::attach(|py| {
            py.check_signals()?;
            wait(py, self.view.device().ready())?;
            read_host(self.source.bind(py), self.view, |bytes| {
                chunk.copy_from_slice(&bytes[self.done..][..chunk.len()]);
            })
        });
        self.done += chunk.len();
        self.error = copied.err();
        if self.error.is_some() { Err(std::io::ErrorKind::Other.into()) } else { Ok(chunk.len()) }
    }
}

/// `bytes` are a copy, since the program may change its tensor before the server has them.
fn gather(py: Python<'_>, view: &View, bytes: Vec<u8>) -> PyResult<()> {
    let read_at = move |offset, out: &mut [u8]| {
        out.copy_from_slice(&bytes[offset as usize..][..out.len()]);
        Ok(())
    };
    let weight = WeightData::new(view.dims(), view.dtype, read_at).map_err(exception)?;
    let session = Arc::downgrade(view.session());
    let own = [weight.clone()];
    let device = view.device().clone();
    let load: Deferred = Arc::new(move || {
        let others = || {
            let Some(session) = session.upgrade() else { return own.to_vec() };
            let gathered = session.weights.lock();
            gathered.weights.iter().map(|it| it.0.clone()).chain(own.clone()).collect()
        };
        Tensor::load_weights(&own, own[0].dtype(), &device, Some(&others), &drop)
    });
    view.storage.set(Content::Deferred(load.clone()));

    let mut gathered = view.session().weights.lock();
    gathered.bytes += weight.bytes();
    gathered.weights.push((weight, Arc::downgrade(&view.storage), load));
    let is_full = gathered.bytes >= GATHERED_LIMIT;
    drop(gathered);
    if is_full { flush(py, view.session()) } else { Ok(()) }
}

/// Sends the gathered weights. One that this does not get to is sent at its first use.
pub fn flush(py: Python<'_>, session: &Session) -> PyResult<()> {
    let mut weights = std::mem::take(&mut *session.weights.lock()).weights;
    weights.retain(|(_, storage, load)| storage.upgrade().is_some_and(|it| it.is_deferred(load)));
    if weights.is_empty() {
        return Ok(());
    }
    let offered: Vec<_> = weights.iter().map(|it| it.0.clone()).collect();
    let loads: Vec<_> = weights.iter().map(|it| it.2.clone()).collect();
    let device = session.device.clone();
    // The store's calls block, so they get a thread, and this one still hears Ctrl+C.
    let (sender, loaded) = oneshot::channel();
    std::thread::Builder::new().name("teletensor-weights".into()).spawn(move || {
        let wanted = loads.iter().take_while(|_| !sender.is_canceled());
        let values: Result<Vec<_>> =
            device.offer_weights(&offered).and_then(|()| wanted.map(|load| load()).collect());
        drop(sender.send(values));
    })?;
    let lost = |_| Error::new(ErrorKind::Internal, "the thread that sends weights has ended");
    let values = wait(py, async { loaded.await.map_err(lost).flatten() })?;
    for ((_, storage, load), value) in weights.into_iter().zip(values) {
        if let Some(storage) = storage.upgrade().filter(|it| it.is_deferred(&load)) {
            storage.set(Content::Value(value));
        }
    }
    Ok(())
}

#[pyfunction]
pub fn flush_weights(py: Python<'_>) -> PyResult<()> {
    Session::all().iter().try_for_each(|session| flush(py, session))
}

static LISTENER: Mutex<Option<Py<PyAny>>> = Mutex::new(None);

#[pyfunction]
pub fn set_wait_listener(listener: Py<PyAny>) {
    *LISTENER.lock() = Some(listener);
}

/// A read that is queued.
#[pyclass(module = "teletensor._native")]
pub struct Read {
    view: View,
    pending: Mutex<Pending<Vec<Bytes>>>,
    arrived: Option<Result<Vec<Bytes>>>,
}

impl Read {
    fn start(view: &View, value: &Tensor) -> Self {
        Self { view: view.clone(), pending: Mutex::new(value.read_chunks()), arrived: None }
    }

    fn chunks(&mut self, py: Python<'_>) -> PyResult<Vec<Bytes>> {
        let session = self.view.session();
        let start = Instant::now();
        if self.arrived.is_none() {
            session.blocking_reads.fetch_add(1, Relaxed);
            let pending = self.pending.get_mut();
            self.arrived = Some(wait(py, async { Ok(pending.await) })?);
        }
        let waited = start.elapsed();
        let arrived = self.arrived.clone().ok_or_else(|| PyRuntimeError::new_err("no answer"))?;
        let chunks = arrived.map_err(|error| {
            // The failure is told here, and so not again by the next `synchronize`.
            drop(session.device.sync_async());
            exception(error)
        })?;
        let listener = LISTENER.lock().as_ref().map(|it| it.clone_ref(py));
        if let Some(listener) = listener.filter(|_| waited >= LONG_WAIT) {
            listener.call1(py, (session.index, waited.as_secs_f64()))?;
        }
        Ok(chunks)
    }
}

#[pymethods]
impl Read {
    #[new]
    fn new(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        forbid_replay();
        let view = view_of(source)?;
        Ok(Self::start(&view, &view.tensor().map_err(exception)?))
    }

    fn is_ready(&mut self) -> bool {
        if self.arrived.is_none() {
            let pending = Pin::new(self.pending.get_mut());
            self.arrived = tensor_platform::block_on(pending, Some(Duration::ZERO), "").ok();
        }
        self.arrived.is_some()
    }

    fn finish(&mut self, target: &Bound<'_, PyAny>) -> PyResult<()> {
        let chunks = self.chunks(target.py())?;
        write_host(target, &self.view, |mut left| {
            for chunk in chunks {
                let (part, rest) = left.split_at_mut(chunk.len());
                part.copy_from_slice(&chunk);
                left = rest;
            }
        })
    }
}

/// The only element of `view`.
pub fn item(py: Python<'_>, view: &View) -> PyResult<Argument> {
    forbid_replay();
    let element = match view.known() {
        Some(known) => known,
        None => {
            let whole = view.is_whole().then(|| view.storage.value(view.dtype));
            let value = whole.unwrap_or_else(|| view.tensor()).map_err(exception)?;
            let bytes = Read::start(view, &value).chunks(py)?.concat();
            let element = decode(&bytes, view.dtype);
            let element = element.ok_or_else(|| PyRuntimeError::new_err("the read was empty"))?;
            if let Some(exact) = remembered(element, view.dtype).filter(|it| !it.to_f64().is_nan())
            {
                view.storage.learn(&value, exact);
            }
            element
        }
    };
    Ok(match view.dtype {
        DType::Bool => Argument::Bool(element.to_i64() != 0),
        dtype if dtype.is_float() => Argument::Float(element.to_f64()),
        _ => Argument::Int(element.to_i64()),
    })
}

/// The element that `bytes` are, if they are one.
fn decode(bytes: &[u8], dtype: DType) -> Option<Scalar> {
    macro_rules! read {
        ($type:ty) => {
            <$type>::from_le_bytes(bytes.try_into().ok()?)
        };
    }
    Some(match dtype {
        DType::F64 => read!(f64).into(),
        DType::F32 => read!(f32).into(),
        DType::F16 => read!(f16).to_f64().into(),
        DType::BF16 => read!(bf16).to_f64().into(),
        DType::I64 => read!(i64).into(),
        DType::I32 => read!(i32).into(),
        DType::U32 => read!(u32).into(),
        DType::I16 => read!(i16).into(),
        DType::I8 => read!(i8).into(),
        DType::Bool => (read!(u8) != 0).into(),
        _ => read!(u8).into(),
    })
}
