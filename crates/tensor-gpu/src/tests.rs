//! What can be seen only from inside: the planned launches, the tuner, and failures of the driver.

mod failures;
mod plans;
mod recorder;
mod tuning;

use std::sync::Arc;

use crate::GpuAdapter;
use crate::context::Context;
use crate::gpu::Gpu;

/// The first adapter; none if the test has to be skipped, which the other GPU tests say.
fn adapter() -> Option<&'static GpuAdapter> {
    let first = GpuAdapter::all().first();
    assert!(
        first.is_some() || std::env::var_os("REQUIRE_GPU").is_none(),
        "there is no GPU adapter"
    );
    first
}

fn session(gpu: Gpu) -> Context {
    let budget = gpu.budget.clone();
    Context::new(Arc::new(gpu), budget)
}
