//! Runs the test binaries and pytest two at a time, so that one computes while the other waits.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use serde_json::Value;

use crate::{Result, cargo, python, target_folder};

/// The longest binary. Most of its tests wait for server processes.
const REMOTE: &str = "remote";
/// The binary with the longest test, the conformance suite on the GPU.
const LOCAL: &str = "local";
/// Names the manifest of a second Vulkan driver, which has cooperative matrices.
const MATRIX_DRIVER: &str = "TELETENSOR_MATRIX_DRIVER";
/// The binaries whose tests with `gpu` in their names run on that driver too.
const ON_BOTH_DRIVERS: [&str; 2] = [LOCAL, "generate"];

/// One test binary, the doctests, or pytest.
struct Suite {
    name: String,
    command: Command,
}

struct Outcome {
    name: String,
    seconds: f64,
    has_passed: bool,
}

pub fn run_all() -> Result {
    let start = Instant::now();
    let mut suites = python::install_during(build)?;
    python::place_module("debug")?;
    let build_seconds = start.elapsed().as_secs_f64();
    // It is about as long as the longest binary, so each starts a lane.
    let command = python::interpreter(&["-m", "pytest"])?;
    suites.insert(1, Suite { name: "pytest".into(), command });
    let command = cold_cargo(&["test", "--workspace", "--doc", "--no-fail-fast"]);
    suites.push(Suite { name: "doctests".into(), command });

    let logs = target_folder()?.join("test-logs");
    std::fs::create_dir_all(&logs)?;
    let queue = Mutex::new(suites.into_iter());
    let next = || queue.lock().expect("taking a suite does not panic").next();
    let work = || Vec::from_iter(std::iter::from_fn(next).map(|suite| suite.run(&logs)));
    let outcomes = std::thread::scope(|scope| {
        let other = scope.spawn(work);
        let mut outcomes = work();
        outcomes.extend(other.join().expect("running a suite does not panic"));
        outcomes
    });
    let outcomes = outcomes.into_iter().collect::<std::io::Result<Vec<_>>>()?;

    println!("{build_seconds:7.1} s  ok      the build");
    for Outcome { name, seconds, has_passed } in &outcomes {
        println!("{seconds:7.1} s  {:6}  {name}", if *has_passed { "ok" } else { "FAILED" });
    }
    println!("{:7.1} s in all", start.elapsed().as_secs_f64());
    match outcomes.iter().filter(|it| !it.has_passed).count() {
        0 => Ok(()),
        failed => Err(format!("{failed} failed; their output is in {}", logs.display()).into()),
    }
}

/// Cargo, set for the least work from cold. A filtered run keeps cargo's own settings, which
/// are quicker after an edit. `.ci/run` has the same two variables.
fn cold_cargo(arguments: &[&str]) -> Command {
    let mut command = cargo(arguments);
    command.env("CARGO_INCREMENTAL", "0").env("CARGO_PROFILE_DEV_CODEGEN_UNITS", "1");
    command
}

/// Builds the test binaries and the Python module, and gives the former with the long ones first.
fn build() -> Result<Vec<Suite>> {
    let mut build = cold_cargo(&["build", "--workspace", "--tests", "--examples", "--lib"]);
    build.args(["--message-format", "json-render-diagnostics"]);
    let output = build.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err("the tests did not build".into());
    }
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut binaries = messages.collect::<serde_json::Result<Vec<_>>>()?;
    binaries.retain(|it| it["profile"]["test"] == true);
    if !binaries.iter().any(|it| it["target"]["name"] == REMOTE) {
        return Err(format!("cargo listed no test binary named {REMOTE}").into());
    }
    binaries.sort_by_key(|it| {
        let target = &it["target"];
        (target["name"] != REMOTE, target["name"] != LOCAL, target["kind"][0] != "test")
    });
    let mut suites = binaries.iter().map(Suite::of_artifact).collect::<Result<Vec<_>>>()?;
    if let Some(driver) = std::env::var_os(MATRIX_DRIVER) {
        let has_gpu_tests =
            |it: &&Value| ON_BOTH_DRIVERS.iter().any(|name| it["target"]["name"] == *name);
        for binary in
            binaries.iter().filter(has_gpu_tests).filter(|it| it["target"]["kind"][0] == "test")
        {
            let Suite { name, mut command } = Suite::of_artifact(binary)?;
            command.arg("gpu").env("VK_DRIVER_FILES", &driver).env("REQUIRE_TENSOR_CORES", "1");
            suites.insert(2, Suite { name: format!("{name}.tensor-cores"), command });
        }
    }
    Ok(suites)
}

impl Suite {
    /// What `cargo test` would run for one of its `compiler-artifact` messages.
    fn of_artifact(message: &Value) -> Result<Self> {
        let text = |pointer: &str| {
            let found = message.pointer(pointer).and_then(Value::as_str);
            found.ok_or_else(|| format!("cargo told no {pointer} in {message}"))
        };
        let mut package = PathBuf::from(text("/manifest_path")?);
        package.pop();
        let name = text("/target/name")?;
        let mut command = Command::new(text("/executable")?);
        command.current_dir(&package).env("CARGO_MANIFEST_DIR", &package);
        if name == REMOTE && std::env::var_os("RUST_TEST_THREADS").is_none() {
            let threads = std::thread::available_parallelism()?.get().max(4);
            command.arg(format!("--test-threads={threads}"));
        }
        let package = package.file_name().unwrap_or_default().display();
        Ok(Self { name: format!("{package}.{name}.{}", text("/target/kind/0")?), command })
    }

    /// Its output goes to a file, and is shown in one piece at its end.
    fn run(mut self, logs: &Path) -> std::io::Result<Outcome> {
        let path = logs.join(format!("{}.log", self.name));
        println!("Running {}, into {}", self.name, path.display());
        let log = File::create(&path)?;
        let start = Instant::now();
        let status =
            self.command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).status()?;
        let seconds = start.elapsed().as_secs_f64();
        let said = std::fs::read(&path)?;
        println!("\n{} ended with {status}:\n{}", self.name, String::from_utf8_lossy(&said));
        Ok(Outcome { name: self.name, seconds, has_passed: status.success() })
    }
}
