//! The methods of Python's `str`. Places count characters.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::{Arguments, Kind, Value, check_size, format};

/// Python's whitespace, which has four separators more than Unicode's.
pub fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

/// `text.splitlines(keep_ends)`.
pub fn lines(mut text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    let is_break = |it: &char| matches!(it, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (end, next) = match text.char_indices().find(|(_, letter)| is_break(letter)) {
            Some((at, _)) if text[at..].starts_with("\r\n") => (at, at + 2),
            Some((at, letter)) => (at, at + letter.len_utf8()),
            None if text.is_empty() => return None,
            None => (text.len(), text.len()),
        };
        let line = &text[..if keep_ends { next } else { end }];
        text = &text[next..];
        Some(line)
    })
}

/// `text.name(arguments)`.
pub fn call(text: &str, name: &str, arguments: Arguments) -> Result<Value> {
    let consists_of = |class: fn(char) -> bool| !text.is_empty() && text.chars().all(class);
    Ok(match name {
        "lower" => text.to_lowercase().into(),
        "upper" => text.to_uppercase().into(),
        "capitalize" => {
            let (first, rest) = text.split_at(text.ceil_char_boundary(1));
            (first.to_uppercase() + &rest.to_lowercase()).into()
        }
        "title" => title(text).into(),
        "isascii" => text.is_ascii().into(),
        "isalpha" => consists_of(char::is_alphabetic).into(),
        "isalnum" => consists_of(char::is_alphanumeric).into(),
        "isdecimal" | "isdigit" | "isnumeric" => consists_of(char::is_numeric).into(),
        "isspace" => consists_of(is_space).into(),
        "islower" => {
            (text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)).into()
        }
        "isupper" => {
            (text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)).into()
        }
        "istitle" => (text.contains(char::is_uppercase) && title(text) == text).into(),
        "strip" | "lstrip" | "rstrip" => strip(text, name, arguments)?.into(),
        "removeprefix" => {
            let [prefix] = arguments.bind(["prefix"])?;
            text.strip_prefix(prefix.str()?).unwrap_or(text).into()
        }
        "removesuffix" => {
            let [suffix] = arguments.bind(["suffix"])?;
            text.strip_suffix(suffix.str()?).unwrap_or(text).into()
        }
        "startswith" | "endswith" | "count" | "find" | "rfind" | "index" | "rindex" => {
            search(text, name, arguments)?
        }
        "split" | "rsplit" => split(text, name == "rsplit", arguments)?,
        "splitlines" => {
            let [keep_ends] = arguments.bind(["keepends"])?;
            Value::seq(Kind::List, lines(text, keep_ends.is_true()))?
        }
        "partition" | "rpartition" => {
            let [separator] = arguments.bind(["sep"])?;
            let separator = separator.str()?;
            let (found, otherwise) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            Value::seq(Kind::Tuple, found.map_or(otherwise, |(a, b)| [a, separator, b]))?
        }
        "replace" => {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let count = text.matches(old.str()?).take(count.limit()?).count();
            check_size(count.saturating_mul(new.str()?.len()))?;
            text.replacen(old.str()?, new.str()?, count).into()
        }
        "join" => {
            let [parts] = arguments.bind(["iterable"])?;
            let parts = parts.required()?.items()?;
            let parts: Option<Vec<_>> = parts.iter().map(Value::as_str).collect();
            let parts = parts.context("it joins only strings")?;
            check_size(parts.len().saturating_mul(text.len()))?;
            parts.join(text).into()
        }
        "center" | "ljust" | "rjust" | "zfill" => pad(text, name, arguments)?.into(),
        "format" => format::format(text, &arguments)?.into(),
        _ => bail!("it is not supported"),
    })
}

fn title(text: &str) -> String {
    let mut out = String::new();
    let mut is_in_word = false;
    for letter in text.chars() {
        if is_in_word {
            out.extend(letter.to_lowercase());
        } else {
            out.extend(letter.to_uppercase());
        }
        is_in_word = letter.is_lowercase() || letter.is_uppercase();
    }
    out
}

fn strip<'a>(text: &'a str, name: &str, arguments: Arguments) -> Result<&'a str> {
    let [letters] = arguments.bind(["chars"])?;
    let letters: Option<HashSet<char>> = letters.optional_str()?.map(|it| it.chars().collect());
    let is_stripped = |letter| match &letters {
        Some(letters) => letters.contains(&letter),
        None => is_space(letter),
    };
    Ok(match name {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    })
}

fn search(text: &str, name: &str, arguments: Arguments) -> Result<Value> {
    let [wanted, start, end] = arguments.bind(["sub", "start", "end"])?;
    let len = text.chars().count() as i128;
    let from_start = |index: i128| if index < 0 { (index + len).max(0) } else { index };
    let start = from_start(start.int_or(0)?);
    let end = from_start(end.int_or(len)?).min(len);
    let offset =
        |index: i128| text.char_indices().nth(index as usize).map_or(text.len(), |it| it.0);
    let window = (start <= end).then(|| &text[offset(start)..offset(end)]);
    if name.ends_with("swith") {
        let wanted = wanted.required()?;
        for part in wanted.as_seq(Kind::Tuple).unwrap_or(std::slice::from_ref(wanted)) {
            let part = part.as_str().context("it takes a string, or a tuple of strings")?;
            let is_there = match name {
                "startswith" => window.is_some_and(|it| it.starts_with(part)),
                _ => window.is_some_and(|it| it.ends_with(part)),
            };
            if is_there {
                return Ok(true.into());
            }
        }
        return Ok(false.into());
    }
    let wanted = wanted.str()?;
    if name == "count" {
        return Ok(window.map_or(0, |it| it.matches(wanted).count()).into());
    }
    let found = window.and_then(|window| {
        let at = if name.starts_with('r') { window.rfind(wanted) } else { window.find(wanted) };
        Some(start + window[..at?].chars().count() as i128)
    });
    ensure!(found.is_some() || name.ends_with("find"), "it is not there");
    Ok(Value::Int(found.unwrap_or(-1)))
}

fn split(text: &str, from_end: bool, arguments: Arguments) -> Result<Value> {
    let [separator, count] = arguments.bind(["sep", "maxsplit"])?;
    let separator = separator.optional_str()?;
    ensure!(separator != Some(""), "the separator is empty");
    let count = count.limit()?;
    let mut parts = Vec::new();
    let mut rest = text;
    loop {
        if separator.is_none() && from_end {
            rest = rest.trim_end_matches(is_space);
        } else if separator.is_none() {
            rest = rest.trim_start_matches(is_space);
        }
        let found = match separator {
            _ if parts.len() == count => None,
            Some(separator) if from_end => rest.rsplit_once(separator),
            Some(separator) => rest.split_once(separator),
            None if from_end => rest.rsplit_once(is_space),
            None => rest.split_once(is_space),
        };
        let Some((before, after)) = found else { break };
        parts.push(if from_end { after } else { before });
        rest = if from_end { before } else { after };
        check_size(parts.len() * size_of::<Value>())?;
    }
    if separator.is_some() || !rest.is_empty() {
        parts.push(rest);
    }
    if from_end {
        parts.reverse();
    }
    Value::seq(Kind::List, parts)
}

fn pad(text: &str, name: &str, arguments: Arguments) -> Result<String> {
    let [width, fill] = arguments.bind(["width", "fillchar"])?;
    let width = width.len_or(0)?;
    let fill = fill.optional_str()?.unwrap_or(" ");
    let missing = width.saturating_sub(text.chars().count());
    check_size(missing.saturating_mul(fill.len()))?;
    let left = match name {
        "zfill" => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return Ok([sign, &"0".repeat(missing), digits].concat());
        }
        "ljust" => 0,
        "rjust" => missing,
        // An odd one goes to the left only if the width is odd too.
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)].concat())
}
