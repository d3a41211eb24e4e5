//! Runs the program in a folder of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use teletensor::nn;
use tempfile::TempDir;
use tensor_testkit::{clean_command, error_line};

use crate::tiny;

pub const TEXT: &str =
    "the sky is blue and the sea is green.\nthe grass is green and the sun is gold.\n";

/// A folder with a text, in which runs are made.
pub struct Workdir(TempDir, &'static str);

impl Workdir {
    pub fn with(text: impl AsRef<[u8]>) -> Self {
        Self::with_file("text", text)
    }

    pub fn with_file(name: &'static str, text: impl AsRef<[u8]>) -> Self {
        let workdir = Self(tempfile::tempdir().unwrap(), name);
        std::fs::write(workdir.path(name), text).unwrap();
        workdir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `flags` have spaces between them.
    pub fn command(&self, model: &Path, out: &str, flags: &str) -> Command {
        let mut command = clean_command(env!("CARGO_BIN_EXE_finetune"));
        command
            .current_dir(&self.0)
            .arg("--model")
            .arg(model)
            .args(["--text", self.1, "--out", out])
            .args(flags.split_whitespace());
        command
    }

    /// `program`, started by a command such as `nohup`.
    pub fn wrapped(&self, wrapper: &[&str], program: &Command) -> Command {
        let mut command = clean_command(wrapper[0]);
        command.current_dir(&self.0).args(&wrapper[1..]);
        command.arg(program.get_program()).args(program.get_args());
        command
    }

    pub fn report(&self, model: &str, out: &str, flags: &str) -> Value {
        let output = self.command(&tiny(model), out, flags).arg("--json").output().unwrap();
        assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    pub fn losses(&self, model: &str, out: &str, flags: &str) -> Vec<f32> {
        losses(&self.report(model, out, flags))
    }

    pub fn refusal(&self, model: &Path, out: &str, flags: &str) -> String {
        error_line(&self.command(model, out, flags).output().unwrap())
    }

    pub fn weights(&self, out: &str) -> Vec<u8> {
        std::fs::read(self.path(out).join("model.safetensors")).unwrap()
    }

    pub fn saved_step(&self, out: &str) -> u64 {
        nn::Checkpoint::read(self.path(out).join("checkpoint.safetensors")).map_or(0, |it| it.step)
    }
}

pub fn losses(report: &Value) -> Vec<f32> {
    serde_json::from_value(report["losses"].clone()).unwrap()
}
