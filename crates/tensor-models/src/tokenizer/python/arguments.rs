//! The arguments of a call, and how they find their parameters.

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;

use super::Value;

/// What a call was given.
#[derive(Clone, Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: IndexMap<String, Value>,
}

/// A parameter, and what was given for it.
pub struct Argument {
    name: &'static str,
    pub given: Option<Value>,
}

impl Arguments {
    /// Gives each parameter its argument, by place or by name.
    pub fn bind<const N: usize>(mut self, names: [&'static str; N]) -> Result<[Argument; N]> {
        ensure!(self.positional.len() <= N, "it takes at most {N} arguments");
        let mut positional = self.positional.into_iter();
        let bound = names.map(|name| {
            let given = positional.next().or_else(|| self.named.shift_remove(name));
            Argument { name, given }
        });
        if let Some(name) = self.named.keys().next() {
            bail!("it does not take the argument `{name}`");
        }
        Ok(bound)
    }

    /// Takes the first positional argument away.
    pub fn shift(&mut self) -> Option<Value> {
        (!self.positional.is_empty()).then(|| self.positional.remove(0))
    }

    /// About how many bytes they take.
    pub fn size(&self) -> usize {
        self.positional.iter().chain(self.named.values()).map(Value::size).sum()
    }
}

impl Argument {
    /// The argument, which must have been given.
    pub fn required(&self) -> Result<&Value> {
        self.given.as_ref().with_context(|| format!("it needs the argument `{}`", self.name))
    }

    /// The argument, unless it was left out or is `None`.
    pub fn optional(&self) -> Option<&Value> {
        self.given.as_ref().filter(|value| !matches!(value, Value::None))
    }

    /// Whether it was given, and is true.
    pub fn is_true(&self) -> bool {
        self.given.as_ref().is_some_and(Value::is_true)
    }

    /// The argument, which must be a string.
    pub fn str(&self) -> Result<&str> {
        self.required()?.as_str().with_context(|| format!("`{}` must be a string", self.name))
    }

    /// The argument, which must be a string if it is given.
    pub fn optional_str(&self) -> Result<Option<&str>> {
        self.optional().map(|_| self.str()).transpose()
    }

    /// The argument, which must be an integer.
    pub fn int(&self) -> Result<i128> {
        self.required()?.as_int().with_context(|| format!("`{}` must be an integer", self.name))
    }

    /// The argument, which must be an integer if it is given.
    pub fn int_or(&self, default: i128) -> Result<i128> {
        if self.optional().is_some() { self.int() } else { Ok(default) }
    }

    /// As [`int_or`](Self::int_or), for a length. A negative one counts as 0.
    pub fn len_or(&self, default: usize) -> Result<usize> {
        Ok(self.int_or(default as i128)?.clamp(0, i32::MAX.into()) as usize)
    }

    /// How often to split or replace: as often as possible, unless it is 0 or more.
    pub fn limit(&self) -> Result<usize> {
        Ok(usize::try_from(self.int_or(-1)?).unwrap_or(usize::MAX))
    }
}
