//! A backend that finishes its reads after later requests have run.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use teletensor::backend::{
    Backend, Bytes, Capabilities, CheckedOp, ComputeServer, DeviceInfo, MemoryBudget, Meta,
    PendingRead, StartedRead,
};
use teletensor::{
    CustomOp, CustomOpClient, Device, DeviceKind, Error, ErrorKind, RemoteServer, Result, Tensor,
    TensorSpec,
};
use tensor_testkit::eventually;

use crate::assert_fails;

/// What decides how a read ends.
type Release = fn() -> Result<()>;

struct State {
    releases: Mutex<Receiver<Release>>,
    /// The reads that have been started and not dropped.
    pending: AtomicUsize,
    /// How often the session has had nothing better to do than to wait for one.
    waits: AtomicUsize,
    ops: AtomicUsize,
    has_async_reads: AtomicBool,
}

impl State {
    /// Returns once the session has got as far as it can with all that has been sent.
    fn stalled(&self) {
        // It may have chosen to begin the next wait before the last request came.
        let before = self.waits.load(SeqCst);
        eventually("the session waits for a read", || self.waits.load(SeqCst) > before + 1);
    }
}

/// A backend whose reads are held until they are released, and whose every op adds 1 to each byte.
struct Held(Arc<State>);

struct HeldRead(Arc<State>, Bytes);

impl PendingRead<Held> for HeldRead {
    fn wait(&mut self, _: &mut Held, timeout: Duration) -> Result<Option<Bytes>> {
        self.0.waits.fetch_add(usize::from(!timeout.is_zero()), SeqCst);
        let release = self.0.releases.lock().unwrap().recv_timeout(timeout);
        let Ok(release) = release else { return Ok(None) };
        release().map(|()| Some(self.1.clone()))
    }
}

impl Drop for HeldRead {
    fn drop(&mut self) {
        self.0.pending.fetch_sub(1, SeqCst);
    }
}

impl ComputeServer for Held {
    type Tensor = Bytes;

    fn empty(&mut self, meta: &Meta) -> Result<Bytes> {
        Ok(vec![0; meta.bytes() as usize].into())
    }

    fn write(&mut self, tensor: &mut Bytes, _: u64, data: &[u8]) -> Result<()> {
        *tensor = Bytes::copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, tensor: &Bytes) -> Result<Bytes> {
        Ok(tensor.clone())
    }

    fn start_read(&mut self, tensor: &Bytes) -> Result<StartedRead<Self>> {
        self.0.pending.fetch_add(1, SeqCst);
        Ok(StartedRead::Pending(Box::new(HeldRead(self.0.clone(), tensor.clone()))))
    }

    fn has_async_reads(&self) -> bool {
        self.0.has_async_reads.load(SeqCst)
    }

    fn execute(
        &mut self,
        _: &CheckedOp,
        inputs: &mut Vec<Bytes>,
        outputs: &mut Vec<Bytes>,
    ) -> Result<()> {
        self.0.ops.fetch_add(1, SeqCst);
        outputs.push(inputs[0].iter().map(|byte| byte + 1).collect());
        Ok(())
    }
}

fn held(memory: u64) -> (Device, Arc<State>, Sender<Release>) {
    let (release, releases) = channel();
    let state = Arc::new(State {
        releases: Mutex::new(releases),
        pending: 0.into(),
        waits: 0.into(),
        ops: 0.into(),
        has_async_reads: true.into(),
    });
    let shared = state.clone();
    let info = DeviceInfo::new("held", DeviceKind::Other, Capabilities::all());
    let backend = Backend::new(info, MemoryBudget::new(memory), move |_| Held(shared.clone()));
    (Device::from_backend("held", backend), state, release)
}

fn bytes(value: u8, len: usize, device: &Device) -> Tensor {
    Tensor::from_vec(vec![value; len], [len], device).unwrap()
}

fn is_ready(result: &mut (impl Future + Unpin)) -> bool {
    std::pin::Pin::new(result).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn later_batches_run_while_a_read_is_held_and_later_replies_wait_for_it() {
    for served in [false, true] {
        let (local, state, release) = held(1 << 30);
        let server = RemoteServer::new([&local]).with_websocket("127.0.0.1:0").start().unwrap();
        let device = if served { server.device_strings()[0].parse().unwrap() } else { local };
        let x = bytes(1, 2, &device);
        let mut first = x.to_vec_async::<u8>();
        state.stalled();
        let second = x.add(1).unwrap().to_vec_async::<u8>();
        let mut synced = device.sync_async();
        eventually("the second read starts", || state.pending.load(SeqCst) == 2);
        state.stalled();
        assert_eq!(state.ops.load(SeqCst), 1);
        assert!(!is_ready(&mut first));

        release.send(|| Ok(())).unwrap();
        assert_eq!(first.wait().unwrap(), [1, 1]);
        state.stalled();
        assert!(!is_ready(&mut synced));
        release.send(|| Ok(())).unwrap();
        synced.wait().unwrap();
        assert_eq!(second.wait().unwrap(), [2, 2]);
    }
}

#[test]
fn at_most_16_reads_are_pending() {
    let (device, state, release) = held(1 << 30);
    let reads: Vec<_> = (0..40).map(|i| bytes(i, 1, &device).to_vec_async::<u8>()).collect();
    state.stalled();
    assert_eq!(state.pending.load(SeqCst), 16);
    for (i, read) in (0..).zip(reads) {
        release.send(|| Ok(())).unwrap();
        assert_eq!(read.wait().unwrap(), [i]);
    }
}

#[test]
fn pending_reads_share_the_memory_limit() {
    for has_async_reads in [true, false] {
        let (device, state, release) = held(1000);
        state.has_async_reads.store(has_async_reads, SeqCst);
        let x = bytes(1, 600, &device);
        let reads = [x.to_vec_async::<u8>(), x.to_vec_async(), x.add(1).unwrap().to_vec_async()];
        state.stalled();
        // The second has no room beside the first, and holds up the op behind it.
        assert_eq!(state.ops.load(SeqCst), 0);
        // It has started only on a backend that did not say that its reads are pending.
        assert_eq!(state.pending.load(SeqCst), if has_async_reads { 1 } else { 2 });
        for (read, value) in reads.into_iter().zip([1, 1, 2]) {
            release.send(|| Ok(())).unwrap();
            assert_eq!(read.wait().unwrap(), [value; 600]);
        }
        assert_fails(bytes(1, 1001, &device).to_vec::<u8>(), ErrorKind::OutOfMemory, "1001 B");
        assert_eq!(state.pending.load(SeqCst), 0);
    }
}

#[test]
fn a_profiled_read_keeps_to_the_memory_limit() {
    // The recording needs room too.
    let limit: usize = 8 << 20;
    let (device, _, _release) = held(limit as u64);
    let large = bytes(1, limit + 1, &device);
    let small = bytes(7, 1, &device);
    let work = || (large.to_vec::<u8>().map(drop), small.to_vec::<u8>());
    let ((refused, fine), profile) = device.profile(work).unwrap();
    assert_fails(refused, ErrorKind::OutOfMemory, "read: out of memory");
    assert_eq!(fine.unwrap(), [7]);

    // The refusal does not cost the next read its place in the trace.
    let mut trace = Vec::new();
    profile.write_trace(&mut trace).unwrap();
    assert!(String::from_utf8(trace).unwrap().contains("wire: answer"));
}

#[test]
fn the_inputs_of_a_custom_op_keep_to_the_memory_limit() {
    let (local, _, _release) = held(1000);
    let rule = |_: &[TensorSpec], ()| Ok(Vec::new());
    let handler = |_: &Device, _: &[Tensor], ()| Ok(Vec::new());
    let server = RemoteServer::new([&local])
        .with_custom_op(CustomOp::new("ignore", rule, handler))
        .with_websocket("127.0.0.1:0")
        .start()
        .unwrap();
    let device: Device = server.device_strings()[0].parse().unwrap();
    let client = CustomOpClient::new(&device);
    let x = bytes(1, 600, &device);
    client.call("ignore", &[&x], &(), &[]).unwrap();
    device.sync().unwrap();
    client.call("ignore", &[&x, &x], &(), &[]).unwrap();
    assert_fails(device.sync(), ErrorKind::OutOfMemory, "read: out of memory");
}

#[test]
fn a_read_that_fails_or_panics_late_fails_alone() {
    let (device, _, release) = held(1 << 30);
    let x = bytes(7, 1, &device);
    let [failed, panicked, fine] = [(); 3].map(|()| x.to_vec_async::<u8>());
    release.send(|| Err(Error::new(ErrorKind::Unsupported, "no bytes"))).unwrap();
    release.send(|| panic!("on purpose")).unwrap();
    release.send(|| Ok(())).unwrap();
    assert_fails(failed.wait(), ErrorKind::Unsupported, "no bytes");
    assert_fails(panicked.wait(), ErrorKind::Internal, "on purpose");
    assert_eq!(fine.wait().unwrap(), [7]);
}

#[test]
fn a_session_that_stops_fails_its_pending_reads_and_drops_them() {
    // With a sync behind the read, the session is waiting for it and not for requests.
    for syncs in [false, true] {
        let (local, state, _release) = held(1 << 30);
        let server = RemoteServer::new([&local]).with_websocket("127.0.0.1:0").start().unwrap();
        let device: Device = server.device_strings()[0].parse().unwrap();
        let read = bytes(1, 1, &device).to_vec_async::<u8>();
        let _synced = syncs.then(|| device.sync_async());
        state.stalled();
        drop(server);
        assert_eq!(read.wait().unwrap_err().kind(), ErrorKind::EndedByOperator);
        eventually("the read is dropped", || state.pending.load(SeqCst) == 0);
    }
}
