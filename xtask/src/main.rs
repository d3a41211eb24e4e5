//! The project's chores: `cargo xtask <chore>`.

mod arm;
mod features;
mod gpu_check;
mod peers;
mod python;
mod release;
mod served;
mod tests;

use std::env::consts::EXE_SUFFIX;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: cargo xtask CHORE
  test [FILTER]          every test but those of the next three chores
  test-browser [FILTER]  the client and both pages, in headless Chromium
  test-features          each of the library's features alone
  test-arm [--sample]    the CPU backend's tests and the conformance suite for AArch64, under qemu
  test-remote [FILTER]   the conformance suite and the session scenarios, against server processes
  test-python [ARGS]     the Python package's tests, with pytest's arguments
  op-db [ARGS]           all of PyTorch's op_db on the device, of which the tests run a sample
  bench [OPTIONS]        the benchmarks beside their peers; --help lists the options
  bench-torch [OPTIONS]  the PyTorch programs among those, alone
  fractal [HOST:PORT]    builds the example page for a browser, and serves it
  soak [OPTIONS]         200 clients, good and bad, on one server for ten minutes
  api-memory [REQUESTS]  whether the memory of `teletensor api` and its server is flat over 10,000 requests
  gpu-check              packs a folder that checks and times a GPU on a machine with no network
  gguf-check             SmolLM2 as Q4_K_M and Q8_0 files, against llama.cpp's ids and perplexity
  release-check          packages the crates, and tries them as a new user would
  wheel-check [STEP]...  builds the wheel, and tries it as a new user would
  install-peers          builds Burn, PyTorch and llama.cpp for the benchmarks (an hour)";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new("."))
}

fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments).current_dir(root());
    remove_package_variables(&mut command);
    command
}

/// Cargo sets these for this program. Build scripts watch some, and would run again.
fn remove_package_variables(command: &mut Command) {
    let own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| own(&name.to_string_lossy())) {
        command.env_remove(name);
    }
}

fn run(command: &mut Command) -> Result {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.status().map_err(|e| format!("cannot run {program}: {e}"))? {
        status if status.success() => Ok(()),
        status => Err(format!(
            "{program} {:?} ended with {status}",
            command.get_args().collect::<Vec<_>>()
        )
        .into()),
    }
}

fn target_folder() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).ok_or("cannot find the target folder")?.into())
}

/// Builds the benchmarks and the server that they start, and gives the former.
fn build_bench() -> Result<PathBuf> {
    run(&mut cargo(&[
        "build",
        "--release",
        "--workspace",
        "--bin",
        "teletensor",
        "--bin",
        "bench",
    ]))?;
    Ok(target_folder()?.join(format!("release/bench{EXE_SUFFIX}")))
}

/// Builds the `teletensor` command with the features that it has in the tests.
fn build_command() -> Result {
    run(&mut cargo(&["build", "--workspace", "--test", "remote"]))
}

fn chore(name: &str, rest: &[String]) -> Result {
    // Selecting the whole workspace each time keeps the features, and so the build, the same.
    match name {
        "test" if rest.is_empty() => tests::run_all(),
        "test" => run(cargo(&["test", "--workspace", "--no-fail-fast"]).args(rest)),
        "test-browser" => {
            build_command()?;
            run(cargo(&["test", "--workspace", "--test", "browser"]).args(rest))
        }
        "test-features" => {
            build_command()?;
            features::check()
        }
        "test-arm" => arm::test(rest),
        "test-remote" => run(cargo(&["test", "--workspace", "--test", "remote"]).args(rest)),
        "test-python" => python::run_for_tests(&["-m", "pytest"], rest),
        "op-db" => python::run_for_tests(&["crates/teletensor-python/tests/op_db.py"], rest),
        "api-memory" => {
            python::run_for_tests(&["crates/teletensor-python/tests/api_memory.py"], rest)
        }
        "bench-torch" => python::bench(rest),
        "bench" => {
            run(Command::new(build_bench()?).arg("--peers").arg(peers::folder()?).args(rest))
        }
        "soak" => {
            run(&mut cargo(&["build", "--workspace", "--tests", "--bin", "soak"]))?;
            run(Command::new(target_folder()?.join(format!("debug/soak{EXE_SUFFIX}"))).args(rest))
        }
        "fractal" => run(cargo(&["run", "--package", "web", "--"]).args(rest)),
        "gpu-check" => gpu_check::pack(),
        "gguf-check" => peers::check_gguf(),
        "release-check" => release::check(),
        "wheel-check" => python::check_wheel(rest),
        "install-peers" => peers::install(),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.split_first().map_or(Err(USAGE.into()), |(name, rest)| chore(name, rest)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
