//! Takes a request's JSON apart, so that each error names its field and no field goes unnoticed.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, Result};

/// The fields of an object that are not taken yet. One that is `null` counts as missing.
pub struct Fields {
    /// Of the object in the request, with a dot at its end.
    prefix: String,
    values: Map<String, Value>,
}

/// A text, or its token ids.
pub enum Input {
    Text(String),
    Ids(Vec<u32>),
}

impl Fields {
    /// Those of a request's body.
    pub fn parse(body: &[u8]) -> Result<Self> {
        let values = serde_json::from_slice(body).map_err(|cause| {
            let message = format!("the request's body is not a JSON object: {cause}");
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
        })?;
        Ok(Self { prefix: String::new(), values })
    }

    /// Those of `value`, which is at `path` in the request.
    pub fn of(value: Value, path: &str) -> Result<Self> {
        match value {
            Value::Object(values) => Ok(Self { prefix: format!("{path}."), values }),
            _ => Err(ApiError::invalid(path, "give an object")),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, problem: impl Display) -> ApiError {
        ApiError::invalid(&self.path(name), problem)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.values.remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.value(name).map(serde_json::from_value).transpose();
        value.map_err(|cause| self.invalid(name, cause))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn missing(&self, name: &str) -> ApiError {
        ApiError::of_field(&self.path(name), "missing_required_parameter", "it is required")
    }

    pub fn number<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let Some(value) = self.value(name) else { return Ok(None) };
        let number = serde_json::from_value(value).ok().filter(|number| range.contains(number));
        let kind = if std::any::type_name::<T>() == "f64" { "number" } else { "whole number" };
        let problem = || format!("give a {kind} from {} to {}", range.start(), range.end());
        number.map(Some).ok_or_else(|| self.invalid(name, problem()))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.value(name).map(|value| Self::of(value, &self.path(name))).transpose()
    }

    /// The objects of a list, which may be missing.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let path = self.path(name);
        let items = match self.value(name) {
            Some(Value::Array(items)) => items.into_iter().enumerate(),
            Some(_) => return Err(self.invalid(name, "give a list of objects")),
            None => return Ok(Vec::new()),
        };
        items.map(|(index, item)| Self::of(item, &format!("{path}[{index}]"))).collect()
    }

    /// A text or a list of token ids, or a list of at most `most` of those.
    pub fn inputs(&mut self, name: &str, most: usize, vocabulary: usize) -> Result<Vec<Input>> {
        let items = match self.value(name).ok_or_else(|| self.missing(name))? {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
            one => vec![one],
        };
        if !(1..=most).contains(&items.len()) {
            return Err(self.invalid(name, format_args!("give 1 to {most} texts")));
        }
        let id = |id: &Value| u32::try_from(id.as_u64().filter(|id| *id < vocabulary as u64)?).ok();
        let input = |item| match item {
            Value::String(text) => Ok(Input::Text(text)),
            Value::Array(ids) if !ids.is_empty() => {
                let ids = ids.iter().map(id).collect::<Option<_>>().map(Input::Ids);
                ids.ok_or_else(|| self.invalid(name, outside_vocabulary(vocabulary)))
            }
            _ => {
                Err(self.invalid(name, "give a string or a list of token ids, or a list of those"))
            }
        };
        items.into_iter().map(input).collect()
    }

    /// Refuses the field unless it has one of the values that change nothing.
    pub fn only(&mut self, name: &str, harmless: &[Value]) -> Result<()> {
        let Some(value) = self.value(name).filter(|value| !harmless.contains(value)) else {
            return Ok(());
        };
        let remedy = harmless.first().map_or("leave it out".into(), |it| format!("give {it}"));
        let problem = format!("{:.60} is not supported; {remedy}", value.to_string());
        Err(ApiError::unsupported(&self.path(name), problem))
    }

    /// Passes over fields that do not change the answer.
    pub fn ignore(&mut self, names: &[&str]) {
        self.values.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses any field that is left, since it might have changed the answer.
    pub fn finish(self) -> Result<()> {
        match self.values.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => {
                Err(ApiError::unsupported(&self.path(name), "it is not supported; leave it out"))
            }
            None => Ok(()),
        }
    }
}

pub fn outside_vocabulary(vocabulary: usize) -> String {
    format!("a token id is outside the vocabulary; give whole numbers below {vocabulary}")
}
