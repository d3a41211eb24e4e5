//! A server whose memory another client takes.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use teletensor::{Device, Tensor};
use tensor_testkit::{Server, Transport, eventually};

use crate::tiny;
use crate::workdir::{TEXT, Workdir, losses};

const MIB: u64 = 1 << 20;

fn server() -> Server {
    Server::start(Transport::Ws, &["--memory-limit", "16MiB"])
}

/// Takes `bytes`, if they are free.
fn take(device: &Device, bytes: u64) -> Option<Tensor> {
    let tensor = Tensor::from_vec(vec![0u8; bytes as usize], [bytes as usize], device).ok()?;
    device.sync().ok().map(|()| tensor)
}

#[test]
fn a_run_waits_while_another_client_fills_the_memory_and_ends_with_the_same_weights() {
    let (workdir, server) = (Workdir::with(TEXT.repeat(9)), server());
    let other = server.connect();
    let cases = [
        ("before", false, "--steps 3"),
        ("split", false, "--steps 3 --split 1"),
        ("during", true, "--steps 120 --checkpoint-every 10"),
    ];
    for (out, is_running, how) in cases {
        let flags = format!("{how} --length 32 --patience 2min --device {}", server.spec);
        let mut command = workdir.command(&tiny("qwen2"), out, &flags);
        command.arg("--json").stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut run = is_running.then(|| command.spawn().unwrap());
        eventually("it has started", || !is_running || workdir.saved_step(out) > 0);

        // What the run gives up between steps is taken too, until it is left with too little.
        let mut held = Vec::new();
        eventually("the memory is full", || {
            let free = other.memory().unwrap().available();
            held.extend(take(&other, free.saturating_sub(MIB / 64)));
            held.iter().map(Tensor::numel).sum::<usize>() as u64 > 16 * MIB - MIB / 8
        });
        let run = run.get_or_insert_with(|| command.spawn().unwrap());
        let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.any(|line| line.contains("waiting for memory")));
        drop(held);
        other.sync().unwrap();

        let report = std::io::read_to_string(run.stdout.take().unwrap()).unwrap();
        assert!(run.wait().unwrap().success(), "{:?}", Vec::from_iter(log));
        let calm = format!("calm-{out}");
        let want = workdir.losses("qwen2", &calm, &flags);
        assert_eq!(losses(&serde_json::from_str(&report).unwrap()), want);
        assert!(workdir.weights(out) == workdir.weights(&calm));
    }
}

#[test]
fn a_run_that_can_never_fit_says_so_and_one_that_could_waits_no_longer_than_its_patience() {
    let (workdir, server) = (Workdir::with(TEXT.repeat(9)), server());
    let run = |flags: &str| {
        workdir.command(&tiny("qwen2"), "out", &format!("{flags} --device {}", server.spec))
    };
    let refusal = |flags| tensor_testkit::error_line(&run(flags).output().unwrap());
    let never = "the run cannot fit in 16.00 MiB: try a smaller --batch";
    // Its logits alone would fit.
    assert!(refusal("--batch 100").contains(never));

    let _held = take(&server.connect(), 15 * MIB).unwrap();
    assert!(refusal("--batch 1000").contains(never));
    let output = run("--patience 1s").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && log.contains("--patience 1s is over"), "{log}");
}

#[test]
fn a_run_waits_while_another_token_fills_the_memory() {
    let workdir = Workdir::with(TEXT.repeat(9));
    let tokens = workdir.path("tokens");
    std::fs::write(&tokens, "ada one\nbob two\n").unwrap();
    let flags = ["--memory-limit", "16MiB", "--token-file", tokens.to_str().unwrap()];
    let server = Server::with_token(Transport::Ws, "one", &flags);
    let other = server.connect();
    let held = take(&other, other.memory().unwrap().available()).unwrap();

    let flags = format!("--steps 2 --batch 4 --patience 2min --device {}", server.spec);
    let mut command = workdir.command(&tiny("qwen2"), "out", &flags);
    command.env("TELETENSOR_TOKEN", "two").stdout(Stdio::null()).stderr(Stdio::piped());
    let mut run = command.spawn().unwrap();
    let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("waiting for memory")));
    drop(held);
    other.sync().unwrap();
    assert!(run.wait().unwrap().success(), "{:?}", Vec::from_iter(log));
}
