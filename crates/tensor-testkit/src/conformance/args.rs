//! A case's arguments: those of a method, or the fields of an op.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use teletensor::Scalar;
use tensor_ir::{Dims, FieldSource};

pub struct Args<'a>(pub &'a Value);

impl Args<'_> {
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_value(self.0[name].clone()).with_context(|| format!("the argument {name}"))
    }

    pub fn scalar(&self, name: &str) -> Result<Scalar> {
        self.0[name]
            .as_i64()
            .map_or_else(|| self.get::<f64>(name).map(Scalar::from), |whole| Ok(whole.into()))
    }
}

/// A field that the case leaves out is zero, false, empty, or the first choice.
impl FieldSource for Args<'_> {
    fn integer(&mut self, name: &str) -> i64 {
        self.get(name).unwrap_or(0)
    }

    fn scalar(&mut self, name: &str) -> Scalar {
        Args::scalar(self, name).unwrap_or(0.into())
    }

    fn sizes(&mut self, name: &str, _: Option<usize>) -> Dims {
        self.get(name).unwrap_or_default()
    }

    fn flag(&mut self, name: &str) -> bool {
        !matches!(self.0[name], Value::Null | Value::Bool(false))
    }

    fn choice(&mut self, name: &str, among: &[&str]) -> usize {
        among.iter().position(|it| self.0[name] == *it).unwrap_or(0)
    }
}
