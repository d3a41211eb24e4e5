//! Python's `%` on strings, and `str.format`. minijinja lays out the numbers.

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::FormatStyle;

use super::{Arguments, Kind, Value, check_size};

/// The widest field, and the longest precision.
const MAX_WIDTH: u16 = 10_000;

/// `text % values`.
pub fn printf(text: &str, values: &Value) -> Result<String> {
    let mut positional = values.as_seq(Kind::Tuple).unwrap_or(std::slice::from_ref(values)).iter();
    let mut out = String::new();
    let mut rest = text;
    while let Some((literal, mut field)) = rest.split_once('%') {
        out += literal;
        if let Some(after) = field.strip_prefix('%') {
            out.push('%');
            rest = after;
            continue;
        }
        let value = match field.strip_prefix('(').and_then(|it| it.split_once(')')) {
            Some((key, after)) => {
                field = after;
                values.item(&key.into()).with_context(|| format!("`%({key})` has no value"))?
            }
            None => positional.next().context("the format has more fields than values")?.clone(),
        };
        let end = field.find(|it: char| it.is_ascii_alphabetic()).context("a format is cut off")?;
        let (flags, conversion) = (&field[..end], &field[end..=end]);
        let (value, conversion) = match (conversion, &value) {
            ("s", _) => (value.to_str()?.as_ref().into(), "s"),
            ("r", _) => (value.repr()?.into(), "s"),
            ("d" | "i" | "u", Value::Float(number)) => (Value::Int(*number as i128), "d"),
            ("i" | "u", _) => (value, "d"),
            _ => (value, conversion),
        };
        out += &lay_out(FormatStyle::Printf, &format!("%{flags}{conversion}"), &value)?;
        check_size(out.len())?;
        rest = &field[end + 1..];
    }
    let is_used_up = values.as_dict().is_some() || positional.next().is_none();
    ensure!(is_used_up, "the format has fewer fields than values");
    Ok(out + rest)
}

/// `text.format(arguments)`.
pub fn format(text: &str, arguments: &Arguments) -> Result<String> {
    let mut positional = arguments.positional.iter();
    let mut out = String::new();
    let mut rest = text;
    while let Some(at) = rest.find(['{', '}']) {
        out += &rest[..at];
        let (brace, after) = rest[at..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            out += brace;
            rest = after;
            continue;
        }
        let closed = after.split_once('}').filter(|_| brace == "{");
        let (field, after) = closed.context("the format has a single brace")?;
        let (name, layout) = field.split_once(':').unwrap_or((field, ""));
        let (name, conversion) = name.split_once('!').unwrap_or((name, ""));
        ensure!(
            !name.contains(['.', '[']) && !layout.contains('{') && conversion != "a",
            "the format field `{{{field}}}` is not supported"
        );
        let value = match name.parse::<usize>() {
            Ok(place) => arguments.positional.get(place),
            Err(_) if name.is_empty() => positional.next(),
            Err(_) => arguments.named.get(name),
        };
        let value =
            value.with_context(|| format!("the format field `{{{field}}}` has no value"))?;
        let value = match conversion {
            "r" => value.repr()?.into(),
            "" if !layout.is_empty() => value.clone(),
            _ => value.to_str()?.as_ref().into(),
        };
        out += &lay_out(FormatStyle::StrFormat, &format!("{{:{layout}}}"), &value)?;
        check_size(out.len())?;
        rest = after;
    }
    Ok(out + rest)
}

fn lay_out(style: FormatStyle, field: &str, value: &Value) -> Result<String> {
    for digits in field.split(|it: char| !it.is_ascii_digit()).filter(|it| !it.is_empty()) {
        let fits = digits.parse().is_ok_and(|width: u16| width <= MAX_WIDTH);
        ensure!(fits, "a format's width is past {MAX_WIDTH}");
    }
    // minijinja pads by bytes, so it gets a stand-in of one byte for each character.
    let mut letters = value.as_str().unwrap_or_default().chars();
    let value: minijinja::Value = match value {
        Value::Str(_) | Value::Markup(_) => "\0".repeat(value.len()?).into(),
        Value::Bool(value) => i64::from(*value).into(),
        Value::Int(value) => (*value).into(),
        Value::Float(value) => (*value).into(),
        _ => bail!("cannot format {} as `{field}`", value.describe()),
    };
    let text = minijinja::format_filter(style, field, &[value])
        .map_err(|e| anyhow!("the format `{field}` is not supported: {e}"))?;
    Ok(text.chars().map(|it| if it == '\0' { letters.next().unwrap_or(it) } else { it }).collect())
}
