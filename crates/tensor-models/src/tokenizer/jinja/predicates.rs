//! Jinja2's tests: what may follow `is`.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::Interpreter;
use crate::tokenizer::python::{Arguments, Kind, Object, Operator, Value};

impl Interpreter<'_> {
    /// `value is name(arguments)`.
    pub fn test(&mut self, name: &str, value: &Value, arguments: Arguments) -> Result<bool> {
        self.read(0)?;
        self.holds(name, value, arguments).with_context(|| format!("the test `{name}`"))
    }

    fn holds(&mut self, name: &str, value: &Value, mut arguments: Arguments) -> Result<bool> {
        let mut other = || arguments.shift().context("it needs an argument");
        if let Some(operator) = operator(name) {
            return Ok(self.apply(operator, value, &other()?)?.is_true());
        }
        let mut rest = |divisor| self.apply(Operator::Rem, value, &divisor);
        Ok(match name {
            "defined" => !matches!(value, Value::Undefined),
            "undefined" => matches!(value, Value::Undefined),
            "none" => matches!(value, Value::None),
            "boolean" => matches!(value, Value::Bool(_)),
            "true" => matches!(value, Value::Bool(true)),
            "false" => matches!(value, Value::Bool(false)),
            "integer" => matches!(value, Value::Int(_)),
            "float" => matches!(value, Value::Float(_)),
            "number" => value.as_float().is_some(),
            "string" => value.as_str().is_some(),
            "escaped" => matches!(value, Value::Markup(_)),
            "mapping" => matches!(value, Value::Dict(_)),
            "iterable" => value.take(0).is_ok(),
            // Whatever has a length and items, so a dict too.
            "sequence" => match value {
                Value::Seq(seq) => !matches!(seq.kind, Kind::View(_) | Kind::Generator),
                _ => value.take(0).is_ok(),
            },
            "callable" => match value {
                Value::Object(object) => !matches!(object, Object::Namespace(_)),
                _ => matches!(value, Value::Method(..) | Value::Undefined),
            },
            "odd" => rest(Value::Int(2))? == Value::Int(1),
            "even" => rest(Value::Int(2))? == Value::Int(0),
            "divisibleby" => rest(other()?)? == Value::Int(0),
            "lower" | "upper" => {
                self.read(value.size())?;
                let text = Value::from(value.to_str()?.as_ref());
                text.call_method(&format!("is{name}"), arguments)?.is_true()
            }
            "sameas" => match (value, &other()?) {
                (Value::Seq(a), Value::Seq(b)) => Arc::ptr_eq(a, b),
                (Value::Dict(a), Value::Dict(b)) => Arc::ptr_eq(a, b),
                (a, b) => a.describe() == b.describe() && self.apply(Operator::Eq, a, b)?.is_true(),
            },
            _ => bail!("it is not supported"),
        })
    }
}

fn operator(test: &str) -> Option<Operator> {
    Some(match test {
        "==" | "eq" | "equalto" => Operator::Eq,
        "!=" | "ne" => Operator::Ne,
        "<" | "lt" | "lessthan" => Operator::Lt,
        "<=" | "le" => Operator::Le,
        ">" | "gt" | "greaterthan" => Operator::Gt,
        ">=" | "ge" => Operator::Ge,
        "in" => Operator::In,
        _ => return None,
    })
}
