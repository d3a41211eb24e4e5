//! Checks that each of the library's features works alone.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::{Result, cargo, run};

const ANSWER: &str = "[[ 7.5 11. ]\n [16.5 24. ]]";

/// The library alone, with these features.
fn facade(verb: &str, features: &str) -> Command {
    cargo(&[verb, "--package", "teletensor", "--no-default-features", "--features", features])
}

pub fn check() -> Result {
    ["", "remote-server"].into_iter().try_for_each(|it| run(&mut facade("build", it)))?;
    let mut tree = facade("tree", "remote-websocket");
    let tree =
        String::from_utf8(tree.args(["--edges", "normal", "--prefix", "none"]).output()?.stdout)?;
    let has = |name: &str| tree.lines().any(|line| line.split(' ').next() == Some(name));
    if !has("tensor-remote") || ["iroh", "wgpu", "tensor-compute", "hyper"].into_iter().any(has) {
        return Err(
            format!("a client with only WebSocket has Iroh, wgpu or the server:\n{tree}").into()
        );
    }
    run_hello()
}

/// Runs the `hello` example, unchanged, with each backend feature alone.
fn run_hello() -> Result {
    let beside = |name: &str| std::env::current_exe().map(|this| this.with_file_name(name));
    let mut server = Command::new(beside("teletensor")?);
    server.args(["serve", "--open", "--no-store", "--device", "cpu", "--listen", "127.0.0.1:0"]);
    server
        .args(["--iroh", "--iroh-listen", "127.0.0.1:0", "--relays", "disabled", "--identity"])
        .arg(beside("hello.key")?);
    let mut server = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(server.stdout.take().ok_or("the server has no output")?).lines();

    let mut check_all = || -> Result {
        let mut next = || {
            lines.next().unwrap_or_else(|| Err(std::io::Error::other("the server did not start")))
        };
        let printed = [next()?, next()?];
        let [ws, iroh] =
            printed.each_ref().map(|line| line.trim_start_matches("TELETENSOR_DEVICE="));
        // A feature, a device that it gives, one that it lacks, and the feature that has that one.
        for (feature, given, lacking, needed) in [
            ("cpu", "", "wgpu:0", "wgpu"),
            ("wgpu", "", ws, "remote-websocket"),
            ("remote-websocket", ws, iroh, "remote-iroh"),
            ("remote-iroh", iroh, "", "cpu"),
        ] {
            run(&mut cargo(&[
                "build",
                "--package",
                "hello",
                "--no-default-features",
                "--features",
                feature,
            ]))?;
            for (device, expected) in
                [(given, ANSWER.to_owned()), (lacking, format!("`{needed}` feature"))]
            {
                let output =
                    Command::new(beside("hello")?).env("TELETENSOR_DEVICE", device).output()?;
                let said = String::from_utf8([output.stdout, output.stderr].concat())?;
                if said.contains("no GPU adapter") && std::env::var_os("REQUIRE_GPU").is_none() {
                    println!("SKIPPED: hello on a GPU, because this machine has no GPU adapter");
                } else if !said.contains(&expected) {
                    return Err(
                        format!("with {feature} alone, hello on {device:?} said: {said}").into()
                    );
                }
            }
            println!("hello runs with {feature} alone");
        }
        Ok(())
    };
    let checked = check_all();
    server.kill().and_then(|()| server.wait())?;
    checked
}
