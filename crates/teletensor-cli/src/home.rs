//! The folders in which a server keeps its keys and its weights.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// `name` in `TELETENSOR_HOME`; or else in the user's folder that the variable `xdg` names,
/// or `usual` in the user's home.
fn place(name: &str, xdg: &str, usual: &str) -> Result<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    // Windows would copy the keys in the roaming APPDATA to the user's other machines.
    let users = variable(if cfg!(windows) { "LOCALAPPDATA" } else { xdg });
    let users = users.or_else(|| Some(std::env::home_dir()?.join(usual)));
    let folder = variable("TELETENSOR_HOME").or_else(|| Some(users?.join("teletensor")));
    Ok(folder.context("there is no home folder to keep files in; set TELETENSOR_HOME")?.join(name))
}

/// Where the small file `name` is kept.
pub fn file(name: &str) -> Result<PathBuf> {
    place(name, "XDG_CONFIG_HOME", ".config")
}

/// Where the weight store is, unless a flag says.
pub fn store() -> Result<PathBuf> {
    place("store", "XDG_DATA_HOME", ".local/share")
}
