use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensor_ir::{DType, ErrorKind};

use super::{adapter, session};
use crate::gpu::Gpu;
use crate::kernels::heartbeat::Heartbeat;
use crate::{GpuOptions, driver};

#[test]
fn a_batch_that_was_killed_loses_the_device() {
    let Some(adapter) = adapter() else { return };
    let mut runtime = driver::open(adapter).unwrap().0;
    runtime.heartbeat = Some(Heartbeat::new(&runtime.client));
    let mut cx = session(Gpu::new(Arc::new(runtime), 1 << 30, &GpuOptions::default()));
    let x = cx.allocate(&[100], DType::F32).unwrap();
    cx.clear(&x).and_then(|()| cx.submit()).and_then(|()| cx.finish()).unwrap();

    // A batch is counted, and its last kernel never runs.
    cx.gpu.runtime.heartbeat.as_ref().unwrap().beats.fetch_add(1, Ordering::Relaxed);
    let failure = cx.finish().unwrap_err();
    assert!(
        failure.kind() == ErrorKind::SessionLost && failure.to_string().contains("killed"),
        "{failure}"
    );
    assert_eq!(cx.gpu.check_alive(), Err(failure));
}

#[test]
fn the_budget_follows_what_other_programs_leave_free() {
    let Some(adapter) = adapter() else { return };
    if adapter.api() == "Vulkan" && adapter.is_software() {
        assert!(adapter.free_memory().is_some_and(|free| free > 0));
    }
    let free = Arc::new(AtomicU64::new(1000 << 20));
    let mut runtime = driver::open(adapter).unwrap().0;
    let told = free.clone();
    runtime.free_memory = Box::new(move || Some(told.load(Ordering::Relaxed)));
    let mut cx = session(Gpu::new(Arc::new(runtime), 8000 << 20, &GpuOptions::default()));
    assert_eq!(cx.budget.limit(), 900 << 20);

    let kept = cx.allocate(&[100 << 20], DType::U8).unwrap();
    free.store(90 << 20, Ordering::Relaxed);
    for _ in 0..2 {
        let failure = cx.allocate(&[100 << 20], DType::U8).err().unwrap();
        assert!(
            failure.kind() == ErrorKind::OutOfMemory
                && failure.to_string().contains("other programs"),
            "{failure}"
        );
    }
    assert_eq!(cx.budget.used(), 100 << 20);
    cx.clear(&kept).and_then(|()| cx.finish()).unwrap();
    free.store(500 << 20, Ordering::Relaxed);
    assert!(cx.allocate(&[100 << 20], DType::U8).is_ok());
}
