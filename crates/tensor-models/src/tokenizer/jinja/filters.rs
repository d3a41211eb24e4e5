//! Jinja2's filters of strings and numbers, and transformers' `tojson`.

use anyhow::{Context, Result, bail, ensure};

use super::Interpreter;
use crate::tokenizer::python::{
    Argument, Arguments, JsonStyle, Kind, Operator, Value, check_size, is_space, lines,
};

impl Interpreter<'_> {
    /// `value | name(arguments)`.
    pub fn filter(&mut self, name: &str, value: &Value, arguments: Arguments) -> Result<Value> {
        let is_glance = matches!(name, "length" | "count" | "default" | "d" | "first");
        let size = if is_glance { value.as_str().map_or(0, str::len) } else { value.size() };
        self.read(size + arguments.size())?;
        let result = self.nested(|this| this.filtered(name, value, arguments));
        self.keep(result.with_context(|| format!("the filter `{name}`"))?)
    }

    fn filtered(&mut self, name: &str, value: &Value, mut arguments: Arguments) -> Result<Value> {
        let string = || match value {
            Value::Str(_) | Value::Markup(_) => Ok(value.clone()),
            _ => value.to_str().map(|text| text.as_ref().into()),
        };
        Ok(match name {
            "default" | "d" => {
                let [default, if_false] = arguments.bind(["default_value", "boolean"])?;
                let is_missing =
                    matches!(value, Value::Undefined) || (if_false.is_true() && !value.is_true());
                if is_missing { default.given.unwrap_or("".into()) } else { value.clone() }
            }
            "attr" => {
                let [name] = arguments.bind(["name"])?;
                self.attribute(value, name.str()?)?.unwrap_or_default()
            }
            "tojson" => json_style(arguments)?.dump(value)?.into(),
            "string" => string()?,
            "safe" => Value::Markup(value.to_str()?.into()),
            "escape" | "e" => Value::Markup(value.escaped()?.into()),
            "lower" | "upper" | "capitalize" => string()?.call_method(name, arguments)?,
            "trim" => string()?.call_method("strip", arguments)?,
            "center" => {
                let [width] = arguments.bind(["width"])?;
                string()?.call_method(name, positional([width.len_or(80)?.into()]))?
            }
            "replace" => {
                let [old, new, count] = arguments.bind(["old", "new", "count"])?;
                let text = |value: &Value| value.to_str().map(|text| Value::from(text.as_ref()));
                let count = Value::Int(count.int_or(-1)?);
                let arguments = positional([text(old.required()?)?, text(new.required()?)?, count]);
                text(value)?.call_method(name, arguments)?
            }
            "format" if arguments.named.is_empty() => {
                Operator::Rem.apply(&string()?, &Value::seq(Kind::Tuple, arguments.positional)?)?
            }
            "format" => Operator::Rem.apply(&string()?, &Value::dict(arguments.named)?)?,
            "title" => title(&value.to_str()?).into(),
            "wordcount" => {
                let text = value.to_str()?;
                let words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
                words.filter(|word| !word.is_empty()).count().into()
            }
            "indent" => value.with_text(&indent(&value.to_str()?, arguments)?),
            "truncate" => value.with_text(&truncate(&value.to_str()?, arguments)?),
            "int" => int(value, arguments)?,
            "float" => {
                let default = arguments.shift().or(arguments.named.shift_remove("default"));
                float(value)?.map_or(default.unwrap_or(Value::Float(0.0)), Value::Float)
            }
            "abs" => match value {
                Value::Float(number) => Value::Float(number.abs()),
                _ => Value::Int(value.as_int().and_then(i128::checked_abs).context("no number")?),
            },
            "round" => round(value, arguments)?,
            _ => self.filter_sequence(name, value, arguments)?,
        })
    }
}

/// Arguments without names.
pub fn positional<const N: usize>(values: [Value; N]) -> Arguments {
    Arguments { positional: values.into(), ..Arguments::default() }
}

fn json_style(arguments: Arguments) -> Result<JsonStyle> {
    let [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.optional().map(|_| indentation(&indent)).transpose()?;
    let (item_separator, key_separator) =
        match separators.optional().map(Value::items).transpose()? {
            Some(pair) => {
                let [item, key] = pair.as_slice() else { bail!("`separators` must be a pair") };
                (item.to_str()?.into(), key.to_str()?.into())
            }
            None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
        };
    let (ensure_ascii, sort_keys) = (ensure_ascii.is_true(), sort_keys.is_true());
    Ok(JsonStyle { ensure_ascii, indent, item_separator, key_separator, sort_keys })
}

/// A string, or a number of spaces.
fn indentation(width: &Argument) -> Result<String> {
    if let Some(text) = width.optional().and_then(Value::as_str) {
        return Ok(text.into());
    }
    let width = width.len_or(4)?;
    check_size(width)?;
    Ok(" ".repeat(width))
}

/// Unlike Python's method, the filter starts no word after an apostrophe or a digit.
fn title(text: &str) -> String {
    let mut out = String::new();
    for word in text.split_inclusive(|it| is_space(it) || "-({[<".contains(it)) {
        let (first, rest) = word.split_at(word.ceil_char_boundary(1));
        out += &first.to_uppercase();
        out += &rest.to_lowercase();
    }
    out
}

fn indent(text: &str, arguments: Arguments) -> Result<String> {
    let [width, first, blank] = arguments.bind(["width", "first", "blank"])?;
    let indentation = indentation(&width)?;
    let mut out = String::new();
    for (place, line) in lines(&format!("{text}\n"), false).enumerate() {
        if place > 0 {
            out.push('\n');
        }
        if if place == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() } {
            out += &indentation;
        }
        out += line;
        check_size(out.len())?;
    }
    Ok(out)
}

fn truncate(text: &str, arguments: Arguments) -> Result<String> {
    let [len, cuts_words, end, leeway] =
        arguments.bind(["length", "killwords", "end", "leeway"])?;
    let len = len.len_or(255)?;
    let end = end.optional_str()?.unwrap_or("...");
    if text.chars().count() <= len + leeway.len_or(5)? {
        return Ok(text.into());
    }
    let mut kept: String = text.chars().take(len.saturating_sub(end.chars().count())).collect();
    if let Some(space) = kept.rfind(' ').filter(|_| !cuts_words.is_true()) {
        kept.truncate(space);
    }
    Ok(kept + end)
}

/// Python's `float`, where that has a result.
fn float(value: &Value) -> Result<Option<f64>> {
    ensure!(!matches!(value, Value::Undefined), "its value is undefined");
    Ok(value.as_float().or_else(|| number_text(value)?.parse().ok()))
}

fn number_text(value: &Value) -> Option<String> {
    let text = value.as_str()?.trim_matches(is_space);
    text.split('_').all(|digits| !digits.is_empty()).then(|| text.replace('_', "").to_lowercase())
}

fn int(value: &Value, arguments: Arguments) -> Result<Value> {
    let [default, base] = arguments.bind(["default", "base"])?;
    let (base, prefix) = match base.int_or(10)? {
        2 => (2, "0b"),
        8 => (8, "0o"),
        16 => (16, "0x"),
        base @ 3..=36 => (base as u32, ""),
        base => bail!("the base {base} is not supported"),
    };
    let parsed = number_text(value).and_then(|text| {
        let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
        let digits = digits.strip_prefix(prefix).unwrap_or(digits);
        i128::from_str_radix(&[sign, digits].concat(), base).ok()
    });
    let truncated = float(value)?.filter(|it| it.is_finite());
    ensure!(truncated.is_none_or(|it| it.abs() < 2f64.powi(127)), "an integer is past 128 bits");
    let number = value.as_int().or(parsed).or(truncated.map(|it| it as i128));
    Ok(number.map(Value::Int).or(default.given).unwrap_or(Value::Int(0)))
}

fn round(value: &Value, arguments: Arguments) -> Result<Value> {
    let [precision, method] = arguments.bind(["precision", "method"])?;
    let number = value.as_float().context("it takes a number")?;
    let precision = precision.int_or(0)?;
    ensure!((0..=22).contains(&precision), "a precision of {precision} is not supported");
    let scale = 10f64.powi(precision as i32);
    Ok(match (method.optional_str()?.unwrap_or("common"), value.as_int()) {
        ("common", Some(whole)) => Value::Int(whole),
        // Printing rounds the exact value, and ties to even, as Python does.
        ("common", None) => Value::Float(format!("{number:.*}", precision as usize).parse()?),
        ("ceil", _) => Value::Float((number * scale).ceil() / scale + 0.0),
        ("floor", _) => Value::Float((number * scale).floor() / scale + 0.0),
        (method, _) => bail!("it has no method `{method}`"),
    })
}
