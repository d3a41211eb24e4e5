//! Installs the programs that the benchmarks are timed against, outside the workspace.

use std::env::consts::EXE_SUFFIX;
use std::path::PathBuf;
use std::process::Command;

use crate::{Result, cargo, root, run};

/// `TELETENSOR_PEERS`, or a folder in the user's cache.
pub fn folder() -> Result<PathBuf> {
    let chosen = std::env::var_os("TELETENSOR_PEERS").map(PathBuf::from);
    Ok(chosen
        .or_else(|| Some(std::env::home_dir()?.join(".cache/teletensor")))
        .ok_or("set TELETENSOR_PEERS")?)
}

pub fn install() -> Result {
    let (folder, sources) = (folder()?, root().join("xtask/peers"));
    let target = folder.join("burn-target");
    for (name, features) in [("burn", ""), ("burn-fusion", "fusion")] {
        let mut build = cargo(&["build", "--release", "--features", features]);
        run(build.current_dir(sources.join("burn")).env("CARGO_TARGET_DIR", &target))?;
        std::fs::copy(
            target.join(format!("release/burn-peer{EXE_SUFFIX}")),
            folder.join(format!("{name}{EXE_SUFFIX}")),
        )?;
    }
    run(Command::new(if cfg!(windows) { "python" } else { "python3" })
        .args(["-m", "venv"])
        .arg(folder.join("venv")))?;
    let python = folder.join(if cfg!(windows) { "venv/Scripts/python" } else { "venv/bin/python" });
    run(Command::new(python)
        .args(["-m", "pip", "install", "-r"])
        .arg(sources.join("requirements.txt")))
}
