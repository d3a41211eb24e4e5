//! The folders in which a server keeps its keys and its weights.

use std::path::PathBuf;

use crate::{Error, ErrorKind, Result};

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `TELETENSOR_HOME`, and then ours in the user's folder that the variable `xdg` names, or else in
/// `usual` in the user's home.
fn folders(xdg: &str, usual: &str) -> impl Iterator<Item = PathBuf> + use<> {
    // Windows would copy the keys in the roaming APPDATA to the user's other machines.
    let users = variable(if cfg!(windows) { "LOCALAPPDATA" } else { xdg });
    let users = users.or_else(|| Some(std::env::home_dir()?.join(usual)));
    variable("TELETENSOR_HOME").into_iter().chain(users.map(|it| it.join("teletensor")))
}

fn no_home() -> Error {
    Error::new(ErrorKind::Io, "there is no home folder to keep files in; set TELETENSOR_HOME")
}

/// This process's folder for small files, and then that of a process without `TELETENSOR_HOME`.
pub fn config_folders() -> impl Iterator<Item = PathBuf> {
    folders("XDG_CONFIG_HOME", ".config")
}

/// Where the small file `name` is kept.
pub fn file(name: &str) -> Result<PathBuf> {
    Ok(config_folders().next().ok_or_else(no_home)?.join(name))
}

/// Where the weight store is, unless a flag says.
pub fn store() -> Result<PathBuf> {
    Ok(folders("XDG_DATA_HOME", ".local/share").next().ok_or_else(no_home)?.join("store"))
}
