//! Finds the pretrained models.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use teletensor::models::unstable::hub;

/// The folder of a model on the hub. A lookup takes a dozen round trips, so each is made once.
pub fn locate(id: &'static str) -> Result<PathBuf> {
    static FOLDERS: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut folders = FOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(folder) = folders.get(id) {
        return Ok(folder.clone());
    }
    let folder = hub::locate(id)?;
    folders.insert(id, folder.clone());
    Ok(folder)
}
