//! Each op's gradient, against PyTorch's.

use anyhow::{Context, Result, ensure};
use teletensor::{DType, Device, Tensor};
use tensor_ir::OpSpec;

use super::call::call;
use super::fixture::Case;

/// The ops on floats that have no gradient: they have no input, or give no float.
const WITHOUT: &str =
    "drop custom full arange rand randn bitcast argmax argmin searchsorted eq ne lt le gt ge";

fn has_none(name: &str) -> bool {
    WITHOUT.split(' ').any(|it| it == name.trim_end_matches("_scalar"))
        || name.starts_with("quantize_")
        // Gradients and optimizer steps are not differentiated again.
        || name.ends_with("_grad")
        || name.ends_with("_step")
}

pub fn check_coverage(cases: &[Case]) -> Result<()> {
    for name in OpSpec::all()
        .iter()
        .filter(|spec| spec.dtypes().contains(DType::F32))
        .map(OpSpec::to_string)
    {
        let has_case = cases.iter().any(|case| {
            case.op == name && case.dtype() == DType::F32 && !case.gradients.is_empty()
        });
        ensure!(
            has_case != has_none(&name),
            "{name} needs either a case with a gradient, or its name among those without"
        );
    }
    Ok(())
}

pub fn check(case: &Case, device: &Device) -> Result<()> {
    let Some((given, expected)) = case.gradients.split_first() else { return Ok(()) };
    let leaf = |x: Tensor| if x.dtype().is_float() { x.require_grad() } else { Ok(x) };
    let inputs = case
        .inputs
        .iter()
        .map(|input| leaf(input.upload(device)?))
        .collect::<teletensor::Result<Vec<_>>>()?;
    call(case, &inputs, device)?[0].backward_with(&given.upload(device)?)?;
    for (place, (input, expected)) in
        inputs.iter().filter(|input| input.requires_grad()).zip(expected).enumerate()
    {
        let gradient = input.grad().map_or_else(|| input.zeros_like(), Ok)?;
        expected
            .compare(&gradient, 4.0 * case.tolerance.max(2.0))
            .with_context(|| format!("the gradient of input {place}"))?;
    }
    Ok(())
}
