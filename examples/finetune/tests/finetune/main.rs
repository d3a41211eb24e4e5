//! The `finetune` program, and training as a whole against PyTorch.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod data;
mod memory;
mod program;
mod pytorch;
mod starting_points;
mod work;
mod workdir;

use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// One of the tiny random models that `generate` is tested with.
fn tiny(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../generate/tests/fixtures").join(name)
}

#[track_caller]
fn assert_follows(got: &[f32], want: &[f32], bound: f32, what: &str) {
    let farthest =
        got.iter().zip(want).map(|(got, want)| (got - want).abs()).max_by(f32::total_cmp).unwrap();
    println!("{what}: at most {farthest:e} apart");
    assert!(got.len() == want.len() && farthest <= bound, "{what}: {got:?} against {want:?}");
}
