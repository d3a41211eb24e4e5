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
    install_python()
}

fn python() -> Result<PathBuf> {
    Ok(folder()?.join(if cfg!(windows) { "venv/Scripts/python" } else { "venv/bin/python" }))
}

fn install_python() -> Result {
    run(Command::new(if cfg!(windows) { "python" } else { "python3" })
        .args(["-m", "venv"])
        .arg(folder()?.join("venv")))?;
    // GCC 12 takes llama.cpp's set-up of AMX tiles for dead stores, and its batches then crash.
    let flags = if cfg!(target_os = "linux") { "-fno-tree-dse -fno-dse" } else { "" };
    run(Command::new(python()?)
        .env("CXXFLAGS", flags)
        .args(["-m", "pip", "install", "-r"])
        .arg(root().join("xtask/peers/requirements.txt")))
}

/// Runs the test that makes GGUF files of SmolLM2 and compares them with llama.cpp.
pub fn check_gguf() -> Result {
    let mut probe = Command::new(python()?);
    if !probe.args(["-c", "import gguf, llama_cpp"]).output().is_ok_and(|it| it.status.success()) {
        install_python()?;
    }
    let mut test = cargo(&["test", "--workspace", "--test", "generate", "--"]);
    test.args(["--ignored", "--nocapture", "gguf::smol"]);
    run(test.env("TELETENSOR_PEER_PYTHON", python()?))
}
