//! One suite for every device: each op of the op table, on each dtype that it takes, against
//! values and gradients that PyTorch computed.
//! `fixtures/make_conformance.py` writes the cases.

mod call;
mod fixture;
mod gradients;
mod large;
mod late_errors;

use anyhow::{Context, Result, bail, ensure};
use teletensor::{DType, Device, ErrorKind, Tensor};
use tensor_ir::OpSpec;

use self::fixture::Case;

/// How a case's inputs lie in memory, and whether the op may overwrite them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    /// Row-major. They are read again afterwards, and must not have changed.
    Kept,
    /// Row-major, and in their last use.
    GivenUp,
    /// Column-major.
    Transposed,
    /// Every second row and column of a larger tensor, not from its start.
    Strided,
}

/// Runs the suite on `device`, and gives the number of cases that passed. A case is left out only
/// if the device does not store one of its dtypes. The error lists what failed.
pub fn run(device: &Device) -> Result<usize> {
    let cases = fixture::cases()?;
    check_coverage(&cases).and(gradients::check_coverage(&cases))?;
    let (mut passed, mut failures) = (0, Vec::new());
    for (line, case) in (1..).zip(&cases) {
        if case.inputs.iter().chain(&case.outputs).any(|it| device.supports(it.dtype) == Ok(false))
        {
            continue;
        }
        let forms = [Form::Kept, Form::GivenUp, Form::Transposed, Form::Strided];
        match forms
            .into_iter()
            .try_for_each(|form| check(case, form, device).with_context(|| format!("{form:?}")))
            .and_then(|()| gradients::check(case, device))
        {
            Ok(()) => passed += 1,
            Err(error) => {
                failures.push(format!("line {line}, {} on {}: {error:#}", case.op, case.dtype()))
            }
        }
    }
    let shown = failures[..failures.len().min(40)].join("\n");
    ensure!(failures.is_empty(), "{} cases failed on {device}:\n{shown}", failures.len());
    device.sync()?;
    large::check(device)?;
    late_errors::check(device)?;
    Ok(passed)
}

/// Every row of the op table needs a case for each of its dtypes.
fn check_coverage(cases: &[Case]) -> Result<()> {
    // No backend runs `drop` or `custom`, which have tests of their own.
    for (name, spec) in OpSpec::all()
        .into_iter()
        .map(|spec| (spec.to_string(), spec))
        .filter(|(name, _)| name != "drop" && name != "custom")
    {
        for dtype in spec.dtypes().iter() {
            let covered = cases.iter().any(|case| case.op == name && case.dtype() == dtype);
            ensure!(covered, "{name} on {dtype} has no case; add one to make_conformance.py");
        }
    }
    Ok(())
}

fn check(case: &Case, form: Form, device: &Device) -> Result<()> {
    let inputs = case.inputs.iter().map(|input| arrange(input.upload(device)?, form));
    let mut inputs = inputs.collect::<teletensor::Result<Vec<_>>>()?;
    let outputs = call::call(case, &mut inputs, device)?;
    if form != Form::Kept {
        inputs.clear();
    }
    ensure!(outputs.len() == case.outputs.len(), "it gave {} outputs", outputs.len());
    for (output, expected) in outputs.iter().zip(&case.outputs) {
        expected.compare(output, case.tolerance)?;
    }
    let unchanged = inputs
        .iter()
        .zip(&case.inputs)
        .try_for_each(|(input, expected)| expected.compare(input, 0.0));
    unchanged.context("an input has changed")
}

/// The same values as a view of the given form.
fn arrange(x: Tensor, form: Form) -> teletensor::Result<Tensor> {
    let reversed = || (0..x.rank()).rev().collect::<Vec<_>>();
    match form {
        Form::Kept | Form::GivenUp => Ok(x),
        Form::Transposed => x.permute(reversed())?.contiguous()?.permute(reversed()),
        Form::Strided => {
            let spread = |x: Tensor, dim: usize| {
                let odd = Tensor::arange(0, 2 * x.shape()[dim], 1, DType::I32, &x.device())?
                    .floor_divide(2)?;
                x.index_select(dim, &odd)
            };
            let dims = || x.rank().saturating_sub(2)..x.rank();
            let wide = dims().try_fold(x.clone(), spread)?;
            dims().try_fold(wide, |wide, dim| wide.slice_step(dim, wide.shape()[dim].min(1).., 2))
        }
    }
}

/// Checks that `result` is an error of `kind` whose message has `words`.
fn expect_error<T>(result: teletensor::Result<T>, kind: ErrorKind, words: &str) -> Result<()> {
    match result {
        Err(error) if error.kind() == kind && error.to_string().contains(words) => Ok(()),
        Err(error) => bail!("expected {kind:?} with {words:?}, and got {error:?}"),
        Ok(_) => bail!("expected {kind:?} with {words:?}, and got no error"),
    }
}
