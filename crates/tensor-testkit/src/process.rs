//! Running and watching the workspace's programs.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

/// The workspace's program `name`, built with the same profile as the running one.
pub fn built(name: &str) -> PathBuf {
    let this = std::env::current_exe().expect("this program has a path");
    let file = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    let found = this
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join(&file))
        .find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; `cargo xtask test` builds it first"))
}

/// A command that inherits none of the user's Teletensor settings.
pub fn clean_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("TELETENSOR_"))
    {
        command.env_remove(name);
    }
    command.stdin(Stdio::null());
    command
}

/// What a program that failed has said, once it is known to be one line and no panic.
pub fn error_line(output: &Output) -> String {
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{said}");
    assert!(
        output.stdout.is_empty() && said.starts_with("error: ") && said.lines().count() == 1,
        "{said}"
    );
    said
}

/// Waits until `holds`, for state in another process that no event announces. Panics after a minute.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A number from Linux's `/proc/PID/status`, such as `Threads`; sizes such as `VmHWM` in bytes.
pub fn status_field(pid: u32, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let mut words = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?
        .split_whitespace();
    Some(words.next()?.parse::<u64>().ok()? * if words.next() == Some("kB") { 1024 } else { 1 })
}
