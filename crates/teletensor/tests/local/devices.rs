use std::io::Write;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};

use teletensor::backend::{
    Backend, Bytes, Capabilities, CheckedOp, ComputeServer, DeviceInfo, MemoryBudget, Meta, Op,
};
use teletensor::transport::memory;
use teletensor::{
    CpuOptions, DType, Device, DeviceKind, DeviceType, ErrorKind, RemoteHost, RemoteServer, Result,
    Tensor,
};
use tensor_testkit::{conformance, eventually};

use crate::cpu;

#[test]
fn the_cpu_passes_the_conformance_suite() {
    let device = cpu();
    // So no case is left out.
    assert!(DType::ALL.iter().all(|&dtype| device.supports(dtype) == Ok(true)));
    assert_eq!(conformance::run(&device).unwrap(), conformance::count(&device).unwrap());
}

/// The suite's cases are too small to be fused by default.
#[test]
fn each_instruction_set_passes_the_conformance_suite_with_fusion_and_without() {
    for options in CpuOptions::default().threads(3).large_from(0).for_each_instruction_set() {
        for fusion in [true, false] {
            let device = Device::cpu_with(&options.clone().fusion(fusion));
            assert_eq!(conformance::run(&device).unwrap(), conformance::count(&cpu()).unwrap());
            assert_eq!(device.stats().unwrap().fused_ops > 0, fusion);
            // Written past the test runner, which hides what a passing test prints.
            writeln!(std::io::stderr(), "RAN: {}, fusion: {fusion}", device.name().unwrap())
                .unwrap();
        }
    }
}

#[test]
fn the_portable_kernels_pass_the_conformance_suite() {
    let device = Device::cpu_with(&CpuOptions::default().portable(true).threads(3));
    assert!(device.name().unwrap().contains("portable"));
    assert_eq!(conformance::run(&device).unwrap(), conformance::count(&cpu()).unwrap());
}

#[test]
fn a_server_behind_an_in_memory_link_passes_a_sample_of_the_conformance_suite() {
    let (connector, listener) = memory::transport();
    let server = RemoteServer::new([cpu()]).with_listener(listener).start().unwrap();
    assert_eq!(server.local_addr(), None);
    let device = Device::remote_options(&RemoteHost::custom("memory", connector)).init().unwrap();
    let expected = conformance::count(&cpu()).unwrap() / conformance::SAMPLED;
    assert_eq!(conformance::run_sample(&device, 4).unwrap(), expected);
}

#[test]
fn device_strings_parse_or_say_what_is_wrong() {
    let default = Device::cpu();
    for text in ["cpu", " CPU\r\n", "cpu:0"] {
        assert_eq!(text.parse::<Device>().unwrap(), default);
    }
    assert_eq!(*Device::enumerate(DeviceType::Cpu), [default]);
    let refusals = [
        ("cuda:99", "there is no cuda:99"),
        ("tpu", "names no device"),
        ("cpu:1", "names no device"),
        ("", "names no device"),
        ("http://127.0.0.1:1", "names no server"),
        ("ws://127.0.0.1:port", "port"),
        ("ws://127.0.0.1:1?device=x", "not an index"),
        ("ws://127.0.0.1:1?token=secret", "TELETENSOR_TOKEN"),
        ("ws://me:secret@127.0.0.1:1", "never goes in a URL"),
    ];
    for (text, words) in refusals {
        let error = text.parse::<Device>().unwrap_err().to_string();
        assert!(error.contains(words) && !error.contains("secret"), "{text}: {error}");
    }
}

#[test]
fn an_allocation_past_the_limit_fails_with_both_sizes_and_the_device_goes_on() {
    let device = Device::cpu_with(&CpuOptions::default().memory_limit(1000));
    let kept = Tensor::ones([100], DType::F32, &device).unwrap();
    let error = Tensor::ones([200], DType::F32, &device).unwrap().to_vec::<f32>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        error.to_string().contains("800 B are needed, and 600 B of the device's 1000 B"),
        "{error}"
    );
    assert_eq!(kept.sum().unwrap().item::<f32>().unwrap(), 100.0);
}

/// A backend without data, in which `full` waits for a permit and every other op panics.
struct Gated(Arc<Mutex<Receiver<()>>>);

impl ComputeServer for Gated {
    type Tensor = ();

    fn empty(&mut self, _: &Meta) -> Result<()> {
        Ok(())
    }

    fn write(&mut self, (): &mut (), _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, (): &()) -> Result<Bytes> {
        Ok(Bytes::from_static(&[7]))
    }

    fn execute(&mut self, op: &CheckedOp, _: &mut Vec<()>, outputs: &mut Vec<()>) -> Result<()> {
        assert!(matches!(op.op(), Op::Full { .. }), "on purpose");
        let _ = self.0.lock().unwrap().recv();
        outputs.push(());
        Ok(())
    }
}

/// The device, and the gate that holds it up until it is dropped.
/// Its budget has room for a whole window.
fn gated() -> (Device, impl Sized) {
    let (gate, permits) = channel();
    let permits = Arc::new(Mutex::new(permits));
    let info = DeviceInfo::new("gated", DeviceKind::Other, Capabilities::all());
    (
        Device::from_backend(
            "gated",
            Backend::new(info, MemoryBudget::new(1 << 30), move |_| Gated(permits.clone())),
        ),
        gate,
    )
}

#[test]
fn a_kernel_that_panics_poisons_its_output_and_nothing_else() {
    let (device, _) = gated();
    let x = Tensor::ones([1], DType::U8, &device).unwrap();
    let error = x.neg().unwrap().to_vec::<u8>().unwrap_err();
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::Internal, "neg: it panicked: on purpose")
    );
    assert_eq!(x.to_vec::<u8>().unwrap(), [7]);
}

fn is_ready(device: &Device) -> bool {
    use std::task::{Context, Waker};
    std::pin::pin!(device.ready()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn after_ready_a_run_of_ops_never_blocks() {
    for served in [false, true] {
        let (local, gate) = gated();
        let server = RemoteServer::new([&local]).with_websocket("127.0.0.1:0").start().unwrap();
        let device = if served { server.device_strings()[0].parse().unwrap() } else { local };
        let producer = std::thread::spawn(move || {
            while is_ready(&device) {
                (0..5000).for_each(|_| drop(Tensor::ones([1], DType::U8, &device).unwrap()));
            }
        });
        eventually("the producer is told to wait, and not made to", || producer.is_finished());
        producer.join().unwrap();
        drop(gate);
    }
}

#[test]
fn a_producer_waits_for_a_device_that_is_behind_while_drops_do_not() {
    for served in [false, true] {
        let (local, gate) = gated();
        let server = RemoteServer::new([&local]).with_websocket("127.0.0.1:0").start().unwrap();
        let device = if served { server.device_strings()[0].parse().unwrap() } else { local };
        let held = Tensor::ones([1], DType::U8, &device).unwrap();
        std::thread::scope(|scope| {
            let producer = scope.spawn(|| {
                (0..200).for_each(|_| {
                    drop(Tensor::from_vec(vec![0u8; 1 << 20], [1 << 20], &device).unwrap())
                })
            });
            eventually("the device has no room", || {
                if served { server.status().bytes_received > 30 << 20 } else { !is_ready(&device) }
            });
            drop(held);
            assert!(!producer.is_finished());
            assert!(server.status().bytes_received <= 32 << 20);
            drop(gate);
        });
        device.sync().unwrap();
    }
}

#[test]
fn a_batch_that_nothing_waits_on_leaves_by_itself() {
    let server = RemoteServer::new([cpu()]).with_websocket("127.0.0.1:0").start().unwrap();
    let device: Device = server.device_strings()[0].parse().unwrap();
    let x = Tensor::ones([25], DType::F32, &device).unwrap();
    eventually("the tensor is made", || server.status().memory_used_bytes == 100);
    drop(x);
    eventually("the tensor is freed", || server.status().memory_used_bytes == 0);

    server.shutdown();
    assert_eq!(device.sync().unwrap_err().kind(), ErrorKind::EndedByOperator);
}
