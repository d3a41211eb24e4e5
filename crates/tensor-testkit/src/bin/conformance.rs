//! Runs the conformance suite on a device: all of it, a sample, or the cases of the named ops.

use anyhow::{Context, Result, ensure};
use teletensor::Device;
use tensor_testkit::conformance;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (device, ops) =
        arguments.split_first().context("usage: conformance DEVICE [--sample | OP...]")?;
    let device: Device = device.parse()?;
    let passed = match ops {
        [] => conformance::run(&device)?,
        [flag] if flag == "--sample" => conformance::run_sample(&device, 0)?,
        _ => conformance::run_some(&device, |op| ops.iter().any(|it| it == op))?,
    };
    ensure!(passed > 0, "{device} has no case of {ops:?}");
    println!("{passed} cases pass on {device}");
    Ok(())
}
