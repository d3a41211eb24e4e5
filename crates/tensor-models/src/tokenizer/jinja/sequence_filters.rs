//! Jinja2's filters of sequences and dicts.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexSet;

use super::filters::positional;
use super::{Interpreter, STEP};
use crate::tokenizer::python::{Argument, Arguments, Kind, Operator, Value};

impl Interpreter<'_> {
    /// `value | name(arguments)`, for those filters.
    pub fn filter_sequence(
        &mut self,
        name: &str,
        value: &Value,
        arguments: Arguments,
    ) -> Result<Value> {
        match name {
            "length" | "count" => Ok(value.len()?.into()),
            "list" => Value::seq(Kind::List, value.items()?),
            "first" => Ok(value.take(1)?.pop().unwrap_or_default()),
            "last" => match value.item(&Value::Int(-1)).filter(|_| value.as_dict().is_none()) {
                Some(last) => Ok(last),
                None => Ok(value.items()?.pop().unwrap_or_default()),
            },
            "reverse" if value.as_str().is_some() => value.slice([None, None, Some(-1)]),
            "reverse" => {
                let is_spent = value.as_seq(Kind::Generator).is_some();
                let kind = if is_spent { Kind::List } else { Kind::Generator };
                Value::seq(kind, value.items()?.into_iter().rev())
            }
            "items" if matches!(value, Value::Undefined) => {
                Value::seq(Kind::Generator, value.items()?)
            }
            "items" => value.pairs(Kind::Generator),
            "join" => {
                let [separator, attribute] = arguments.bind(["d", "attribute"])?;
                let parts = self.attributes(value, &attribute)?;
                let parts = parts.iter().map(|part| Ok(part.to_str()?.as_ref().into()));
                let parts = Value::try_seq(Kind::List, parts)?;
                let separator = Value::from(separator.given.unwrap_or_default().to_str()?.as_ref());
                separator.call_method("join", positional([parts]))
            }
            "sum" => {
                let [attribute, start] = arguments.bind(["attribute", "start"])?;
                let mut sum = start.given.unwrap_or(Value::Int(0));
                for term in self.attributes(value, &attribute)? {
                    sum = self.apply(Operator::Add, &sum, &term)?;
                }
                Ok(sum)
            }
            "map" => self.map(value, arguments),
            "select" | "reject" | "selectattr" | "rejectattr" => {
                self.select(name, value, arguments)
            }
            "sort" => {
                let [reverse, by_case, attribute] =
                    arguments.bind(["reverse", "case_sensitive", "attribute"])?;
                let keyed = self.keyed(value, attribute.optional(), &by_case)?;
                // Within a list, equal keys need no order.
                let keyed =
                    keyed.into_iter().map(|(key, item)| Ok((Value::seq(Kind::List, [key])?, item)));
                sorted(keyed.collect::<Result<_>>()?, &reverse)
            }
            "dictsort" => {
                let [by_case, by, reverse] = arguments.bind(["case_sensitive", "by", "reverse"])?;
                let side = Value::Int((by.optional_str()? == Some("value")).into());
                sorted(self.keyed(&value.pairs(Kind::List)?, Some(&side), &by_case)?, &reverse)
            }
            "unique" => {
                let [by_case, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
                let mut keyed = self.keyed(value, attribute.optional(), &by_case)?;
                let is_hashable =
                    |key: &Value| key.as_dict().is_none() && key.as_seq(Kind::List).is_none();
                ensure!(
                    keyed.iter().all(|(key, _)| is_hashable(key)),
                    "it takes no lists or dicts"
                );
                let mut seen = IndexSet::new();
                keyed.retain(|(key, _)| seen.insert(key.clone()));
                Value::seq(Kind::Generator, keyed.into_iter().map(|(_, item)| item))
            }
            "min" | "max" => {
                let [by_case, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
                let wins = if name == "min" { Ordering::Less } else { Ordering::Greater };
                let mut keyed = self.keyed(value, attribute.optional(), &by_case)?.into_iter();
                let mut best = keyed.next().unwrap_or_default();
                for next in keyed {
                    if next.0.compare(&best.0)? == Some(wins) {
                        best = next;
                    }
                }
                Ok(best.1)
            }
            "batch" => {
                let [len, fill] = arguments.bind(["linecount", "fill_with"])?;
                let len = len.len_or(0)?;
                ensure!(len > 0, "a batch must have items");
                let items = value.items()?;
                let batches = items.chunks(len).map(|batch| {
                    let padding = fill.optional().into_iter().cycle();
                    Value::seq(Kind::List, batch.iter().chain(padding).take(len).cloned())
                });
                Value::try_seq(Kind::Generator, batches)
            }
            _ => bail!("it is not supported"),
        }
    }

    /// What `path`, such as `function.name` or `0`, leads to from `item`.
    fn follow(
        &mut self,
        item: &Value,
        path: Option<&Value>,
        default: Option<&Value>,
    ) -> Result<Value> {
        self.spend(STEP)?;
        let steps = match path.map(|path| (path, path.as_str())) {
            None => Vec::new(),
            Some((index, None)) => vec![index.clone()],
            Some((_, Some(path))) => {
                self.spend(path.len() * size_of::<Value>() / 4)?;
                let step = |name: &str| name.parse::<usize>().map_or(name.into(), Value::from);
                path.split('.').map(step).collect()
            }
        };
        let mut item = item.clone();
        for step in steps {
            item = match (self.item(&item, &step)?, default) {
                (Value::Undefined, Some(default)) => default.clone(),
                (found, _) => found,
            };
        }
        Ok(item)
    }

    fn attributes(&mut self, value: &Value, path: &Argument) -> Result<Vec<Value>> {
        value.items()?.iter().map(|item| self.follow(item, path.optional(), None)).collect()
    }

    /// Each item after the key that it is compared by. Paths with commas give a list of keys.
    fn keyed(
        &mut self,
        value: &Value,
        paths: Option<&Value>,
        by_case: &Argument,
    ) -> Result<Vec<(Value, Value)>> {
        let mut keyed = Vec::new();
        for item in value.items()? {
            let mut key_at = |path: Option<&Value>| {
                let key = self.follow(&item, path, None)?;
                self.spend(key.size())?;
                Ok(match key.as_str() {
                    Some(text) if !by_case.is_true() => text.to_lowercase().into(),
                    _ => key,
                })
            };
            let key = match paths.and_then(Value::as_str).filter(|paths| paths.contains(',')) {
                Some(paths) => {
                    Value::try_seq(Kind::List, paths.split(',').map(|it| key_at(Some(&it.into()))))?
                }
                None => key_at(paths)?,
            };
            keyed.push((key, item));
        }
        Ok(keyed)
    }

    fn map(&mut self, value: &Value, mut arguments: Arguments) -> Result<Value> {
        let items = if value.is_true() { value.items()? } else { Vec::new() };
        if let Some(filter) = arguments.shift() {
            let filter = filter.to_str()?;
            let results = items.iter().map(|item| self.filter(&filter, item, arguments.clone()));
            return Value::try_seq(Kind::Generator, results);
        }
        let [path, default] = arguments.bind(["attribute", "default"])?;
        let path = path.required()?;
        let found = items.iter().map(|item| self.follow(item, Some(path), default.optional()));
        Value::try_seq(Kind::Generator, found)
    }

    fn select(&mut self, name: &str, value: &Value, mut arguments: Arguments) -> Result<Value> {
        let path = name.ends_with("attr").then(|| arguments.shift().context("it needs a name"));
        let path = path.transpose()?;
        let test = arguments.shift();
        let mut kept = Vec::new();
        for item in if value.is_true() { value.items()? } else { Vec::new() } {
            let tested = self.follow(&item, path.as_ref(), None)?;
            let holds = match &test {
                Some(test) => self.test(&test.to_str()?, &tested, arguments.clone())?,
                None => tested.is_true(),
            };
            if holds == name.starts_with("select") {
                kept.push(item);
            }
        }
        Value::seq(Kind::Generator, kept)
    }
}

fn sorted(keyed: Vec<(Value, Value)>, reverse: &Argument) -> Result<Value> {
    let keyed = Value::sort_by_key(keyed, reverse.is_true())?;
    Value::seq(Kind::List, keyed.into_iter().map(|(_, item)| item))
}
