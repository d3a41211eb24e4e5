//! The folder in which a server keeps its token, its certificate and its Iroh key.

use std::fs::{File, TryLockError};
use std::path::PathBuf;

use anyhow::{Context, Result};
use teletensor::IrohIdentity;

/// The file `name` in `TELETENSOR_HOME`, or else in the user's folder for settings.
pub fn file(name: &str) -> Result<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let settings = variable(if cfg!(windows) { "APPDATA" } else { "XDG_CONFIG_HOME" });
    let settings = settings.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let folder = variable("TELETENSOR_HOME").or_else(|| Some(settings?.join("teletensor")));
    Ok(folder.context("there is no home folder to keep keys in; set TELETENSOR_HOME")?.join(name))
}

/// The Iroh key for the server called `name`, with the lock that says that it runs. Two servers
/// under one key would take each other's place at a relay, so a second gets a passing one.
pub fn identity(name: Option<String>) -> Result<(IrohIdentity, Option<File>)> {
    let plain =
        |name: String| name.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_");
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
