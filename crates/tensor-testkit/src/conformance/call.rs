//! Calls a case's op: through its public method if that is known here, and else as the row of the
//! op table that has its name, with the case's arguments as its fields.

mod basic;
mod indexing;
mod sequences;
mod signals;
mod vision;

use anyhow::{Context, Result};
use teletensor::{Device, Tensor};
use tensor_ir::OpSpec;

use super::args::Args;
use super::fixture::Case;

/// Matches `$name` with the methods of that name, and evaluates `$call` with `$method` as the one.
macro_rules! by_name {
    ($name:expr, [$($each:ident)*], |$method:ident| $call:expr) => {
        match $name {
            $(stringify!($each) => {
                let $method = Tensor::$each;
                return Ok(Some(vec![$call?]));
            })*
            _ => {}
        }
    };
}

use by_name;

type Methods = fn(&Case, &[Tensor], &Device) -> Result<Option<Vec<Tensor>>>;

const METHODS: &[Methods] =
    &[basic::call, indexing::call, sequences::call, signals::call, vision::call];

pub fn call(case: &Case, inputs: &[Tensor], device: &Device) -> Result<Vec<Tensor>> {
    for methods in METHODS {
        if let Some(outputs) = methods(case, inputs, device)? {
            return Ok(outputs);
        }
    }
    let row = OpSpec::all().into_iter().find(|row| row.to_string() == case.op);
    let op = row.context("no method or op has that name")?.build(&mut Args(&case.args));
    let (first, rest) = inputs.split_first().context("it has no input")?;
    Ok(first.apply_many(op, &Vec::from_iter(rest))?)
}
