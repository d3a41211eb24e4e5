//! Lists of workers: in the environment, in a file, or announced into a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, str::FromStr};

use serde::Deserialize;
use tensor_comm::Address;
use tensor_platform::files::{file_error, read_text};
use toml::{Spanned, Value};

use crate::{Error, ErrorKind, Result};

const VARIABLE: &str = "TELETENSOR_WORKERS";

/// Each worker's device strings, by its name.
type List = BTreeMap<String, Vec<String>>;

#[derive(Clone, Debug)]
pub enum InitMethod {
    Environment,
    File(PathBuf),
}

impl FromStr for InitMethod {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().split_once("://") {
            Some(("env", "")) => Ok(Self::Environment),
            Some(("file", path)) if !path.is_empty() => {
                let after_slash = path
                    .strip_prefix('/')
                    .filter(|rest| cfg!(windows) && rest.get(1..2) == Some(":"));
                Ok(Self::File(after_slash.unwrap_or(path).into()))
            }
            _ => Err(Error::invalid(format!(
                "the init_method {text:?} is neither env:// nor file://PATH"
            ))),
        }
    }
}

impl fmt::Display for InitMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Environment => f.write_str("env://"),
            Self::File(path) => write!(f, "file://{}", path.display()),
        }
    }
}

pub fn read(method: &InitMethod) -> Result<List> {
    let mut list = List::new();
    match method {
        InitMethod::Environment => {
            read_variable(&std::env::var(VARIABLE).unwrap_or_default(), &mut list)?
        }
        InitMethod::File(folder) if folder.is_dir() => {
            for entry in folder.read_dir().map_err(|e| file_error(folder, e))? {
                let path = entry.map_err(|e| file_error(folder, e))?.path();
                if path.extension().is_some_and(|it| it == "toml") {
                    read_file(&path, &mut list)?;
                }
            }
        }
        InitMethod::File(path) => read_file(path, &mut list)?,
    }
    match method {
        _ if !list.is_empty() => Ok(list),
        InitMethod::Environment => Err(Error::invalid(format!(
            "{VARIABLE} lists no worker; set it to NAME=SPEC,NAME=SPEC"
        ))),
        InitMethod::File(path) => Err(file_error(path, "it lists no worker")),
    }
}

pub fn check_name(name: &str) -> Result<()> {
    let plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    match name.chars().all(plain) && (1..=128).contains(&name.len()) {
        true => Ok(()),
        false => Err(Error::invalid(
            "a worker's name is 1 to 128 letters, digits, dots, dashes and underscores",
        )),
    }
}

fn add(list: &mut List, name: &str, spec: &str) -> Result<()> {
    check_name(name)?;
    match Address::parse_device(spec) {
        // An address on a transport that is not built in matters only if it is chosen.
        Err(error) if error.kind() != ErrorKind::Unsupported => {
            return Err(error.context(format_args!("worker {name}")));
        }
        _ => list.entry(name.into()).or_default().push(spec.trim().into()),
    }
    Ok(())
}

fn read_variable(text: &str, list: &mut List) -> Result<()> {
    // A variable that a shell filled from a file has that file's byte-order mark.
    let text = tensor_platform::text::read_from(text.as_bytes(), 1)?;
    let entries = text.split([',', '\n']).filter(|entry| !entry.trim().is_empty());
    for (number, entry) in (1..).zip(entries) {
        let pair = entry
            .split_once('=')
            .filter(|(name, _)| !name.contains("://"))
            .ok_or_else(|| Error::invalid("write NAME=SPEC"));
        pair.and_then(|(name, spec)| add(list, name.trim(), spec))
            .map_err(|e| e.context(format_args!("{VARIABLE}, entry {number}")))?;
    }
    Ok(())
}

fn read_file(path: &Path, list: &mut List) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        #[serde(rename = "version")]
        _version: Option<u32>,
        workers: BTreeMap<String, Spanned<Value>>,
    }

    // Text that is pasted from a page or a document has spaces that TOML does not take.
    let text = read_text(path)?.replace('\u{a0}', " ");
    let at = |offset: usize, what: &dyn fmt::Display| {
        file_error(
            path,
            format_args!(
                "line {}: {what}",
                1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
            ),
        )
    };
    if let Some(version) =
        toml::from_str(&text).ok().map(|it: Versioned| it.version).filter(|version| *version != 1)
    {
        return Err(file_error(
            path,
            format_args!("its format, version {version}, needs a newer release"),
        ));
    }
    let form = "write a line [workers], and under it NAME = \"ws://HOST:PORT\" for each";
    let file: File = toml::from_str(&text).map_err(|e| {
        at(e.span().map_or(0, |span| span.start), &format_args!("{}; {form}", e.message()))
    })?;
    for (name, value) in &file.workers {
        let specs = value
            .get_ref()
            .as_array()
            .filter(|specs| !specs.is_empty())
            .map_or(std::slice::from_ref(value.get_ref()), Vec::as_slice);
        for spec in specs {
            let added = spec
                .as_str()
                .ok_or_else(|| Error::invalid(form))
                .and_then(|spec| add(list, name.trim(), spec));
            added.map_err(|e| at(value.span().start, &e))?;
        }
    }
    Ok(())
}
