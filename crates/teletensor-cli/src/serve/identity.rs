//! The Iroh key of a server that is given none.

use std::fs::{File, TryLockError};

use anyhow::{Context, Result};
use teletensor::IrohIdentity;
use tensor_platform::home;

/// The Iroh key for the server called `name`, with the lock that says that it runs. Two servers
/// under one key would take each other's place at a relay, so a second gets a temporary one.
pub fn take(name: Option<&str>) -> Result<(IrohIdentity, Option<File>)> {
    let plain =
        |name: &str| name.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_");
    let path =
        home::file(&name.map_or("iroh.key".into(), |name| format!("iroh-{}.key", plain(name))))?;
    let identity = IrohIdentity::load_or_create(&path)?;
    let lock = File::create(path.with_extension("lock"));
    let lock = lock.with_context(|| format!("cannot write beside {}", path.display()))?;
    // Where files cannot be locked at all, the key serves.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        tracing::warn!(
            "another server has {}, so this one's ticket ends with it; --identity keeps one",
            path.display()
        );
        return Ok((IrohIdentity::generate(), None));
    }
    Ok((identity, Some(lock)))
}
