//! Runs tools in the checkout, for the project's chores.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

/// The checkout's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new("."))
}

/// `program` in the checkout's folder, as a person would run it there.
pub fn tool(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // Cargo sets these for this program. Build scripts watch some, and would run again.
    let own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| own(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command.current_dir(root());
    command
}
