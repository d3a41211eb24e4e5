//! `--config FILE`: settings in TOML. Each key is a flag of `serve`, so there is one list of them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, CommandFactory, Parser};
use toml::Value;

use crate::command::Command;

/// The command line, with the settings of any `--config` that it does not give itself.
pub fn parse(mut words: Vec<OsString>) -> Result<Command> {
    let root = Command::command();
    // A flag may need another that only the file has.
    let Ok(given) = root.clone().ignore_errors(true).try_get_matches_from(&words) else {
        return Ok(Command::try_parse_from(words)?);
    };
    let (mut command, mut given) = (&root, &given);
    while let Some((inner, matches)) =
        given.subcommand().and_then(|(name, it)| Some((command.find_subcommand(name)?, it)))
    {
        (command, given) = (inner, matches);
    }
    let (Ok(Some(path)), Some(serve)) =
        (given.try_get_one::<PathBuf>("config"), root.find_subcommand("serve"))
    else {
        return Ok(Command::try_parse_from(words)?);
    };
    let is_given =
        |flag: &Arg| given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let excludes = |one: &Arg, other: &Arg| command.get_arg_conflicts_with(one).contains(&other);
    // A flag wins over the setting of its own name, and over any that it cannot go with.
    let is_overridden = |setting: &Arg| {
        let mut typed = command.get_arguments().filter(|it| is_given(it));
        typed.any(|it| it == setting || excludes(it, setting) || excludes(setting, it))
    };
    let is_open = |flag: &Arg| {
        command
            .get_arguments()
            .find(|it| it.get_id() == flag.get_id() && it.get_long() == flag.get_long())
            .is_some_and(|it| !is_overridden(it))
    };
    let text = tensor_platform::files::read_text(path)?;
    let settings = flags(&text, serve, path.parent().unwrap_or(Path::new("")), is_open);
    words.extend(settings.with_context(|| path.display().to_string())?);
    Command::try_parse_from(words).map_err(|error| {
        if !error.use_stderr() {
            return error.into();
        }
        let said = error.to_string();
        let cause = said.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        anyhow!("with {}: {}", path.display(), Vec::from_iter(cause.split_whitespace()).join(" "))
    })
}

/// The flags that `text` stands for, of those that are `wanted`. Its paths start from `folder`.
fn flags(
    text: &str,
    serve: &clap::Command,
    folder: &Path,
    wanted: impl Fn(&Arg) -> bool,
) -> Result<Vec<OsString>> {
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
        anyhow!(
            "line {}: {}",
            1 + before.filter(|byte| **byte == b'\n').count(),
            error.message().trim()
        )
    })?;
    let known = || {
        serve
            .get_arguments()
            .filter_map(|flag| Some((flag.get_long().filter(|it| *it != "config")?, flag)))
    };
    let (mut flags, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in &table {
        let name = key.replace('_', "-").to_lowercase();
        let Some((long, flag)) = known().find(|(long, _)| *long == name) else {
            let likeness = |long: &&str| (1e6 * strsim::jaro_winkler(long, &name)) as u64;
            let nearest = known().map(|(long, _)| long).max_by_key(likeness).unwrap_or_default();
            let sections = if value.is_table() { " There are no sections." } else { "" };
            bail!("there is no setting {key:?}; did you mean {nearest:?}?{sections}");
        };
        if seen.contains(&long) {
            bail!("{long} is set twice");
        }
        seen.push(long);
        let is_path = flag
            .get_value_names()
            .is_some_and(|names| names.iter().any(|it| it == "FILE" || it == "DIR"));
        let word = |value: &Value| -> Result<OsString> {
            let text: OsString = match value {
                Value::String(text) if is_path => in_folder(folder, text).into(),
                Value::String(text) => text.into(),
                Value::Integer(_) | Value::Float(_) => value.to_string().into(),
                _ => bail!(
                    "{key} takes text in quotes or a number, and this is of type {}",
                    value.type_str()
                ),
            };
            Ok([format!("--{long}=").into(), text].into_iter().collect())
        };
        let words = match (flag.get_action(), value) {
            (ArgAction::SetTrue, Value::Boolean(on)) => {
                Vec::from_iter(on.then(|| format!("--{long}").into()))
            }
            (ArgAction::SetTrue, _) => bail!("{key} is true or false, without quotes"),
            (ArgAction::Append, Value::Array(values)) => {
                values.iter().map(word).collect::<Result<_>>()?
            }
            _ => vec![word(value)?],
        };
        flags.extend(words.into_iter().filter(|_| wanted(flag)));
    }
    // TLS may be on without its flag, so leaving the flag out does not turn it off.
    let says_no_tls = table
        .iter()
        .any(|(key, value)| key.eq_ignore_ascii_case("tls") && value.as_bool() == Some(false));
    if says_no_tls
        && !seen.iter().any(|it| ["no-tls", "tls-cert"].contains(it))
        && known().any(|(long, flag)| long == "no-tls" && wanted(flag))
    {
        flags.push("--no-tls".into());
    }
    Ok(flags)
}

/// No shell has seen a path in a file, so `~` is still in it.
fn in_folder(folder: &Path, path: &str) -> PathBuf {
    path.strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| folder.join(path), |(rest, home)| home.join(rest))
}
