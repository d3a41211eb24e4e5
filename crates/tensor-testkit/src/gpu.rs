//! Whether the GPU's tests can run.

use std::io::Write;

use teletensor::GpuAdapter;

/// Whether this machine has an adapter. If not, this says that the calling test is skipped, or
/// fails it if `REQUIRE_GPU` is set.
pub fn has_gpu() -> bool {
    if GpuAdapter::all().is_empty() {
        assert!(
            std::env::var_os("REQUIRE_GPU").is_none(),
            "REQUIRE_GPU is set, and there is no GPU adapter"
        );
        // Written past the test runner, which hides what a passing test prints.
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let _ =
            writeln!(std::io::stderr(), "SKIPPED: {test}, because this machine has no GPU adapter");
    }
    !GpuAdapter::all().is_empty()
}
