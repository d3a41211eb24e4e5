//! The `generate` program and the model code behind it, with real checkpoints and servers.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod adapters;
mod bad_input;
mod batching;
mod embeddings;
mod families;
mod faults;
mod gguf;
mod gpu;
mod half_precision;
mod hub;
mod library;
mod memory;
mod own_server;
mod pipes;
mod quantized;
mod reference;
mod split;
mod tiny;
mod variants;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn copy_files(from: &Path, to: &Path) {
    for file in from.read_dir().unwrap().map(Result::unwrap) {
        let target = to.join(file.file_name());
        if file.path().is_dir() {
            std::fs::create_dir(&target).unwrap();
            copy_files(&file.path(), &target);
        } else {
            std::fs::copy(file.path(), target).unwrap();
        }
    }
}

/// A copy of a tiny model, to change.
fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy_files(&fixture(name), folder.path());
    folder
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut json = read_json(path);
    edit(&mut json);
    std::fs::write(path, json.to_string()).unwrap();
}

fn generate(model: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = tensor_testkit::clean_command(env!("CARGO_BIN_EXE_generate"));
    command.arg("--model").arg(model.as_ref()).args(arguments);
    command
}

/// Runs `command` with `--json`.
fn report(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
