use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cubecl::prelude::*;
use tensor_ir::{DType, ErrorKind, Result, UnaryOp};

use super::{adapter, session};
use crate::cube::operand::Operand;
use crate::cube::{bits, ops};
use crate::cubek::Call;
use crate::gpu::Gpu;
use crate::kernels::elementwise;
use crate::kernels::heartbeat::Heartbeat;
use crate::launch::{Grid, launch};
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

#[cube]
fn mistaken(id: u32, out: Operand, flag: Operand, #[comptime] _config: ()) {
    out.set(
        flag.checked(bits::unsigned(id), id + 1),
        ops::unary(bits::unsigned(id), UnaryOp::Exp, DType::I32),
    );
}

#[test]
fn a_kernel_that_does_not_compile_fails_its_launch_and_nothing_else() -> Result<()> {
    let Some(_) = adapter() else { return Ok(()) };
    let mut cx = session(GpuOptions::default().open(0)?);
    let out = cx.allocate(&[4], DType::I32)?;
    elementwise::fill(&mut cx, &out, 7.into())?;
    let flag = cx.flag("mistaken", |_| String::new())?;
    let failure =
        launch!(&mut cx, Grid::threads(4), mistaken(out.output(0)?, Some(flag); ())).unwrap_err();
    assert!(failure.to_string().contains("an integer has no Exp"), "{failure}");
    let ticket = cx.fetch(vec![out.place()?.0.clone()])?;
    assert_eq!(cx.wait(&ticket)?[0][..16], 7i32.to_le_bytes().repeat(4));
    Ok(())
}

#[test]
fn a_session_that_ends_during_a_read_leaves_the_device_whole() -> Result<()> {
    let Some(adapter) = adapter() else { return Ok(()) };
    let runtime = Arc::new(driver::open(adapter)?.0);
    for is_abandoned in [true, true, false] {
        let mut cx = session(Gpu::new(runtime.clone(), 1 << 30, &GpuOptions::default()));
        let x = cx.allocate(&[4], DType::U8)?;
        cx.upload(&x, 0, &[1, 2, 3, 4])?;
        let ticket = cx.fetch(vec![x.place()?.0.clone()])?;
        if !is_abandoned {
            assert_eq!(cx.wait(&ticket)?[0][..4], [1, 2, 3, 4]);
        }
    }
    Ok(())
}

#[test]
fn the_budget_follows_what_other_programs_leave_free() {
    let Some(adapter) = adapter() else { return };
    let mut runtime = driver::open(adapter).unwrap().0;
    // A driver that is recent enough for cooperative matrices tells what is free.
    let tells = (runtime.free_memory)().is_some_and(|free| free > 0);
    assert!(tells || runtime.features.tensor_cores.is_empty());
    let free = Arc::new(AtomicU64::new(1000 << 20));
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

#[cube(launch)]
fn unfinished(out: &mut [u32]) {
    out[0] = ops::unary(bits::unsigned(UNIT_POS), UnaryOp::Exp, DType::I32).low;
}

#[test]
#[allow(unsafe_code, reason = "cubecl leaves a buffer's length to its caller")]
fn the_failure_of_a_routine_does_not_pass_to_the_next_tensor_in_its_buffer() -> Result<()> {
    let Some(_) = adapter() else { return Ok(()) };
    let mut cx = session(GpuOptions::default().open(0)?);
    let out = cx.allocate(&[5000], DType::U8)?;
    // SAFETY: the buffer holds more than one word.
    let argument = unsafe { BufferArg::from_raw_parts(out.place()?.0.clone(), 1) };
    let call = Call { kernel: "unfinished".into(), out: &out, work: 1, uses_tensor_cores: false };
    let failure = cx.call_cubek(call, |client| {
        unfinished::launch(client, CubeCount::new_single(), CubeDim::new_single(), argument);
        Ok::<_, ()>(())
    });
    assert!(failure.is_err_and(|cause| cause.to_string().contains("an integer has no Exp")));
    drop(out);

    let next = cx.allocate(&[5000], DType::U8)?;
    cx.upload(&next, 0, &[3; 5000])?;
    let wide = elementwise::cast(&mut cx, &next, DType::U32)?;
    let ticket = cx.fetch(vec![wide.place()?.0.clone()])?;
    assert_eq!(cx.wait(&ticket)?[0][..4], [3, 0, 0, 0]);
    Ok(())
}
