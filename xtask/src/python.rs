//! The Python package's tests and scripts, in an environment under the target folder.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;
use std::process::Command;

use crate::{Result, cargo, remove_package_variables, root, run, target_folder};

const PACKAGE: &str = "crates/teletensor-python/python/teletensor";

fn environment() -> Result<PathBuf> {
    Ok(target_folder()?.join("python"))
}

/// The environment's interpreter, in the checkout.
pub fn interpreter(arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(environment()?.join("bin/python"));
    command.args(arguments).current_dir(root());
    remove_package_variables(&mut command);
    Ok(command)
}

/// Installs the environment while `build` runs.
pub fn install_during<T>(build: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut install = Command::new("python3");
    install.arg(root().join("xtask/python/environment.py")).arg(environment()?);
    let mut install = install.spawn().map_err(|e| format!("cannot run python3: {e}"))?;
    let built = build();
    if !install.wait()?.success() {
        return Err("the Python environment did not install".into());
    }
    built
}

/// Puts the native module, from a profile's folder, into the package.
pub fn place_module(profile: &str) -> Result {
    let name = format!("{DLL_PREFIX}teletensor_python{DLL_SUFFIX}");
    let package = root().join(PACKAGE);
    // A process that has the old module mapped would crash if that file were overwritten.
    let copy = package.join("_native.new.so");
    std::fs::copy(target_folder()?.join(profile).join(name), &copy)?;
    Ok(std::fs::rename(copy, package.join("_native.abi3.so"))?)
}

/// Runs Python with the module of the `dev` profile.
pub fn run_for_tests(arguments: &[&str], rest: &[String]) -> Result {
    // Examples bring the dev-dependencies, and so the features that the tests are built with.
    install_during(|| run(&mut cargo(&["build", "--workspace", "--lib", "--examples"])))?;
    place_module("debug")?;
    run(interpreter(arguments)?.args(rest))
}

pub fn bench(rest: &[String]) -> Result {
    install_during(|| run(&mut cargo(&["build", "--release", "--workspace", "--lib"])))?;
    place_module("release")?;
    run(interpreter(&["xtask/python/bench.py"])?.args(rest))
}

pub fn check_wheel(rest: &[String]) -> Result {
    install_during(|| Ok(()))?;
    let mut check = interpreter(&["xtask/python/wheel_check.py"])?;
    run(check.args(rest).env("CARGO_TARGET_DIR", target_folder()?.join("wheel-check")))
}
