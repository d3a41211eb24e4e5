//! The folder in which a server keeps its token, its certificate and its Iroh key.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

/// The file `name` in `TELETENSOR_HOME`, or else in the user's folder for settings.
pub fn file(name: &str) -> Result<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let settings = variable(if cfg!(windows) { "APPDATA" } else { "XDG_CONFIG_HOME" });
    let settings = settings.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let folder = variable("TELETENSOR_HOME").or_else(|| Some(settings?.join("teletensor")));
    Ok(folder.context("there is no home folder to keep keys in; set TELETENSOR_HOME")?.join(name))
}

/// The first identity file that no running server has, with the lock that says so. Two servers
/// under one identity would take each other's place at a relay.
pub fn free_identity() -> Result<(PathBuf, File)> {
    for number in 1..=1000 {
        let path =
            file(&if number == 1 { "iroh.key".into() } else { format!("iroh-{number}.key") })?;
        let lock = std::fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| File::create(path.with_extension("lock")));
        let lock = lock.with_context(|| format!("cannot write beside {}", path.display()))?;
        // Where files cannot be locked at all, the first identity serves.
        if !matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            return Ok((path, lock));
        }
    }
    bail!("every default identity is in use; give one with --identity")
}
