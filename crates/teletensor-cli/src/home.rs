//! The folders in which a server keeps its keys and its weights.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use anyhow::{Context, Result};
use teletensor::IrohIdentity;

/// `name` in `TELETENSOR_HOME`; or else in the user's folder that a variable names, on Windows or
/// elsewhere, or `usual` in the user's home.
fn place(name: &str, [windows, elsewhere]: [&str; 2], usual: &str) -> Result<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = variable(if cfg!(windows) { windows } else { elsewhere });
    let users = users.or_else(|| Some(std::env::home_dir()?.join(usual)));
    let folder = variable("TELETENSOR_HOME").or_else(|| Some(users?.join("teletensor")));
    Ok(folder.context("there is no home folder to keep files in; set TELETENSOR_HOME")?.join(name))
}

/// Where the small file `name` is kept.
pub fn file(name: &str) -> Result<PathBuf> {
    place(name, ["APPDATA", "XDG_CONFIG_HOME"], ".config")
}

/// Where the weight store is, unless a flag says.
pub fn store() -> Result<PathBuf> {
    place("store", ["LOCALAPPDATA", "XDG_DATA_HOME"], ".local/share")
}

/// The Iroh key for the server called `name`, with the lock that says that it runs. Two servers
/// under one key would take each other's place at a relay, so a second gets a passing one.
pub fn identity(name: Option<&str>) -> Result<(IrohIdentity, Option<File>)> {
    let plain =
        |name: &str| name.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_");
    let path = file(&name.map_or("iroh.key".into(), |name| format!("iroh-{}.key", plain(name))))?;
    let identity = IrohIdentity::load_or_create(&path)?;
    let lock = File::create(path.with_extension("lock"));
    let lock = lock.with_context(|| format!("cannot write beside {}", path.display()))?;
    // Where files cannot be locked at all, the key serves.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        eprintln!(
            "another server has {}, so this one's ticket ends with it; --identity keeps one",
            path.display()
        );
        return Ok((IrohIdentity::generate(), None));
    }
    Ok((identity, Some(lock)))
}
