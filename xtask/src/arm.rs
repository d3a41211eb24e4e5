//! Cross-builds the CPU backend for Linux on AArch64, and tests it under qemu-user.

use std::path::Path;
use std::process::Command;

use crate::{Result, cargo, root, run, target_folder};

const TARGET: &str = "aarch64-unknown-linux-gnu";
/// Names the `bin` folder of another Rust toolchain, for where rustup cannot add the target.
const TOOLCHAIN: &str = "TELETENSOR_ARM_TOOLCHAIN";
const LINKER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: &str = "qemu-aarch64";
/// Where Debian's cross compiler has the target's C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";

/// The CPU with every extension that qemu has.
const NEWEST: &str = "max";
/// A CPU with no extensions, and so no `sdot`.
const BASELINE: &str = "cortex-a53";
const QUANTIZED: [&str; 2] = ["matmul_q8_0", "matmul_q4_0"];

/// The quickest build whose kernels an emulator runs in good time.
const SAMPLE_PROFILE: [&str; 2] =
    ["profile.dev.opt-level=0", "profile.dev.package.tensor-cpu.opt-level=1"];

pub fn test(arguments: &[String]) -> Result {
    let is_sample = match arguments {
        [] => false,
        [flag] if flag == "--sample" => true,
        _ => return Err("usage: cargo xtask test-arm [--sample]".into()),
    };
    check_tools()?;
    // With another compiler and profile, it has nothing to share with the other builds.
    let folder = target_folder()?.join("arm");
    run(cross_cargo("build", &folder, is_sample).arg("--bins"))?;

    let unit_tests = |cpu: &str, filter: &str| {
        println!("The unit tests, on qemu's {cpu}");
        run(emulate(&mut cross_cargo("test", &folder, is_sample), cpu).arg(filter))
    };
    let conformance = |cpu: &str, cases: &[&str]| {
        println!("The conformance suite {cases:?}, on qemu's {cpu}");
        let program = folder.join(TARGET).join("debug/conformance");
        run(emulate(&mut Command::new(EMULATOR), cpu).arg(program).arg("cpu").args(cases))
    };
    unit_tests(NEWEST, "")?;
    unit_tests(BASELINE, "quantized")?;
    conformance(BASELINE, &QUANTIZED)?;
    if is_sample {
        conformance(NEWEST, &QUANTIZED)?;
        conformance(NEWEST, &["--sample"])
    } else {
        conformance(BASELINE, &["--sample"])?;
        conformance(NEWEST, &[])
    }
}

/// Checks that the tools are here, and adds Rust's target if it is not.
fn check_tools() -> Result {
    for (program, packages) in
        [(LINKER, "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"), (EMULATOR, "qemu-user")]
    {
        if Command::new(program).arg("--version").output().is_err() {
            return Err(format!("cannot run {program}; on Debian, install {packages}").into());
        }
    }
    if std::env::var_os(TOOLCHAIN).is_some() {
        return Ok(());
    }
    let mut rustc = Command::new("rustc");
    rustc.args(["--print", "target-libdir", "--target", TARGET]).current_dir(root());
    if Path::new(String::from_utf8(rustc.output()?.stdout)?.trim()).is_dir() {
        return Ok(());
    }
    run(Command::new("rustup").args(["target", "add", TARGET]).current_dir(root())).map_err(|_| {
        format!("Rust has no target {TARGET}; add it, or set {TOOLCHAIN} to the bin folder of a toolchain that has it").into()
    })
}

/// Cargo, for the CPU backend's tests and the conformance suite, with no GPU and no network.
/// Selecting both packages each time keeps the features, and so the build, the same.
fn cross_cargo(verb: &str, folder: &Path, is_sample: bool) -> Command {
    let mut command = cargo(&[verb, "--locked", "--target", TARGET, "--no-default-features"]);
    command.args(["--package", "tensor-cpu", "--package", "tensor-testkit", "--tests"]);
    command.arg("--target-dir").arg(folder);
    command.args(["--config", &format!("target.{TARGET}.linker='{LINKER}'")]);
    command.args(["--config", &format!("target.{TARGET}.runner='{EMULATOR}'")]);
    if is_sample {
        for setting in SAMPLE_PROFILE {
            command.args(["--config", setting]);
        }
    }
    if let Some(toolchain) = std::env::var_os(TOOLCHAIN) {
        command.env("RUSTC", Path::new(&toolchain).join("rustc"));
    }
    command
}

/// Sets the options of the emulator that `command` is, or starts.
fn emulate<'a>(command: &'a mut Command, cpu: &str) -> &'a mut Command {
    let sysroot = std::env::var_os("QEMU_LD_PREFIX").unwrap_or(SYSROOT.into());
    command.env("QEMU_CPU", cpu).env("QEMU_LD_PREFIX", sysroot)
}
