//! The library and the command, against real server processes.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod access;
mod admin;
mod command;
mod company_networks;
mod config;
mod connecting;
mod costs;
mod custom_ops;
#[cfg(target_os = "linux")]
mod exposed;
mod flaky;
mod forking;
mod formats;
mod gpu;
mod iroh_links;
mod kernels;
mod limits;
mod memory;
mod moves;
mod operator;
mod own_network;
#[cfg(target_os = "linux")]
mod owner;
mod profiling;
mod released;
mod resuming;
mod sessions;
mod shares;
mod sleeping;
mod stalling;
mod steps;
mod store;
mod tls;
mod training;
mod unattended;
mod unchecked_ops;
mod unchecked_peer;
#[cfg(target_os = "linux")]
mod users;
mod versions;
mod workers;
mod wrong_requests;

use teletensor::{DType, Device, Tensor};

/// Shows that `device` computes.
fn assert_works(device: &Device) {
    let x = Tensor::arange(1, 5, 1, DType::F32, device).unwrap();
    assert_eq!(x.square().unwrap().sum().unwrap().item::<f32>().unwrap(), 30.0);
}

/// Runs a future on an executor that is not tokio.
fn block_on<F: Future>(future: F) -> F::Output {
    tensor_platform::block_on(future, None, "").unwrap()
}

/// Runs the calling test again as a process of its own, and gives true only there. What a client
/// takes of memory or of the CPU shows only so, and only Linux tells.
fn is_alone_on_linux() -> bool {
    if !cfg!(target_os = "linux") {
        return !tensor_testkit::skips("REQUIRE_TOOLS", "this is not Linux");
    } else if std::env::var_os("ALONE").is_some() {
        return true;
    }
    let mut this = tensor_testkit::clean_command(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    let output = this.args([&test, "--exact"]).env("ALONE", "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}

/// Checks that `result` is an error whose message has `words`.
#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, impl ToString>, words: &str) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains(words), "{words:?} is not in {message:?}");
}

/// A file with `text`, which is removed on drop.
fn file_with(text: impl AsRef<[u8]>) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, text).unwrap();
    path
}

/// `text` as it is, and as editors on Windows and careless hands save it.
fn spellings(text: &str) -> [Vec<u8>; 4] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spaced = format!("\n \t{}", text.replace(' ', " \t ").replace('\n', "  \n\n  "));
    [text.into(), windows.into(), wide, spaced.into()]
}
