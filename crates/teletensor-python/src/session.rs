//! The sessions behind PyTorch's device indices, and waiting on them.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use teletensor::{ConnectionState, DType, Device, Error, Precision, RemoteOptions};
use tensor_platform::Process;

use crate::error::{Failure, Outcome, exception};
use crate::graph::forbid_replay;
use crate::transfer::Gathered;

/// PyTorch keeps a device's index in an `i8`.
const MAX_DEVICES: usize = 127;

pub struct Session {
    pub index: usize,
    pub device: Device,
    /// The bytes that the device can ever give to this session.
    pub limit: u64,
    pub allocated: AtomicU64,
    pub peak: AtomicU64,
    pub blocking_reads: AtomicU64,
    pub weights: Mutex<Gathered>,
    kernel_calls: AtomicU32,
    /// The arguments of `connect`.
    origin: (Option<String>, Option<String>),
    process: Process,
}

static SESSIONS: RwLock<Vec<Arc<Session>>> = RwLock::new(Vec::new());

impl Session {
    pub fn at(index: usize) -> Outcome<Arc<Self>> {
        SESSIONS.read().get(index).cloned().ok_or_else(|| {
            Failure::Failed(Error::invalid(format!(
                "there is no device teletensor:{index}; each teletensor.connect() adds one"
            )))
        })
    }

    pub fn all() -> Vec<Arc<Self>> {
        SESSIONS.read().clone()
    }

    /// Called before each kernel. An op blocks while the device is far behind, so now and then this
    /// waits for the room of many, where other threads and Ctrl+C get their turn.
    #[inline]
    pub fn pace(&self, py: Python<'_>) -> PyResult<()> {
        let calls = self.kernel_calls.load(Relaxed).wrapping_add(1);
        self.kernel_calls.store(calls, Relaxed);
        if calls.is_multiple_of(32) { wait(py, self.device.ready()) } else { Ok(()) }
    }

    fn is_lost(&self) -> bool {
        if !self.process.is_current() {
            return true;
        }
        match self.device.watch_connection() {
            Ok(Some(watch)) => matches!(watch.state(), ConnectionState::Ended(_)),
            Ok(None) => false,
            Err(_) => true,
        }
    }
}

/// The result of `future`. If it is not there at once, the GIL is released and Ctrl+C is heard.
pub fn wait<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = teletensor::Result<T>> + Send,
) -> PyResult<T> {
    const SIGNAL_CHECK: Duration = Duration::from_millis(50);
    let mut future = pin!(future);
    let mut done = tensor_platform::block_on(future.as_mut(), Some(Duration::ZERO), "");
    loop {
        if let Ok(result) = done {
            return result.map_err(exception);
        }
        py.check_signals()?;
        done = py.detach(|| tensor_platform::block_on(future.as_mut(), Some(SIGNAL_CHECK), ""));
    }
}

fn open(py: Python<'_>, spec: Option<&str>, token: Option<&str>) -> PyResult<Device> {
    let invalid = |error: Error| PyValueError::new_err(error.to_string());
    let Some(spec) = spec else { return py.detach(Device::from_env).map_err(exception) };
    if spec.starts_with("torch:") {
        // A client holds the GIL while it waits for room in a queue, and the backend needs it.
        return Err(PyValueError::new_err(format!(
            "{spec} is a device of a server: run `teletensor serve --device {spec}`, and connect \
             to the address that it prints"
        )));
    } else if !spec.contains("://") {
        return py.detach(|| spec.parse()).map_err(invalid);
    }
    let mut options = spec.parse::<RemoteOptions>().map_err(invalid)?.new_session();
    if let Some(token) = token {
        options = options.credential(token.to_owned());
    }
    let connected = options.init_async();
    wait(py, async { Ok(connected.await?) })
}

#[pyfunction]
#[pyo3(signature = (spec, token))]
pub fn connect(py: Python<'_>, spec: Option<String>, token: Option<String>) -> PyResult<usize> {
    let spec = spec.or_else(|| std::env::var("TELETENSOR_DEVICE").ok());
    let origin = (spec.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()), token);
    let find = |all: &[Arc<Session>]| all.iter().position(|it| it.origin == origin);
    let all = Session::all();
    if let Some(known) = find(&all).map(|index| &all[index]).filter(|it| !it.is_lost()) {
        // A link that is down may come back, or find that the session is gone.
        match wait(py, known.device.memory_async()) {
            Ok(_) => return Ok(known.index),
            Err(error) if !known.is_lost() => return Err(error),
            Err(_) => {}
        }
    }
    let device = open(py, origin.0.as_deref(), origin.1.as_deref())?;
    let limit = wait(py, device.memory_async())?.limit;

    let mut all = SESSIONS.write();
    let index = find(&all).unwrap_or(all.len());
    if index == MAX_DEVICES {
        return Err(PyValueError::new_err(format!("PyTorch takes at most {MAX_DEVICES} devices")));
    }
    let session = Arc::new(Session {
        index,
        device,
        limit,
        allocated: AtomicU64::new(0),
        peak: AtomicU64::new(0),
        blocking_reads: AtomicU64::new(0),
        weights: Mutex::default(),
        kernel_calls: AtomicU32::new(0),
        origin,
        process: Process::current(),
    });
    match all.get_mut(index) {
        Some(lost) => *lost = session,
        None => all.push(session),
    }
    Ok(index)
}

#[pyfunction]
pub fn device_count() -> usize {
    SESSIONS.read().len()
}

#[pyfunction]
pub fn device_name(device: usize) -> PyResult<String> {
    Ok(Session::at(device)?.device.name().map_err(exception)?.to_owned())
}

#[pyfunction]
pub fn has_f64(device: usize) -> PyResult<bool> {
    Session::at(device)?.device.supports(DType::F64).map_err(exception)
}

#[pyfunction]
pub fn synchronize(py: Python<'_>, device: usize) -> PyResult<()> {
    let session = Session::at(device)?;
    crate::transfer::flush(py, &session)?;
    wait(py, session.device.sync_async())
}

#[pyfunction]
pub fn stats(py: Python<'_>, device: usize) -> PyResult<HashMap<&'static str, u64>> {
    let session = Session::at(device)?;
    let stats = wait(py, session.device.stats_async())?;
    Ok(HashMap::from([
        ("blocking_reads", session.blocking_reads.load(Relaxed)),
        ("bytes_received", stats.bytes_received),
        ("bytes_sent", stats.bytes_sent),
        ("copies", stats.copies),
        ("kernel_compilations", stats.kernel_compilations),
        ("fused_ops", stats.fused_ops),
        ("kernel_launches", stats.kernel_launches),
        ("moves_direct", stats.moves_direct),
        ("moves_in_server", stats.moves_in_server),
        ("moves_through_client", stats.moves_through_client),
        ("ops", stats.ops),
        ("reconnects", stats.reconnects),
        ("tensor_core_launches", stats.tensor_core_launches),
        ("tensors", stats.tensors),
    ]))
}

#[pyfunction]
pub fn round_trip(py: Python<'_>, device: usize) -> PyResult<f64> {
    let start = Instant::now();
    memory(py, device).map(|_| start.elapsed().as_secs_f64())
}

#[pyfunction]
pub fn memory(py: Python<'_>, device: usize) -> PyResult<(u64, u64)> {
    let memory = wait(py, Session::at(device)?.device.memory_async())?;
    Ok((memory.used, memory.limit))
}

#[pyfunction]
pub fn allocated(device: usize) -> PyResult<(u64, u64)> {
    let session = Session::at(device)?;
    Ok((session.allocated.load(Relaxed), session.peak.load(Relaxed)))
}

#[pyfunction]
pub fn reset_peak(device: usize) -> PyResult<()> {
    let session = Session::at(device)?;
    session.peak.store(session.allocated.load(Relaxed), Relaxed);
    Ok(())
}

#[pyfunction]
pub fn rng_state(device: usize) -> PyResult<(u64, u64)> {
    forbid_replay();
    Ok(<[u64; 2]>::from(Session::at(device)?.device.rng_state()).into())
}

#[pyfunction]
pub fn set_rng_state(device: usize, seed: u64, drawn: u64) -> PyResult<()> {
    forbid_replay();
    Session::at(device)?.device.set_rng_state([seed, drawn].into());
    Ok(())
}

#[pyfunction]
pub fn set_matmul_precision(device: usize, precision: &str) -> PyResult<()> {
    let precision = match precision {
        "highest" => Precision::Highest,
        "high" => Precision::High,
        "medium" => Precision::Medium,
        _ => return Err(PyValueError::new_err("the precision is highest, high or medium")),
    };
    Session::at(device)?.device.set_matmul_precision(precision);
    Ok(())
}
