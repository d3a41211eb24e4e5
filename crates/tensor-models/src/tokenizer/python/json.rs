//! Python's `json.loads` and `json.dumps`.

use std::fmt::{self, Write};

use anyhow::{Result, bail};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::{Kind, Value, check_size};

/// The options of `json.dumps`.
pub struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
    pub sort_keys: bool,
}

impl JsonStyle {
    /// The JSON of `value`.
    pub fn dump(&self, value: &Value) -> Result<String> {
        let mut out = String::new();
        self.write(value, 0, &mut out)?;
        Ok(out)
    }

    fn write(&self, value: &Value, level: usize, out: &mut String) -> Result<()> {
        match value {
            Value::Str(text) | Value::Markup(text) => self.write_string(text, out)?,
            Value::Seq(seq) if matches!(seq.kind, Kind::List | Kind::Tuple) => {
                out.push('[');
                for (place, item) in seq.items.iter().enumerate() {
                    self.separate(place > 0, level + 1, out)?;
                    self.write(item, level + 1, out)?;
                }
                if !seq.items.is_empty() {
                    self.separate(false, level, out)?;
                }
                out.push(']');
            }
            Value::Dict(dict) => {
                let mut entries: Vec<_> =
                    dict.entries.iter().map(|(key, item)| (key.clone(), item)).collect();
                if self.sort_keys {
                    entries = Value::sort_by_key(entries, false)?;
                }
                out.push('{');
                for (place, (key, item)) in entries.iter().enumerate() {
                    self.separate(place > 0, level + 1, out)?;
                    match key.as_str() {
                        Some(key) => self.write_string(key, out)?,
                        None => self.write_string(&scalar(key)?, out)?,
                    }
                    out.push_str(&self.key_separator);
                    self.write(item, level + 1, out)?;
                }
                if !entries.is_empty() {
                    self.separate(false, level, out)?;
                }
                out.push('}');
            }
            _ => out.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn separate(&self, follows_item: bool, level: usize, out: &mut String) -> Result<()> {
        if follows_item {
            out.push_str(&self.item_separator);
        }
        if let Some(indent) = &self.indent {
            check_size(indent.len() * level)?;
            out.push('\n');
            out.push_str(&indent.repeat(level));
        }
        check_size(out.len())
    }

    fn write_string(&self, text: &str, out: &mut String) -> Result<()> {
        for letter in serde_json::to_string(text)?.chars() {
            if self.ensure_ascii && letter > '~' {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    write!(out, "\\u{unit:04x}")?;
                }
            } else {
                out.push(letter);
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value {
        Value::None => "null".into(),
        Value::Bool(value) => value.to_string(),
        Value::Int(_) | Value::Float(_) => {
            value.repr()?.replace("inf", "Infinity").replace("nan", "NaN")
        }
        _ => bail!("{} has no JSON", value.describe()),
    })
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::None)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Int(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element::<Value>()? {
            items.push(item);
        }
        Value::seq(Kind::List, items).map_err(A::Error::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = access.next_entry::<String, Value>()? {
            entries.push(entry);
        }
        Value::dict(entries).map_err(A::Error::custom)
    }
}
