//! The `teletensor` command.

use std::process::Output;

use serde_json::Value;
use teletensor::{DType, Tensor};
use tensor_testkit::{Server, Transport, clean_command, error_line};

pub fn teletensor(arguments: &[&str]) -> Output {
    clean_command(env!("CARGO_BIN_EXE_teletensor")).args(arguments).output().unwrap()
}

pub fn printed(arguments: &[&str]) -> String {
    let output = teletensor(arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn devices_lists_this_machine_or_a_server_with_strings_that_connect() {
    assert!(printed(&["devices"]).lines().nth(1).unwrap().starts_with("cpu "));
    let server = Server::start(
        Transport::Ws,
        &["--device", "cpu", "--device", "cpu", "--memory-limit", "3GiB"],
    );
    let listing = printed(&["devices", &server.spec]);
    let rows: Vec<_> = listing.lines().skip(1).collect();
    assert!(
        rows.len() == 2 && rows[1].contains("2 threads") && rows[1].ends_with("3.0 GiB"),
        "{listing}"
    );
    let _second: teletensor::Device = rows[1].split(' ').next().unwrap().parse().unwrap();
    assert_eq!(server.status().session_list[0].device_index, 1);
}

#[test]
fn status_shows_sessions_memory_and_throughput() {
    let server = Server::start(Transport::Ws, &[]);
    let x = Tensor::from_vec(vec![0u8; 4096], [4096], &server.connect())
        .unwrap()
        .to_dtype(DType::F32)
        .unwrap();
    x.device().sync().unwrap();
    let status: Value =
        serde_json::from_str(&printed(&["status", &server.spec, "--json"])).unwrap();
    assert_eq!((&status["sessions"], &status["memory_used_bytes"]), (&1.into(), &16_384.into()));
    assert!(status["bytes_received"].as_u64().unwrap() > 4096 && status["ops_per_s"] == 0);
    let text = printed(&["status", &server.spec]);
    assert!(text.contains("sessions    1") && text.contains("memory      16.0 KiB"), "{text}");
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let script = printed(&["completions", shell]);
        assert!(script.contains("doctor") && script.contains("allow-origin"), "{shell}");
    }
}

#[test]
fn each_failure_is_one_line_with_its_cause() {
    let server = Server::start(Transport::Ws, &[]);
    let cases: [(&[&str], &str); 8] = [
        (&["serve", "--listen", server.address()], "choose another"),
        (&["serve", "--listen", "127.0.0.1"], "give HOST:PORT"),
        (&["serve", "--http", "9090"], "such as 127.0.0.1:9090"),
        (&["serve", "--device", "tpu"], "names no device"),
        (&["serve", "--device", &server.spec], "not a server"),
        (&["status", "ws://127.0.0.1:1"], "cannot reach ws://127.0.0.1:1"),
        (&["status", "cpu"], "names no server"),
        (&["devices", "ws://127.0.0.1:http"], "malformed"),
    ];
    for (arguments, cause) in cases {
        let line = error_line(&teletensor(arguments));
        assert!(line.contains(cause), "{arguments:?}: {line}");
    }
}
