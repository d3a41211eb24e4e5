//! Tries the packages and the git repository as a new user would, outside the checkout.

use std::path::Path;
use std::process::Command;

use crate::served::Served;
use crate::{Result, cargo, root, run, target_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// It is released as a wheel, which `wheel-check` tries.
const PYTHON: &str = "teletensor-python";
const ANSWER: &str = "[[ 8. 12.]\n [18. 26.]]";

pub fn check() -> Result {
    let work = std::env::temp_dir().join(format!("teletensor-release-{}", std::process::id()));
    std::fs::create_dir(&work)?;
    let checked = check_in(&work);
    std::fs::remove_dir_all(&work)?;
    checked
}

fn check_in(work: &Path) -> Result {
    // Installing the command builds every package, so they are not built here as well.
    run(&mut cargo(&["package", "--workspace", "--no-verify", "--exclude", PYTHON]))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for entry in root().join("crates").read_dir()? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name == PYTHON {
            continue;
        }
        let package = target_folder()?.join(format!("package/{name}-{VERSION}.crate"));
        run(Command::new("tar").arg("-xzf").arg(package).current_dir(work))?;
        patches += &format!("{name}.path = \"{name}-{VERSION}\"\n");
    }
    // This stands in for the registry, for all that lies under `work`.
    std::fs::create_dir(work.join(".cargo"))?;
    std::fs::write(work.join(".cargo/config.toml"), patches)?;
    let command = format!("teletensor-cli-{VERSION}");
    run(&mut cargo_in(work, &["install", "--debug", "--root", ".", "--path", &command])?)?;

    let mut server = Command::new(work.join("bin/teletensor"));
    server.args(["serve", "--listen", "127.0.0.1:0"]).env("TELETENSOR_HOME", work.join("home"));
    let mut server = Served::start(&mut server)?;
    let device = server.next_device()?;
    try_project(&work.join("packaged"), &format!("version = \"{VERSION}\""), &device)?;
    let url = format!("file://{}", root().display()).replace('\\', "/");
    try_project(&work.join("cloned"), &format!("git = \"{url}\""), &device)
}

/// Cargo in `folder`. It builds under the checkout's target folder, and as quickly as it can.
fn cargo_in(folder: &Path, arguments: &[&str]) -> Result<Command> {
    let mut command = cargo(arguments);
    command.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
    command.current_dir(folder).env("CARGO_TARGET_DIR", target_folder()?.join("release-check"));
    Ok(command)
}

/// Runs the README's Rust program on `device`, in a project that takes the library from `source`.
fn try_project(folder: &Path, source: &str, device: &str) -> Result {
    let readme = std::fs::read_to_string(root().join("README.md"))?;
    let program = readme.split("```rust").nth(1).and_then(|rest| rest.split("```").next());
    std::fs::create_dir_all(folder.join("src"))?;
    std::fs::write(folder.join("src/main.rs"), program.ok_or("the README has no program")?)?;
    let dependency = format!("teletensor = {{ {source}, features = [\"remote-websocket\"] }}");
    let manifest =
        format!("[package]\nname = \"first\"\nedition = \"2024\"\n[dependencies]\n{dependency}\n");
    std::fs::write(folder.join("Cargo.toml"), manifest)?;
    let output =
        cargo_in(folder, &["run", "--quiet"])?.env("TELETENSOR_DEVICE", device).output()?;
    if String::from_utf8_lossy(&output.stdout).trim() != ANSWER {
        return Err(format!("with {source}, the README's program said: {output:?}").into());
    }
    println!("the README's program runs on {device}, with {source}");
    Ok(())
}
