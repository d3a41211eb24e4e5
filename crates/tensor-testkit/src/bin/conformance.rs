//! Runs the conformance suite on a device: all of it, or the cases of the ops that are named.

use anyhow::{Context, Result};
use teletensor::Device;
use tensor_testkit::conformance;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (device, ops) = arguments.split_first().context("usage: conformance DEVICE [OP]...")?;
    let device: Device = device.parse()?;
    let passed = match ops {
        [] => conformance::run(&device)?,
        _ => conformance::run_some(&device, |op| ops.iter().any(|it| it == op))?,
    };
    println!("{passed} cases pass on {device}");
    Ok(())
}
