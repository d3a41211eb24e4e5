//! What an op costs the CPU, and what no op does.
#![allow(unsafe_code, reason = "an allocator counts the allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use teletensor::{CpuOptions, DType, Device, Limits, RemoteServer, RunningServer, Tensor};
use tensor_testkit::eventually;

use crate::is_alone_on_linux;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;
struct Counting;

// SAFETY: each call goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(at, layout) }
    }
}

/// Both ends of a WebSocket in this process, which send no keep-alives meanwhile.
fn both_ends() -> (RunningServer, Device) {
    let mut limits = Limits::default();
    limits.keep_alive = Duration::from_secs(3600);
    let server = RemoteServer::new([Device::cpu_with(&CpuOptions::default().threads(2))]);
    let server = server.with_websocket("127.0.0.1:0").with_limits(limits).start().unwrap();
    let device = server.device_strings()[0].parse().unwrap();
    (server, device)
}

#[test]
fn ops_that_reuse_a_buffer_allocate_for_each_batch_and_not_for_each_op() {
    if !is_alone_on_linux() {
        return;
    }
    let (_server, device) = both_ends();
    let (one, before) =
        (Tensor::ones([4, 4], DType::F32, &device).unwrap(), ALLOCATIONS.load(Relaxed));
    let total = (0..100_000).fold(one.clone(), |x, _| x.add(&one).unwrap());
    assert_eq!(total.to_vec::<f32>().unwrap(), [100_001.0; 16]);
    let count = ALLOCATIONS.load(Relaxed) - before;
    assert!(count < 10_000, "100,000 ops took {count} allocations");
}

#[test]
fn no_thread_of_an_idle_client_or_server_runs() {
    if !is_alone_on_linux() {
        return;
    }
    let (_server, device) = both_ends();
    let x = Tensor::ones([256, 256], DType::F32, &device).unwrap();
    assert_eq!(x.matmul(&x).unwrap().max().unwrap().item::<f32>(), Ok(256.0));
    // Each thread's time on a CPU, and how often it was put there.
    let runs = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let read = |task: &std::fs::DirEntry, name| {
            std::fs::read_to_string(task.path().join(name)).unwrap()
        };
        Vec::from_iter(
            tasks.filter(|it| read(it, "comm").starts_with("tt-")).map(|it| read(&it, "schedstat")),
        )
    };
    eventually("half a second passes in which none runs", || {
        let before = runs();
        std::thread::sleep(Duration::from_millis(500));
        before.len() >= 4 && before.iter().all(|it| !it.starts_with("0 ")) && runs() == before
    });
}
