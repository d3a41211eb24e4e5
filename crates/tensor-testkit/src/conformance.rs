//! One suite for every device: each op of the op table, on each dtype that it takes, against
//! values and gradients that PyTorch computed.
//! `fixtures/make_conformance.py` writes the cases.

mod args;
mod call;
mod fixture;
mod gradients;
mod large;
mod late_errors;
pub mod routines;

use anyhow::{Context, Result, bail, ensure};
use teletensor::{DType, Device, ErrorKind, Tensor};
use tensor_ir::{Op, OpSpec};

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

/// Runs the whole suite on `device`, and gives the number of cases that passed, which is [`count`].
/// The error lists what failed.
pub fn run(device: &Device) -> Result<usize> {
    let cases = fixture::cases()?;
    check_coverage(&cases).and(gradients::check_coverage(&cases))?;
    let passed = run_cases(device, cases.iter())?;
    let expected = count(device)?;
    ensure!(passed == expected, "{passed} cases ran, of the {expected} that were written");
    large::check(device)?;
    late_errors::check(device)?;
    Ok(passed)
}

/// How many cases [`run`] has for `device`: all but those with a dtype that it does not store.
pub fn count(device: &Device) -> Result<usize> {
    fixture::count(|dtype| device.supports(dtype) != Ok(false))
}

/// Runs one in [`SAMPLED`] of the cases, of `seed`'s choice, and the errors that come late.
pub fn run_sample(device: &Device, seed: u64) -> Result<usize> {
    let mut cases = fixture::cases()?;
    cases.retain(|case| is_stored(case, device));
    fastrand::Rng::with_seed(seed).shuffle(&mut cases);
    let passed = run_cases(device, cases.iter().take(cases.len() / SAMPLED))?;
    late_errors::check(device).map(|()| passed)
}

/// [`run_sample`] runs `count(device) / SAMPLED` cases.
pub const SAMPLED: usize = 16;

/// Runs the cases of the ops whose names are `wanted`.
pub fn run_some(device: &Device, wanted: impl Fn(&str) -> bool) -> Result<usize> {
    run_cases(device, fixture::cases()?.iter().filter(|case| wanted(&case.op)))
}

fn is_stored(case: &Case, device: &Device) -> bool {
    case.inputs.iter().chain(&case.outputs).all(|it| device.supports(it.dtype) != Ok(false))
}

fn run_cases<'a>(device: &Device, cases: impl Iterator<Item = &'a Case>) -> Result<usize> {
    let mut passed = 0;
    let mut failures = Vec::new();
    for case in cases.filter(|case| is_stored(case, device)) {
        let checked = [Form::Kept, Form::GivenUp, Form::Transposed, Form::Strided]
            .into_iter()
            .try_for_each(|form| check(case, form, device).with_context(|| format!("{form:?}")))
            .and_then(|()| gradients::check(case, device));
        match checked {
            Ok(()) => passed += 1,
            Err(error) => {
                failures.push(format!("{}, {} on {}: {error:#}", case.place, case.op, case.dtype()))
            }
        }
    }
    let shown = failures[..failures.len().min(40)].join("\n");
    ensure!(failures.is_empty(), "{} cases failed on {device}:\n{shown}", failures.len());
    device.sync()?;
    Ok(passed)
}

/// Every row of the op table needs a case for each of its dtypes.
fn check_coverage(cases: &[Case]) -> Result<()> {
    // No backend runs `drop` or `custom`, which have tests of their own.
    // Nothing quantizes to a format that is only read.
    for (name, spec) in OpSpec::all()
        .into_iter()
        .filter(|spec| !matches!(spec.sample(), Op::Quantize { format } if !format.is_writable()))
        .map(|spec| (spec.to_string(), spec))
        .filter(|(name, _)| name != "drop" && name != "custom")
    {
        for dtype in spec.dtypes().iter() {
            let covered = cases.iter().any(|case| case.op == name && case.dtype() == dtype);
            ensure!(covered, "{name} on {dtype} has no case; add one in fixtures/cases");
        }
    }
    Ok(())
}

fn check(case: &Case, form: Form, device: &Device) -> Result<()> {
    let inputs = case.inputs.iter().map(|input| arrange(input.upload(device)?, form));
    let mut inputs = inputs.collect::<teletensor::Result<Vec<_>>>()?;
    let outputs = call::call(case, &inputs, device)?;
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
