//! Calls of macros, of methods, and of the functions that transformers gives a template.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use minijinja::machinery::ast::{CallArg, Expr, Macro};

use super::{Interpreter, Scope};
use crate::tokenizer::python::{Arguments, Kind, Object, Value};

/// The longest range in Jinja2's sandbox.
const MAX_RANGE: usize = 100_000;
/// About the bytes of a table's row, with a small hash map of its own.
const ROW_SIZE: usize = 1024;

/// The functions that every template has.
pub fn globals<'a>() -> impl Iterator<Item = (&'a str, Value)> {
    ["cycler", "dict", "joiner", "lipsum", "namespace", "raise_exception", "range", "strftime_now"]
        .into_iter()
        .map(|name| (name, Value::Object(Object::Function(name))))
}

impl<'a> Interpreter<'a> {
    /// Evaluates the arguments of a call.
    pub fn arguments(
        &mut self,
        list: &'a [CallArg<'a>],
        scope: &Rc<Scope<'a>>,
    ) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for argument in list {
            match argument {
                CallArg::Pos(expr) => arguments.positional.push(self.eval(expr, scope)?),
                CallArg::Kwarg(name, expr) => {
                    arguments.named.insert(name.to_string(), self.eval(expr, scope)?);
                }
                CallArg::PosSplat(expr) => {
                    let items = self.eval(expr, scope)?.items()?;
                    self.spend(2 * size_of_val(items.as_slice()))?;
                    arguments.positional.extend(items);
                }
                CallArg::KwargSplat(expr) => {
                    let dict = self.eval(expr, scope)?;
                    self.spend(dict.size())?;
                    for (name, value) in dict.as_dict().context("`**` takes a dict")? {
                        arguments.named.insert(name.to_str()?.into(), value.clone());
                    }
                }
            }
        }
        Ok(arguments)
    }

    /// Calls a value.
    pub fn call(&mut self, callee: &Value, arguments: Arguments) -> Result<Value> {
        let result = match callee {
            Value::Object(Object::Macro(place)) => self.call_macro(*place, arguments)?,
            Value::Object(Object::Loop(place)) => self.recurse(*place, arguments)?,
            Value::Object(Object::Function("raise_exception")) => {
                let [message] = arguments.bind(["message"])?;
                bail!("{}", message.required()?.to_str()?)
            }
            Value::Object(Object::Function(name)) => self
                .call_function(name, arguments)
                .with_context(|| format!("the function `{name}`"))?,
            Value::Method(receiver, name) => {
                self.read(arguments.size() + if *name == "get" { 0 } else { receiver.size() })?;
                let result = match **receiver {
                    Value::Object(Object::Loop(place)) => {
                        self.loop_method(place, name, arguments.positional)
                    }
                    _ => receiver.call_method(name, arguments),
                };
                result.with_context(|| format!("the method `{name}`"))?
            }
            _ => bail!("cannot call {}", callee.describe()),
        };
        self.keep(result)
    }

    /// A macro that sees the variables of `scope`.
    pub fn define_macro(&mut self, node: &'a Macro<'a>, scope: &Rc<Scope<'a>>) -> Result<Value> {
        self.spend(ROW_SIZE)?;
        self.macros.push((node, scope.clone()));
        Ok(Value::Object(Object::Macro(self.macros.len() - 1)))
    }

    fn call_macro(&mut self, place: usize, arguments: Arguments) -> Result<Value> {
        let (node, scope) = self.macros[place].clone();
        self.spend(node.args.len() * size_of::<Value>())?;
        let scope = scope.child();
        let mut positional = arguments.positional.into_iter();
        let mut named = arguments.named;
        let given: Vec<_> = (node.args.iter())
            .map(|parameter| match parameter {
                Expr::Var(variable) => {
                    positional.next().or_else(|| named.shift_remove(variable.id))
                }
                _ => None,
            })
            .collect();
        scope.set("caller", named.shift_remove("caller").unwrap_or_default());
        scope.set("varargs", self.keep(Value::seq(Kind::Tuple, positional)?)?);
        scope.set("kwargs", self.keep(Value::dict(named)?)?);
        let required = node.args.len() - node.defaults.len();
        for (place, (parameter, value)) in node.args.iter().zip(given).enumerate() {
            let value = match value {
                None if place >= required => self.eval(&node.defaults[place - required], &scope)?,
                value => value.unwrap_or_default(),
            };
            self.assign(parameter, value, &scope)?;
        }
        let mut out = String::new();
        self.run(&node.body, &scope, &mut out)?;
        Ok(out.into())
    }

    fn call_function(&mut self, name: &str, arguments: Arguments) -> Result<Value> {
        match name {
            "dict" => {
                self.read(arguments.size())?;
                Value::dict(entries(arguments)?)
            }
            "namespace" => {
                let entries = entries(arguments)?;
                let keys: usize = entries.iter().map(|(key, _)| key.size()).sum();
                self.spend(ROW_SIZE + keys + 2 * size_of_val(entries.as_slice()))?;
                self.namespaces.push(entries.into_iter().collect());
                Ok(Value::Object(Object::Namespace(self.namespaces.len() - 1)))
            }
            "range" => {
                let [first, second, step] = arguments.bind(["start", "stop", "step"])?;
                let (start, stop) = match second.given {
                    Some(_) => (first.int()?, second.int()?),
                    None => (0, first.int()?),
                };
                let step = step.int_or(1)?;
                ensure!(step != 0, "its step is 0");
                let numbers = Value::range(start, stop, step).take(MAX_RANGE + 1);
                let range = Value::seq(Kind::Range, numbers.map(Value::Int))?;
                ensure!(range.len()? <= MAX_RANGE, "it has more than {MAX_RANGE} numbers");
                Ok(range)
            }
            "strftime_now" => {
                let [format] = arguments.bind(["format"])?;
                ensure!(format.str()?.len() <= ROW_SIZE, "its format is too long");
                self.spend(ROW_SIZE)?;
                Ok(strftime_now(format.str()?)?.into())
            }
            _ => bail!("it is not supported"),
        }
    }
}

/// What `dict(…)` holds.
fn entries(mut arguments: Arguments) -> Result<Vec<(Value, Value)>> {
    let mut entries = Vec::new();
    match arguments.shift() {
        Some(Value::Dict(dict)) => entries.extend(dict.entries.clone()),
        Some(pairs) => {
            for pair in pairs.items()? {
                let [key, value] = pair.take(3)?.try_into().ok().context("it takes pairs")?;
                entries.push((key, value));
            }
        }
        None => {}
    }
    entries.extend(arguments.named.into_iter().map(|(name, value)| (name.into(), value)));
    Ok(entries)
}

/// Python's `datetime.now().strftime(format)`, whose time has no zone, in the C locale.
fn strftime_now(format: &str) -> Result<String> {
    let differences = [
        ("%z", ""),
        ("%Z", ""),
        ("%f", "%6f"),
        ("%c", "%a %b %e %H:%M:%S %Y"),
        ("%x", "%m/%d/%y"),
        ("%r", "%I:%M:%S %p"),
    ];
    let mut parts: Vec<String> = format.split("%%").map(Into::into).collect();
    for part in &mut parts {
        for (python, jiff) in differences {
            *part = part.replace(python, jiff);
        }
    }
    Ok(jiff::fmt::strtime::format(parts.join("%%"), &jiff::Zoned::now())?)
}
