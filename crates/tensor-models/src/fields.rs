//! The keys of a JSON file of settings, read so that an error names the key.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files;

/// A JSON object in which `null` means that a key is not set.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Fields(Map<String, Value>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is neither a value of the right type nor a list of them")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        Self::Object(fields.0)
    }
}

impl From<Map<String, Value>> for Fields {
    fn from(fields: Map<String, Value>) -> Self {
        Self(fields)
    }
}

impl Fields {
    pub fn read(path: &Path) -> Result<Self> {
        files::json(path)
    }

    /// With each key of the object `defaults` that is not there at all.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.0.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// Whether the key is there, if only as `null`.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.raw(key).map(T::deserialize).transpose().with_context(|| key.to_owned())
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("it has no {key}"))
    }

    /// A number that must be above zero.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        let value: Option<f64> = self.get(key)?;
        ensure!(value.is_none_or(|value| value > 0.0), "{key} must be above 0");
        Ok(value)
    }

    /// The values of a key that holds none, one, or a list.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        Ok(match self.get(key)? {
            None => Vec::new(),
            Some(OneOrMany::One(value)) => vec![value],
            Some(OneOrMany::Many(values)) => values,
        })
    }

    /// Whether Python takes the value for true: it is not `false`, zero or empty.
    pub fn is_on(&self, key: &str) -> bool {
        match self.0.get(key) {
            None | Some(Value::Null) => false,
            Some(Value::Bool(value)) => *value,
            Some(Value::Number(number)) => number.as_f64() != Some(0.0),
            Some(Value::String(text)) => !text.is_empty(),
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(fields)) => !fields.is_empty(),
        }
    }
}
