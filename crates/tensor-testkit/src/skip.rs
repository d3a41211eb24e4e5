//! Whether this machine has what a test needs.

use std::fmt::Display;
use std::io::Write;

use teletensor::GpuAdapter;

/// Says that the calling test is skipped, and gives true; or fails it if `variable` is set.
pub fn skips(variable: &str, why: impl Display) -> bool {
    assert!(std::env::var_os(variable).is_none(), "{variable} is set, and {why}");
    say_skipped(why);
    true
}

pub(crate) fn say_skipped(why: impl Display) {
    // Written past the test runner, which hides what a passing test prints.
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED: {test}, because {why}");
}

/// Whether this machine has an adapter. If not, the test [`skips`], unless `REQUIRE_GPU` is set.
pub fn has_gpu() -> bool {
    !GpuAdapter::all().is_empty() || !skips("REQUIRE_GPU", "this machine has no GPU adapter")
}

/// Whether a program is on the path. If not, the test [`skips`], unless `REQUIRE_TOOLS` is set.
pub fn has_program(name: &str) -> bool {
    let file = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(&file).is_file())
        || !skips("REQUIRE_TOOLS", format_args!("{name} is not installed"))
}
