//! Checks that each of the library's features works alone.

use std::process::{Command, Stdio};

use crate::served::Served;
use crate::{Result, cargo, run};

const ANSWER: &str = "[[ 7.5 11. ]\n [16.5 24. ]]";

/// The slowest to build of the crates that the `dev` profile optimises by name.
const OPTIMISED: [&str; 6] =
    ["naga", "noq-proto", "regex-automata", "rustls", "tensor-cpu", "tokio"];

/// `package` alone, with these features. Each set is a build of its own, so it is not optimised.
fn alone(verb: &str, package: &str, features: &str) -> Command {
    let mut command = cargo(&[verb, "--config", "profile.dev.opt-level=0", "--package", package]);
    for name in OPTIMISED {
        command.args(["--config", &format!("profile.dev.package.{name}.opt-level=0")]);
    }
    command.args(["--no-default-features", "--features", features]);
    command
}

pub fn check() -> Result {
    // `hello` has nothing to run with these.
    for feature in ["", "remote-server", "models"] {
        run(&mut alone("check", "teletensor", feature))?;
    }
    let mut tree = alone("tree", "teletensor", "remote-websocket");
    tree.args(["--edges", "normal", "--prefix", "none", "--format", "{p} [{f}]"]);
    let tree = String::from_utf8(tree.output()?.stdout)?;
    let has = |name: &str| tree.lines().any(|line| line.split(' ').next() == Some(name));
    // A client has the requests and the weights of these two, and none of their features.
    let is_bare = |name: &str| tree.lines().any(|it| it.starts_with(name) && it.contains(" []"));
    if !has("tensor-client")
        || ["iroh", "wgpu", "tensor-cpu", "tensor-server", "rcgen"].into_iter().any(has)
        || !["tensor-compute ", "tensor-store "].into_iter().all(is_bare)
    {
        return Err(format!(
            "a client with only WebSocket has Iroh, a backend or the server:\n{tree}"
        )
        .into());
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
    let mut server = Served::start(server.stderr(Stdio::null()))?;
    let ws = &*server.next_device()?;
    let iroh = &*server.next_device()?;

    // A feature, a device that it gives, one that it lacks, and the feature that has that one.
    for (feature, given, lacking, needed) in [
        ("cpu", "", "wgpu:0", "wgpu"),
        ("wgpu", "", ws, "remote-websocket"),
        ("remote-websocket", ws, iroh, "remote-iroh"),
        ("remote-iroh", iroh, "", "cpu"),
    ] {
        run(&mut alone("build", "hello", feature))?;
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
}
