//! Python's `str` and `repr`.

use std::borrow::Cow;
use std::fmt::Write;

use anyhow::{Result, bail};

use super::{Kind, Value};

impl Value {
    /// Python's `str`.
    pub fn to_str(&self) -> Result<Cow<'_, str>> {
        Ok(match self {
            Self::Undefined => "".into(),
            Self::Str(text) | Self::Markup(text) => Cow::Borrowed(text),
            _ => self.repr()?.into(),
        })
    }

    /// Python's `repr`.
    pub fn repr(&self) -> Result<String> {
        Ok(match self {
            Self::Undefined => "Undefined".into(),
            Self::None => "None".into(),
            Self::Bool(true) => "True".into(),
            Self::Bool(false) => "False".into(),
            Self::Int(value) => value.to_string(),
            Self::Float(value) => float(*value),
            Self::Str(text) => quoted(text)?,
            Self::Markup(text) => format!("Markup({})", quoted(text)?),
            Self::Seq(seq) if !matches!(seq.kind, Kind::Range | Kind::Generator) => {
                let items: Vec<_> = seq.items.iter().map(Self::repr).collect::<Result<_>>()?;
                let inner = items.join(", ");
                match seq.kind {
                    Kind::Tuple if items.len() == 1 => format!("({inner},)"),
                    Kind::Tuple => format!("({inner})"),
                    Kind::View(name) => format!("{name}([{inner}])"),
                    _ => format!("[{inner}]"),
                }
            }
            Self::Dict(dict) => {
                let mut entries = Vec::new();
                for (key, value) in &dict.entries {
                    entries.push(format!("{}: {}", key.repr()?, value.repr()?));
                }
                format!("{{{}}}", entries.join(", "))
            }
            _ => bail!("printing {} is not supported", self.describe()),
        })
    }

    /// Its text with HTML's special characters escaped, unless it is safe already.
    pub fn escaped(&self) -> Result<String> {
        let mut text = self.to_str()?.into_owned();
        if !matches!(self, Self::Markup(_)) {
            let entities =
                [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
            for (letter, entity) in entities {
                text = text.replace(letter, entity);
            }
        }
        Ok(text)
    }
}

/// Rust has the same digits, and an exponent for the same sizes. Only its spelling differs.
fn float(value: f64) -> String {
    let text = format!("{value:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}

fn quoted(text: &str) -> Result<String> {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for letter in text.chars() {
        match (letter, u32::from(letter)) {
            ('\n' | '\r' | '\t' | '\\', _) => out.extend(letter.escape_default()),
            _ if letter == quote => out.extend(['\\', quote]),
            _ if is_printable(letter) => out.push(letter),
            (_, code @ ..=0xff) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..=0xffff) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.push(quote);
    Ok(out)
}

fn is_printable(letter: char) -> bool {
    if letter.is_ascii() {
        return !letter.is_ascii_control();
    }
    // Rust escapes the categories that Python does, and combining marks only where they come first.
    format!("a{letter}").escape_debug().count() == 2
}
